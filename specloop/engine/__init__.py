"""The one loop: propose, score, verify, commit, observe."""

from specloop.engine.engine import Engine
from specloop.engine.request import Output

__all__ = ["Engine", "Output"]
