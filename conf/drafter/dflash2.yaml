defaults:
  - dflash
  - _self_

_target_: specloop.DFlash2
selector_rank: null  # of a fresh head: 256, or 128 for a narrow target
selector_top_k: null  # of a fresh head: 16
