"""Which kinds of sampling a batch uses. They decide the ops of a step, so they key its CUDA graph."""

from collections.abc import Collection
from typing import NamedTuple, Self

from specloop.core.sampling import Sampling


class Traits(NamedTuple):
    """The ops of a trait leave a request without it as it is, so a step may run with more traits than its batch has."""

    sampled: bool = False
    truncated: bool = False
    top_k: bool = False
    top_p: bool = False
    penalised: bool = False
    logprobs: bool = False

    @classmethod
    def of(cls, samplings: Collection[Sampling]) -> Self:
        return cls(
            sampled=any(each.temperature > 0 for each in samplings),
            truncated=any(each.truncates for each in samplings),
            top_k=any(each.top_k > 0 for each in samplings),
            top_p=any(each.top_p < 1 for each in samplings),
            penalised=any(each.penalises for each in samplings),
            logprobs=any(each.logprobs is not None for each in samplings),
        )

    def covers(self, other: "Traits") -> bool:
        return all(ours or not theirs for ours, theirs in zip(self, other, strict=True))


# Each covers the one before. An engine that captures its graphs in advance has these alone.
TIERS = (
    Traits(),
    Traits(sampled=True),
    Traits(sampled=True, truncated=True, top_k=True, top_p=True),
    Traits(sampled=True, truncated=True, top_k=True, top_p=True, penalised=True, logprobs=True),
)
