defaults:
  - dflash
  - _self_

_target_: specloop.DFlash2
selector_rank: null  # the rank of a fresh head's selector. Default: 256, or 128 up to hidden size 1024
selector_top_k: null  # a fresh head's candidates per position. Default: 16
