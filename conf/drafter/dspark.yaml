defaults:
  - dflash
  - _self_

_target_: specloop.DSpark
markov_rank: null  # of a fresh head: 256, or 128 for a narrow target; 0 is none
markov_head_type: null  # of a fresh head: vanilla; or gated, rnn
