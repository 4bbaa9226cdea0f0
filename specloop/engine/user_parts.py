"""Which of an engine's parts run a user's code. Only those need the guards, so the built-in parts pay nothing."""

from functools import partial

from torch import nn

from specloop.core.shapes import TreeShape
from specloop.core.user_code import FRAMEWORK
from specloop.drafters import Drafter, FunctionDrafter
from specloop.engine.policies import Policy
from specloop.verifiers import FunctionVerifier, Verifier

Part = Drafter | Verifier | Policy | TreeShape

_MOST_HELD = 64  # a longer list holds data, not parts


def user_parts(**parts: Part | None) -> list[str]:
    """The parts that run a user's code, each as its role and name: "drafter Mine"."""
    return [
        f"{role} {getattr(part, 'name', type(part).__name__)}"
        for role, part in parts.items()
        if part is not None and runs_user_code(part)
    ]


def runs_user_code(part: Part, outer: tuple[Part, ...] = ()) -> bool:
    """Whether it is of a user's class, or holds a user's function or part. `outer` are the parts that hold it."""
    if isinstance(part, FunctionDrafter | FunctionVerifier) or _is_users(type(part)):
        return True
    outer = (*outer, part)
    for held in _held_by(part):
        if isinstance(held, Part):
            if not any(held is each for each in outer) and runs_user_code(held, outer):
                return True
        elif callable(held) and not isinstance(held, nn.Module) and _is_users(held):
            return True
    return False


def _held_by(part: Part) -> list[object]:
    held: list[object] = []
    for value in vars(part).values():
        if isinstance(value, list | tuple):
            held += value[:_MOST_HELD]
        else:
            held.append(value)
    if isinstance(part, nn.Module):
        held += part.children()
    return held


def _is_users(code: object) -> bool:
    while isinstance(code, partial):
        code = code.func
    module = getattr(code, "__module__", None) or "builtins"
    return module.partition(".")[0] not in (*FRAMEWORK, "builtins", "weakref")
