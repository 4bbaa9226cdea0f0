"""Measuring a drafter against plain decoding, live or by replay."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specloop.evaluation.rollout import Rollout

__all__ = ["Rollout"]


def __getattr__(name: str) -> Any:
    """Import on first use: the statistics here serve readers of results, who should not wait for torch."""
    if name != "Rollout":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from specloop.evaluation.rollout import Rollout

    return Rollout
