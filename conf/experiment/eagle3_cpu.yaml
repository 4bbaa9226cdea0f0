# @package _global_
# An Eagle3 head for SmolLM2-135M from the bundled prompts, sized for two cores.
defaults:
  - override /drafter: eagle3
  - override /tree: dynamic

tree:  # on a CPU every node and level takes time
  nodes: 8
  depth: 4
  top_k: 3
  keep_above: 0.02
  expand_above: 0.2
train:
  epochs: 2
data:
  limit: 12
