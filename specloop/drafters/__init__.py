"""Ways of guessing what the target will say."""

from specloop.drafters.base import Drafter, TrainableDrafter
from specloop.drafters.dflash import DFlash
from specloop.drafters.draft_model import DraftModel
from specloop.drafters.eagle3 import Eagle3
from specloop.drafters.function import FunctionDrafter
from specloop.drafters.mtp import MTP
from specloop.drafters.ngram import NGram
from specloop.drafters.picking import Level, draft_tree

__all__ = [
    "MTP",
    "DFlash",
    "DraftModel",
    "Drafter",
    "Eagle3",
    "FunctionDrafter",
    "Level",
    "NGram",
    "TrainableDrafter",
    "draft_tree",
]
