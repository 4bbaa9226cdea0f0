"""Predicted speed-up, from a replay and from what a step costs on a device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specloop.planning.costs import CostModel
    from specloop.planning.measure import measure_costs
    from specloop.planning.planner import Plan, plan, predict
    from specloop.planning.prediction import Prediction
    from specloop.planning.trees import best_static_tree

__all__ = ["CostModel", "Plan", "Prediction", "best_static_tree", "measure_costs", "plan", "predict"]

_HOMES = {"CostModel": "costs", "measure_costs": "measure", "Prediction": "prediction", "best_static_tree": "trees"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'planner')}"), name)
