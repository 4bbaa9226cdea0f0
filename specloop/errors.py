"""The exception for bad input, as opposed to a bug, and checks that raise it."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real

__all__ = ["SpecloopError", "require_choice", "require_flag", "require_int", "require_number"]


class SpecloopError(ValueError):
    """Raised for bad input, with a message that names the cause. Commands print it without a traceback."""


def require_int(name: str, value: object, minimum: int) -> None:
    """Raise `SpecloopError` unless `value`, the setting `name`, is an integer of at least `minimum`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise SpecloopError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def require_number(name: str, value: object, low: float, high: float, expected: str) -> None:
    """Raise `SpecloopError` unless `value` is a finite number from `low` to `high`.

    `expected` describes that range in the message.
    """
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not low <= number <= high or math.isinf(number):
        raise SpecloopError(f"{name} must be {expected}, got {value!r}")


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Raise `SpecloopError` unless `value` is one of `choices`. The message suggests the nearest choice."""
    choices = list(choices)
    if value not in choices:
        nearest = difflib.get_close_matches(str(value), choices, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise SpecloopError(f"{name} must be one of {', '.join(choices)}; got {value!r}.{hint}")


def require_flag(name: str, value: object) -> None:
    """Raise `SpecloopError` unless `value` is a bool."""
    if not isinstance(value, bool):
        raise SpecloopError(f"{name} must be true or false, got {value!r}")


def require_instance(name: str, value: object, kind: type, advice: str) -> None:
    if not isinstance(value, kind):
        found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise SpecloopError(f"{name} must be a {kind.__name__}, got {found}; {advice}")
