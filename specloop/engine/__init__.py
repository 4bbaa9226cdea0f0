"""The one loop: propose, score, verify, commit, observe."""

from specloop.engine.engine import Engine, Run
from specloop.engine.policies import Policy
from specloop.engine.request import Delta, Output, Request
from specloop.engine.treatment import Treatment

__all__ = ["Delta", "Engine", "Output", "Policy", "Request", "Run", "Treatment"]
