# @package _global_
# SmolLM2-135M in 8 bits drafts for SmolLM2-1.7B, with a tree sized for two cores.
defaults:
  - override /target: smollm2_1_7b
  - override /drafter: draft_model_q8
  - override /tree: dynamic

target:
  device: cpu  # for a GPU, add: target.device=cuda drafter=draft_model
tree:
  nodes: 8
  depth: 5
  top_k: 3
  expand_above: 0.15
data:
  limit: 12
  max_new_tokens: 64
