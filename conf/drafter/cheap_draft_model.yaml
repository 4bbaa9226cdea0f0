# For a CPU. The first run with a target ranks its tokens, and caches the ranking.
defaults:
  - draft_model
  - _self_

quantization: q8_0
vocab_size: 16384
