# @package _global_
# SmolLM2-135M drafts for SmolLM2-1.7B, both in 4 bits, with a tree sized for two cores.
defaults:
  - override /target: smollm2_1_7b
  - override /drafter: draft_model_q4
  - override /tree: dynamic

target:
  device: cpu  # the integer kernels run nowhere else
  quantization: q4_0
tree:
  nodes: 6
  depth: 5
  top_k: 2
  keep_above: 0.1
  expand_above: 0.35
data:
  limit: 12
  max_new_tokens: 64
