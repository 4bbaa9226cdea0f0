_target_: null  # plain decoding
