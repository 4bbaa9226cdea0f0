# @package _global_
# An Eagle3 head for SmolLM2-135M from the bundled prompts, sized for two cores.
defaults:
  - override /drafter: eagle3_q8
  - override /tree: dynamic

target:
  device: cpu  # for a GPU, add: target.device=cuda drafter=eagle3
tree:  # on a CPU every node and level takes time
  nodes: 6
  depth: 5
  top_k: 3
  keep_above: 0.03
  expand_above: 0.2
train:
  epochs: 2
data:
  limit: 30
