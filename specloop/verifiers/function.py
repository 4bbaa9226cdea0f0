"""A plain Python function as a verifier."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from operator import index
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.user_code import function_name, load_function
from specloop.core.verdict import Verdict
from specloop.errors import SpecloopError
from specloop.verifiers.base import Verifier

Probabilities = NDArray[np.float64]


@dataclass(frozen=True)
class RequestTree:
    """One request's tree, with no empty slots. Node 0 is the root, whose parent is -1."""

    tokens: list[int]
    parents: list[int]

    def __len__(self) -> int:
        return len(self.tokens)

    def children(self, node: int) -> list[int]:
        """In the order in which they were drawn."""
        return [child for child, parent in enumerate(self.parents) if parent == node]


VerifyFunction = Callable[[RequestTree, Probabilities, Probabilities, np.random.Generator], tuple[list[int], int]]


class FunctionVerifier(Verifier):
    """Calls `fn(tree, p, q, rng)` for each request: it returns the accepted nodes from the root down, and one token.

    p    [nodes, V] float64: p[n] is the target's distribution after node n, with every sampling setting applied.
    q    [nodes, V] float64: q[c] is the distribution that node c's token was drawn from, given its earlier siblings.
         It is one-hot for the root, for a drafter that does not sample, and at temperature 0 (as p is then).
    rng  a numpy generator that is new for each request and step, and repeats with the request's seed.
    """

    def __init__(self, fn: str | VerifyFunction) -> None:
        self._function = load_function("verifier.fn", fn)

    @property
    def name(self) -> str:
        return function_name(self._function)

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        proposal = tree.proposal
        if proposal is not None:
            proposal.require_samples(self.name)
        p = _target_probabilities(logits, sequences)
        log_q = None if proposal is None else proposal.over_target(*logits.shape[1:]).double().cpu().numpy()
        all_tokens, all_parents = tree.tokens.tolist(), tree.parents.tolist()
        streams, steps = sequences.params.stream.tolist(), sequences.steps.tolist()

        path, emitted = np.full((2, *tree.tokens.shape), EMPTY)
        for row, (tokens, parents) in enumerate(zip(all_tokens, all_parents, strict=True)):
            if tokens[0] == EMPTY:
                continue
            slots = [slot for slot, token in enumerate(tokens) if token != EMPTY]
            broken = np.isnan(p[row, :, 0])
            p[row, broken] = (
                1 / logits.shape[2]
            )  # the rule never sees NaN, and what it does past such a node is dropped
            view = RequestTree([tokens[slot] for slot in slots], [EMPTY] + [slots.index(parents[s]) for s in slots[1:]])
            q = np.zeros((len(slots), logits.shape[2]))
            q[range(len(slots)), view.tokens] = 1
            if proposal is not None and log_q is not None and sequences.sampling[row].temperature > 0:
                for node, slot in enumerate(slots[1:], start=1):
                    q[node] = _drawn_from(log_q[row], tokens, parents, slot, proposal.replacement)
            rng = np.random.default_rng([streams[row] % 2**64, steps[row]])
            nodes, token = self._checked(self._function(view, p[row, slots], q, rng), view, logits.shape[2])
            taken = [slots[node] for node in nodes]
            following = [*(tokens[slot] for slot in taken[1:]), token]
            for depth, (slot, token) in enumerate(zip(taken, following, strict=True)):
                path[row, depth] = slot
                if broken[slot]:
                    break
                emitted[row, depth] = token
        return Verdict(*(torch.from_numpy(part).to(logits.device) for part in (path, emitted, (path != EMPTY).sum(1))))

    def _checked(self, result: Any, tree: RequestTree, vocab_size: int) -> tuple[list[int], int]:
        try:
            nodes, token = [index(node) for node in result[0]], index(result[1])
        except (TypeError, IndexError, KeyError):
            raise self._refusal(f"{reprlib.repr(result)}; expected (a list of nodes, a token id)") from None
        nodes = nodes if nodes[:1] == [0] else [0, *nodes]
        if not all(0 < node < len(tree) and tree.parents[node] == above for above, node in pairwise(nodes)):
            raise self._refusal(f"{nodes}, which is not a path from the root of a tree with parents {tree.parents}")
        if not 0 <= token < vocab_size:
            raise self._refusal(f"token id {token}, outside the vocabulary (0 to {vocab_size - 1})")
        return nodes, token

    def _refusal(self, what: str) -> SpecloopError:
        return SpecloopError(f"verifier {self.name} returned {what}")


def _target_probabilities(logits: Tensor, sequences: Sequences) -> Probabilities:
    """[B, N, V]. A row that allows no token is all NaN."""
    scores = logits.double()
    if (thresholds := sequences.thresholds(logits)) is not None:
        scores = scores.masked_fill(scores < thresholds[..., None], -torch.inf)
    temperature = sequences.params.temperature[:, None, None]
    p = (scores / torch.where(temperature > 0, temperature, 1)).softmax(2)
    greedy = (p * 0).scatter_add_(2, scores.argmax(2, keepdim=True), torch.ones_like(p[..., :1]))
    return torch.where(temperature > 0, p, greedy).cpu().numpy()


def _drawn_from(
    log_q: Probabilities, tokens: list[int], parents: list[int], slot: int, replacement: bool
) -> Probabilities:
    scores = log_q[parents[slot]].copy()
    if not replacement:
        scores[[tokens[earlier] for earlier in range(slot) if parents[earlier] == parents[slot]]] = -np.inf
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()
