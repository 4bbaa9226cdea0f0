# @package _global_
# SmolLM2-135M in 8 bits drafts for SmolLM2-1.7B in 4 bits, with a tree sized for two cores.
defaults:
  - override /target: smollm2_1_7b
  - override /drafter: cheap_draft_model
  - override /tree: dynamic

target:
  device: cpu  # the integer kernels run nowhere else
  quantization: q4_0
tree:
  nodes: 8
  depth: 4
  top_k: 3
data:
  limit: 12
  max_new_tokens: 64
