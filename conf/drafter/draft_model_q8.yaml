# For a CPU: the draft model runs on the integer kernels.
defaults:
  - draft_model
  - _self_

quantization: q8_0
