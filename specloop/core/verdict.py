"""What a verifier decides."""

from typing import NamedTuple

from torch import Tensor


class Verdict(NamedTuple):
    """The accepted path and the tokens that it yields, for each row.

    path     [B, N] int64: node indices from the root down, padded with -1.
    emitted  [B, N] int64: the path's draft tokens and then one token of the target's, padded with -1.
             That last token is -1 where the logits allowed none, which fails the request.
    count    [B] int64: the length of both; 0 for an idle row.
    """

    path: Tensor
    emitted: Tensor
    count: Tensor  # type: ignore[assignment]
