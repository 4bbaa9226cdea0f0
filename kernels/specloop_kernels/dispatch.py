"""For ops that have all three implementations, and that every step calls."""

from torch import Tensor

from .backend import resolve_backend


def implementation(backend: str, like: Tensor) -> str:
    """`resolve_backend` for the device of `like`, but "native" stays as it is."""
    return backend if backend == "native" and like.is_cpu else resolve_backend(backend, like.device)


def unit_stride(tree: Tensor) -> Tensor:
    """[B, N] with adjacent nodes. A part of a wider tree is not copied."""
    return tree if tree.stride(1) == 1 else tree.contiguous()
