"""The distribution q that a sampled draft came from. Rejection sampling is exact only with the true one."""

import threading
from dataclasses import KW_ONLY, dataclass
from operator import is_
from typing import NamedTuple, Self

import torch
from torch import Tensor

from specloop.compat.torch import version_of
from specloop.errors import SpecloopError, require_choice

_SELECTED = {"top_k": "picked as the top k of q", "pruned": "sampled and then pruned or reordered by score"}


@dataclass(frozen=True)
class Proposal:
    """The draft distribution q that a tree's tokens were sampled from, which rejection sampling needs.

    logits  [B, n, Vq]: row i is the unnormalised log of the distribution that node i's children were drawn from,
            after the drafter's own temperature and truncation. Nodes from n on have no children.
    drawn   how siblings were drawn, in node order: "without_replacement" or "with_replacement". The rules that need
            true samples refuse the other two, "top_k" and "pruned".
    d2t     [Vq] int64 for a reduced vocabulary: draft id i is target id i + d2t[i]. Else ids from Vq on have q = 0.
    """

    logits: Tensor
    _: KW_ONLY
    drawn: str
    d2t: Tensor | None = None

    def __post_init__(self) -> None:
        require_choice("a proposal's drawn", self.drawn, ["without_replacement", "with_replacement", *_SELECTED])

    @property
    def replacement(self) -> bool:
        """Whether siblings were drawn independently."""
        return self.drawn == "with_replacement"

    @property
    def sampled(self) -> bool:
        """Whether the children are true samples of q, and not selected by score."""
        return self.drawn not in _SELECTED

    def require_samples(self, verifier: str) -> None:
        """Refuse children that were selected by score, which would bias the rule named `verifier`."""
        if not self.sampled:
            raise SpecloopError(
                f"verifier {verifier} would be biased: the draft's children were {_SELECTED[self.drawn]}, so they do "
                "not follow the q that it divides by. Return the tree without a proposal, which verifies each child as "
                "a deterministic draft and is exact, or use verifier=match"
            )

    def certifies(self, tokens: Tensor, parents: Tensor) -> bool:
        """For the engine: whether `draft_tree` drew exactly this tree from this proposal.

        Any other q is only claimed by the drafter, so the run is unproven.
        """
        return False

    def of_rows(self, start: int, stop: int) -> "Proposal":
        """The same proposal, cut to these rows of the batch."""
        return Proposal(self.logits[start:stop], drawn=self.drawn, d2t=self.d2t)

    def covers(self, tokens: Tensor, parents: Tensor, vocab_size: int) -> Tensor:
        """[B, N] bool: the nodes that have a q in `logits`."""
        _, scored, size = self.logits.shape
        if self.d2t is None:
            return (parents < scored) & (tokens < size)
        ids = (torch.arange(size, device=tokens.device) + self.d2t).clamp(0, vocab_size - 1)
        known = tokens.new_zeros(vocab_size, dtype=torch.bool).index_fill_(0, ids, True)
        return (parents < scored) & known[tokens.clamp(0, vocab_size - 1)]

    def over_target(self, nodes: int, vocab_size: int) -> Tensor:
        """The logits as [B, N, V], indexed by the target's token ids and padded with -inf."""
        rows, scored, size = self.logits.shape
        if (scored, size) == (nodes, vocab_size) and self.d2t is None:
            return self.logits
        full = self.logits.new_full((rows, nodes, vocab_size), -torch.inf)
        ids = torch.arange(size, device=full.device)
        full[:, :scored].index_copy_(2, ids if self.d2t is None else ids + self.d2t, self.logits)
        return full


@dataclass(frozen=True)
class DrawnProposal(Proposal):
    """`draft_tree`'s own. It remembers its draw, so that a tree or a q that is changed afterwards is not certified."""

    _: KW_ONLY
    draw: "_Draw"

    @classmethod
    def of(cls, levels: list[Tensor], tokens: Tensor, parents: Tensor, *, d2t: Tensor | None, static: bool) -> Self:
        """`levels` are the logits that the children were drawn from, without replacement."""
        with torch.inference_mode(False):  # an inference tensor has no version counter
            logits = torch.cat(levels, dim=1)
        _draws.count += 1
        values: list[object] | None = None if static else [tokens.tolist(), parents.tolist()]
        draw = _Draw((logits, d2t, tokens, parents), version_of(logits), values)
        return cls(logits, drawn="without_replacement", d2t=d2t, draw=draw)

    def certifies(self, tokens: Tensor, parents: Tensor) -> bool:
        tensors, version, values = self.draw
        present = self.logits, self.d2t, tokens, parents
        if self.drawn != "without_replacement" or not all(map(is_, present, tensors)):
            return False
        return version_of(self.logits) == version and (values is None or values == [tokens.tolist(), parents.tolist()])


class _Draws(threading.local):
    count = 0


_draws = _Draws()


def draws_so_far() -> int:
    """How many trees `draft_tree` has sampled in this thread."""
    return _draws.count


class _Draw(NamedTuple):
    tensors: tuple[Tensor | None, ...]
    version: int
    values: list[object] | None  # the tokens and the parents, where reads are free
