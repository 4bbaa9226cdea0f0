"""DFlash: a whole block of tokens drafted in one pass."""

from specloop.drafters.dflash.drafter import DFlash
from specloop.drafters.dflash.head import DFlashHead, Slot

__all__ = ["DFlash", "DFlashHead", "Slot"]
