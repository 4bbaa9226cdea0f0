"""DFlash 2's settings."""

from math import gcd
from typing import Any

from specloop.drafters.dflash import DFlash
from specloop.drafters.dflash2.head import DFlash2Head
from specloop.target import Target

_NARROW, _NARROW_RANK = 1024, 128


class DFlash2(DFlash):
    """DFlash 2. Each slot keeps its `selector_top_k` (16) likeliest tokens, and drafts among those alone.

    That and `selector_rank` (256, or 128 for a target up to 1,024 wide) shape a fresh head. `DFlash` describes the
    other options.
    """

    head_class = DFlash2Head

    def __init__(self, *, selector_rank: int | None = None, selector_top_k: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.head_options = {"selector_rank": selector_rank, "selector_top_k": selector_top_k}

    def fresh_options(self, target: Target) -> dict[str, Any]:
        width = target.feature_size(0)
        return {"conv_group_size": gcd(width, 16)} | ({"selector_rank": _NARROW_RANK} if width <= _NARROW else {})
