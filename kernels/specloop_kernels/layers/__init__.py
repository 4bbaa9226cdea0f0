"""A layer's ops other than attention: norms, RoPE, activations, FP8, routed experts and recurrences."""
