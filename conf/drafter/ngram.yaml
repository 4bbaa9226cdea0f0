_target_: specloop.NGram
max_ngram: 3
min_ngram: 1
pick: latest  # which of two equally long matches wins: latest or earliest
