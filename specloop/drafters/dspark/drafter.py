"""DSpark's settings."""

from typing import Any

from specloop.drafters.dflash import DFlash
from specloop.drafters.dspark.head import DSparkHead
from specloop.target import Target

_NARROW, _NARROW_RANK = 1024, 128


class DSpark(DFlash):
    """The DSpark block drafter (arXiv 2607.05147): DFlash with a Markov head and a confidence head.

    The Markov head conditions each token on its parent. The confidence head learns 1 minus the total variation between
    draft and target. Every slot of the block drafts, so `block_size` (default: 6) is also the depth.

    A fresh head's `markov_rank` defaults to 256, or to 128 if the target's hidden size is at most 1,024. Its
    `markov_head_type` is "vanilla" (the default), "gated" or "rnn". `DFlash` describes the other options.
    """

    head_class = DSparkHead

    def __init__(self, *, markov_rank: int | None = None, markov_head_type: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.head_options = {"markov_rank": markov_rank, "markov_head_type": markov_head_type}

    def fresh_options(self, target: Target) -> dict[str, Any]:
        narrow = {"markov_rank": _NARROW_RANK} if target.feature_size(0) <= _NARROW else {}
        return narrow | {"confidence_head_with_markov": self.head_options["markov_rank"] != 0}
