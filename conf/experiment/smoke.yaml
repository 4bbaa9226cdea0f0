# @package _global_
# Every part, in seconds and with no download.
defaults:
  - override /target: tiny

data:
  limit: 6
  max_new_tokens: 32
