"""What a verifier decides."""

from typing import NamedTuple

from torch import Tensor


class Verdict(NamedTuple):
    """The accepted path and the tokens that it yields, for each row.

    path     [B, N] int64: node indices from the root down, padded with -1.
    emitted  [B, N] int64: the accepted draft tokens and then the bonus token, padded with -1.
             The bonus token is -1 where the logits allowed none, which fails the request.
    count    [B] int64: the length of both; 0 for an idle row.
    """

    path: Tensor
    emitted: Tensor
    count: Tensor  # type: ignore[assignment]
