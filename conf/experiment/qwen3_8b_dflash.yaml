# @package _global_
# Qwen3-8B with the DFlash authors' head, which was trained and measured with thinking off.
# For one GPU. This preset has not been run: see docs/checkpoints.md.
defaults:
  - override /target: pretrained
  - override /drafter: dflash

target:
  name: Qwen/Qwen3-8B
drafter:
  checkpoint: z-lab/Qwen3-8B-DFlash-b16
tree:
  depth: 15
data:
  template_kwargs:
    enable_thinking: false
train:
  data:
    template_kwargs: ${data.template_kwargs}
