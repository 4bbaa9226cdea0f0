"""DFlash 2's settings."""

from math import gcd
from typing import Any

from specloop.drafters.dflash import DFlash
from specloop.drafters.dflash2.head import DFlash2Head
from specloop.target import Target

_NARROW, _NARROW_RANK = 1024, 128


class DFlash2(DFlash):
    """The DFlash 2 block drafter: DFlash with convolutions, and a selector that scores each candidate given its parent.

    Each slot drafts only among its `selector_top_k` likeliest tokens (default: 16). A fresh head's `selector_rank`
    defaults to 256, or to 128 if the target's hidden size is at most 1,024. `DFlash` describes the other options.
    """

    head_class = DFlash2Head

    def __init__(self, *, selector_rank: int | None = None, selector_top_k: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.head_options = {"selector_rank": selector_rank, "selector_top_k": selector_top_k}

    def fresh_options(self, target: Target) -> dict[str, Any]:
        width = target.feature_size(0)
        return {"conv_group_size": gcd(width, 16)} | ({"selector_rank": _NARROW_RANK} if width <= _NARROW else {})
