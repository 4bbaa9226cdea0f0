# @package _global_
# SmolLM2-135M drafts for SmolLM2-1.7B, with a tree sized for two cores.
defaults:
  - override /target: smollm2_1_7b
  - override /drafter: cheap_draft_model
  - override /tree: dynamic

target:
  device: cpu  # for a GPU, add: target.device=cuda drafter=draft_model
tree:
  nodes: 8
  depth: 4
  top_k: 3
data:
  limit: 12
  max_new_tokens: 64
