"""The CPU's kernels: C, built for this machine on first use."""

from .library import available, call, failure, instruction_set

__all__ = ["available", "call", "failure", "instruction_set"]
