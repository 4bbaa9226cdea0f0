"""Ways of guessing what the target will say."""

from specloop.drafters.base import Drafter, TrainableDrafter
from specloop.drafters.draft_model import DraftModel
from specloop.drafters.function import FunctionDrafter
from specloop.drafters.picking import Level

__all__ = ["DraftModel", "Drafter", "FunctionDrafter", "Level", "TrainableDrafter"]
