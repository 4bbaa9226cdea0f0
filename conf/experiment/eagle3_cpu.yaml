# @package _global_
# An Eagle3 head for SmolLM2-135M from the bundled prompts, sized for two cores.
defaults:
  - override /drafter: eagle3
  - override /tree: dynamic

tree:  # on a CPU a few nodes are almost free, and more are not
  nodes: 5
  depth: 3
  top_k: 3
train:
  epochs: 2
  data:
    limit: 1200
data:
  limit: 12
