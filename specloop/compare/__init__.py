"""Comparing finished runs, from their folders alone. Nothing here imports torch."""

from specloop.compare.runs import load_results

__all__ = ["load_results"]
