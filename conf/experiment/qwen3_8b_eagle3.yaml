# @package _global_
# Qwen3-8B with Red Hat's Eagle3 head, which was trained with thinking off.
# For one GPU. This preset has not been run: see docs/checkpoints.md.
defaults:
  - override /target: pretrained
  - override /drafter: eagle3

target:
  name: Qwen/Qwen3-8B
drafter:
  checkpoint: RedHatAI/Qwen3-8B-speculator.eagle3
tree:
  depth: 3
data:
  template_kwargs:
    enable_thinking: false
train:
  data:
    template_kwargs: ${data.template_kwargs}
