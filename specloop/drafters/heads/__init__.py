"""The networks of the learned drafters. They hold no cache: attention is a function that the caller passes in."""

from specloop.drafters.heads.base import Attend, Head, RecurrentHead
from specloop.drafters.heads.dflash import DFlashHead
from specloop.drafters.heads.eagle3 import Eagle3Head, Eagle3Variant
from specloop.drafters.heads.mtp import MTPHead

__all__ = ["Attend", "DFlashHead", "Eagle3Head", "Eagle3Variant", "Head", "MTPHead", "RecurrentHead"]
