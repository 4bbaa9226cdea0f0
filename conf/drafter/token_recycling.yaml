_target_: specloop.TokenRecycling
top_k: 8  # the candidates kept for each token
