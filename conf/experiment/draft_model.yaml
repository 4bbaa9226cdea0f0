# @package _global_
# SmolLM2-135M in 4 bits drafts for SmolLM2-360M.
defaults:
  - override /target: smollm2_360m
  - override /drafter: draft_model_q4

target:
  device: cpu  # for a GPU, add: target.device=cuda drafter=draft_model
tree:
  depth: 3
data:
  limit: 12
  max_new_tokens: 64
