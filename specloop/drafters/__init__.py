"""Ways of guessing what the target will say."""

from specloop.drafters.base import Drafter
from specloop.drafters.draft_model import DraftModel
from specloop.drafters.function import FunctionDrafter
from specloop.drafters.ngram import NGram

__all__ = ["DraftModel", "Drafter", "FunctionDrafter", "NGram"]
