# Lossy.
_target_: specloop.Relaxed
top_k: 10
delta: 0.6
span: null  # ["<think>", "</think>"] relaxes only between these tokens
