"""One request as the host sees it: what was asked, and what came back."""

from dataclasses import dataclass, field
from typing import Literal

from specloop.core.sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class Request:
    id: str | int
    category: str
    prompt_ids: list[int]
    limit: int  # on prompt and output together
    sampling: Sampling
    stream: int
    arrival: float | None = None  # seconds into the call; None is whenever a slot is free
    trace: bool = False


@dataclass(kw_only=True)
class Output:
    """One request's result. The `*_per_step` lists have an entry for each verification step.

    token_ids          the new tokens, a final EOS included.
    emitted_per_step   tokens kept. It sums to `len(token_ids) - 1`, because the prompt pass gives the first.
    accepted_per_step  draft tokens among them.
    proposed_per_step  draft tokens that the target scored.
    tried_per_step     depths at which a draft token was on trial: the accepted ones, and the next if one was refused.
    error              why `finish_reason` is "error".
    trees              with `trace`, each step's `tokens`, `parents` and kept `path`; node 0 is the root.

    `time_to_first_token` runs from the request's arrival, which is when it got a slot unless an arrival rate is set.
    `time_per_token` is the mean over the later tokens. Both are in seconds, and None without such a token.
    """

    id: str | int
    category: str
    prompt_ids: list[int]
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: Literal["stop", "length", "error", "cancelled"] = "length"
    emitted_per_step: list[int] = field(default_factory=list)
    accepted_per_step: list[int] = field(default_factory=list)
    proposed_per_step: list[int] = field(default_factory=list)
    tried_per_step: list[int] = field(default_factory=list)
    error: str | None = None
    trees: list[dict[str, list[int]]] | None = field(default=None, repr=False)
    time_to_first_token: float | None = field(default=None, compare=False)
    time_per_token: float | None = field(default=None, compare=False)
