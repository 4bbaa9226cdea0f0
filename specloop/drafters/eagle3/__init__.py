"""Eagle3: one layer that reads a low, a middle and a high state of the target."""

from specloop.drafters.eagle3.drafter import Eagle3
from specloop.drafters.eagle3.head import Eagle3Head

__all__ = ["Eagle3", "Eagle3Head"]
