"""The one loop: propose, score, verify, commit, observe."""

from specloop.engine.adaptive import Adaptive
from specloop.engine.engine import Engine
from specloop.engine.policies import AcceptanceGate, DepthSchedule, Policy, StepReport
from specloop.engine.request import Output
from specloop.engine.stream import Delta, Stream

__all__ = ["AcceptanceGate", "Adaptive", "Delta", "DepthSchedule", "Engine", "Output", "Policy", "StepReport", "Stream"]
