"""One forward pass, traced and rewritten into the fused ops of `specloop_kernels`."""

from specloop.target.lowering.lowered import Lowered, lower
from specloop.target.lowering.tracing import Untraceable

__all__ = ["Lowered", "Untraceable", "lower"]
