# @package _global_
# Llama-3.1-8B-Instruct (a gated model) with the EAGLE-3 authors' head.
# For one GPU. This preset has not been run: see docs/checkpoints.md.
defaults:
  - override /target: pretrained
  - override /drafter: eagle3

target:
  name: meta-llama/Llama-3.1-8B-Instruct
drafter:
  checkpoint: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B
tree:
  depth: 5
