"""One forward pass, traced and rewritten into the fused ops of `specloop_kernels`.

formula                                                            becomes
linear layers that read one input, their biases, and a residual    one matmul
RMSNorm in its variants, and LayerNorm                             one norm, with the residual of a sandwich norm
RoPE (by halves, interleaved, partial or complex), and QK norms    one rotation, by a table of positions
SiLU, GELU, ReLU or tanh, gated or not                             one activation
attention                                                          tree attention, which writes the KV cache

Anything else stays a torch call. A module that cannot be traced is called whole, and its plain linear layers and
stacked experts still get the fast matmul.
"""

from specloop.target.lowering.lowered import Lowered, lower
from specloop.target.lowering.tracing import Untraceable

__all__ = ["Lowered", "Untraceable", "lower"]
