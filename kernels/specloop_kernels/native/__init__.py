"""The CPU's kernels: C, built for this machine on first use.

Every sum runs in an order that its row alone decides, whatever the other rows and the thread count. So a token's values
are bit-equal in any tree, batch or prefill chunk. Nothing is built with fast math, so a NaN stays a NaN, and stays in
its row. Each C file's header comment gives its design.
"""

from .library import available, call, failure, instruction_set

__all__ = ["available", "call", "failure", "instruction_set"]
