"""A user's Python function or Triton kernel as a verifier."""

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
from specloop.verifiers.kernel import check_kernel, is_kernel, run_kernel
from specloop.verifiers.probabilities import draft_probabilities, target_probabilities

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

    A `@triton.jit` kernel is given the same for the whole batch; docs/verifiers.md lists its arguments.
    Nothing is known of the rule, so `lossless` is None: `audit_verifier` finds out.
    """

    def __init__(self, fn: str | VerifyFunction) -> None:
        self._function = load_function("verifier.fn", fn)
        self.on_host = not is_kernel(self._function)
        self.capturable = not self.on_host
        if not self.on_host:
            check_kernel(self._function)

    @property
    def name(self) -> str:
        return function_name(self._function)

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        if tree.proposal is not None and sequences.any_sampled:
            tree.proposal.require_samples(self.name)
        kernel = is_kernel(self._function)
        dtype = torch.promote_types(logits.dtype, torch.float32) if kernel else torch.float64
        p, broken = target_probabilities(logits, sequences, dtype)
        q = draft_probabilities(tree, sequences, logits.shape[2], dtype)
        last, token = (self._launch if kernel else self._call_each)(tree, p, q, sequences)
        return _verdict(tree, last, token, broken, sequences.backend)

    def _launch(self, tree: DraftTree, p: Tensor, q: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        last, token = run_kernel(self._function, tree, p, q, sequences)
        nodes = torch.arange(p.shape[1], device=p.device)
        valid = (tree.live & (nodes == last[:, None])).any(1) & (token >= 0) & (token < p.shape[2])
        if not sequences.static and len(rows := (tree.live[:, 0] & ~valid).nonzero()):
            row = int(rows[0])
            raise self._refusal(
                f"node {int(last[row])} and token {int(token[row])} (-1 if not stored); expected one of the nodes "
                f"{nodes[tree.live[row]].tolist()} and a token id from 0 to {p.shape[2] - 1}"
            )
        return torch.where(valid, last, 0), torch.where(valid, token, EMPTY)

    def _call_each(self, tree: DraftTree, p: Tensor, q: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        all_p, all_q = p.cpu().numpy(), q.cpu().numpy()
        streams, steps = sequences.params.stream.tolist(), sequences.steps.tolist()
        last, token = np.zeros((2, len(sequences)), dtype=np.int64)
        for row, (tokens, parents) in enumerate(zip(tree.tokens.tolist(), tree.parents.tolist(), strict=True)):
            if slots := [slot for slot, guess in enumerate(tokens) if guess != EMPTY]:
                links = [EMPTY] + [slots.index(parents[slot]) for slot in slots[1:]]
                view = RequestTree([tokens[slot] for slot in slots], list(links))
                rng = np.random.default_rng([streams[row] % 2**64, steps[row]])
                try:
                    result = self._function(view, all_p[row, slots], all_q[row, slots], rng)
                except (TypeError, AttributeError) as error:  # as from a rule written for torch
                    error.add_note("p and q are NumPy arrays, tree holds lists, and rng is a NumPy Generator")
                    raise
                node, token[row] = self._checked(result, links, p.shape[2])
                last[row] = slots[node]
        return torch.from_numpy(last).to(p.device), torch.from_numpy(token).to(p.device)

    def _checked(self, result: Any, parents: list[int], vocab_size: int) -> tuple[int, int]:
        """The path's last node, and the token."""
        try:
            path, token = result
            path, token = [index(node) for node in path], index(token)
        except (TypeError, ValueError):
            raise self._refusal(f"{reprlib.repr(result)}; expected (a list of nodes, a token id)") from None
        nodes = path if path[:1] == [0] else [0, *path]
        if not all(0 < node < len(parents) and parents[node] == above for above, node in pairwise(nodes)):
            raise self._refusal(f"{path}, which is not a path of node indices from the root; the parents are {parents}")
        if not 0 <= token < vocab_size:
            raise self._refusal(f"token id {token}, outside the vocabulary (0 to {vocab_size - 1})")
        return nodes[-1], token

    def _refusal(self, what: str) -> SpecloopError:
        return SpecloopError(f"verifier {self.name} returned {what}")


def _verdict(tree: DraftTree, last: Tensor, token: Tensor, broken: Tensor, backend: str) -> Verdict:
    """The path to `last`, then `token`. A path ends early, and fails its request, at a node that is `broken`."""
    rows = torch.arange(len(last), device=last.device)
    on_path = tree.ancestry(backend)[1][rows, last] & tree.live
    path = on_path.argsort(dim=1, descending=True, stable=True)
    length = on_path.sum(1, keepdim=True)
    depth = torch.arange(path.shape[1], device=path.device)
    emitted = torch.where(depth == length - 1, token[:, None], tree.tokens.gather(1, path).roll(-1, 1))
    fails = broken.gather(1, path)
    kept = (depth < length) & (fails.cumsum(1) == fails)
    return Verdict(torch.where(kept, path, EMPTY), torch.where(kept & ~fails, emitted, EMPTY), kept.sum(1))
