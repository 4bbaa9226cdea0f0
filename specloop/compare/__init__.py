"""Comparing finished runs, from their folders alone. Nothing here imports torch."""

from typing import TYPE_CHECKING

from specloop.lazy import LazyExports

if TYPE_CHECKING:
    from specloop.compare.runs import load_results as load_results

RANKINGS = ("speedup", "acceptance_length", "tokens_per_second")

_exports = LazyExports(__name__)
__all__ = _exports.names()
__getattr__ = _exports.load
