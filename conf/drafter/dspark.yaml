defaults:
  - dflash
  - _self_

_target_: specloop.DSpark
markov_rank: null  # the rank of a fresh Markov head. Default: 256, or 128 up to hidden size 1024; 0 leaves it out
markov_head_type: null  # the type of a fresh Markov head: vanilla (the default), gated or rnn
