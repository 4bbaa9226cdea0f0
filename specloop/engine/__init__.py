"""The one loop: propose, score, verify, commit, observe."""

from specloop.engine.engine import Engine, Run
from specloop.engine.policies import AcceptanceGate, Adaptive, DepthSchedule, Policy, StepReport
from specloop.engine.request import Delta, Output, Request
from specloop.engine.stream import Stream
from specloop.engine.treatment import Treatment

__all__ = [
    "AcceptanceGate",
    "Adaptive",
    "Delta",
    "DepthSchedule",
    "Engine",
    "Output",
    "Policy",
    "Request",
    "Run",
    "StepReport",
    "Stream",
    "Treatment",
]
