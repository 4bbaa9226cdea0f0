_target_: specloop.NGram
max_ngram: 3
min_ngram: 1
pick: latest  # or earliest, among equally long matches
