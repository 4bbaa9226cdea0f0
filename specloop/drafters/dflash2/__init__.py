"""DFlash 2: DFlash with convolutions along its block, and a selector that reranks tokens by the one before."""

from specloop.drafters.dflash2.drafter import DFlash2
from specloop.drafters.dflash2.head import DFlash2Head

__all__ = ["DFlash2", "DFlash2Head"]
