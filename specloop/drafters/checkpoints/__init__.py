"""Reading and writing heads in the layouts that trainers and serving engines use."""

from specloop.drafters.checkpoints.dflash import load_dflash, save_dflash
from specloop.drafters.checkpoints.eagle3 import load_eagle3, save_eagle3
from specloop.drafters.checkpoints.layouts import LAYOUTS
from specloop.drafters.checkpoints.mtp import has_mtp, load_mtp, save_mtp

__all__ = ["LAYOUTS", "has_mtp", "load_dflash", "load_eagle3", "load_mtp", "save_dflash", "save_eagle3", "save_mtp"]
