"""The GPU benchmark: python -m experiments.gpu"""

from experiments.gpu.command import main

__all__ = ["main"]
