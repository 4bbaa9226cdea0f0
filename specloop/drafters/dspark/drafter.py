"""DSpark's settings."""

from typing import Any

from specloop.drafters.dflash import DFlash
from specloop.drafters.dspark.head import DSparkHead
from specloop.target import Target

_NARROW, _NARROW_RANK = 1024, 128


class DSpark(DFlash):
    """DSpark (arXiv 2607.05147). Every slot of its block drafts, so `block_size` (6) is also its depth.

    `markov_rank` (256, or 128 for a target up to 1,024 wide) and `markov_head_type` ("vanilla", "gated" or "rnn") shape
    a fresh head. `DFlash` describes the other options.
    """

    head_class = DSparkHead

    def __init__(self, *, markov_rank: int | None = None, markov_head_type: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.head_options = {"markov_rank": markov_rank, "markov_head_type": markov_head_type}

    def fresh_options(self, target: Target) -> dict[str, Any]:
        narrow = {"markov_rank": _NARROW_RANK} if target.feature_size(0) <= _NARROW else {}
        return narrow | {"confidence_head_with_markov": self.head_options["markov_rank"] != 0}
