"""A user's Python function or Triton kernel as a verifier. Only these are given p and q in full."""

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
from torch.nn.functional import pad

from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.user_code import function_name, is_kernel, load_function
from specloop.core.verdict import Verdict
from specloop.errors import SpecloopError
from specloop.verifiers.base import Verifier
from specloop_kernels import runtime

Probabilities = NDArray[np.float64]

_POINTERS = ("tokens", "parents", "p", "q", "seeds", "last", "token")
_CONSTANTS = ("ROWS", "N", "V")


@dataclass(frozen=True)
class RequestTree:
    """One request's tree, with no empty slots. Node 0 is the root, whose parent is -1."""

    tokens: list[int]
    parents: list[int]

    def __len__(self) -> int:
        return len(self.tokens)

    def children(self, node: int) -> list[int]:
        """The node's children, in the order in which they were drawn."""
        return [child for child, parent in enumerate(self.parents) if parent == node]


VerifyFunction = Callable[[RequestTree, Probabilities, Probabilities, np.random.Generator], tuple[list[int], int]]


class FunctionVerifier(Verifier):
    """A verifier made from a function `fn(tree, p, q, rng)`, or from a Triton kernel.

    The function is called for each request. It returns the accepted nodes, from the root down, and the bonus token. It
    never sees NaN: where the logits allow no token, p is uniform, and a path that reaches such a node fails its
    request.

    p    [nodes, V] float64: p[n] is the target's distribution after node n, with every sampling setting applied.
    q    [nodes, V] float64: q[c] is the distribution that node c's token was drawn from, given its earlier siblings.
         It is one-hot for the root, for a drafter that does not sample, and at temperature 0 (as p is then).
    rng  a numpy generator that is new for each request and step, and repeats with the request's seed.

    A `@triton.jit` kernel is given the same for the whole batch; docs/verifiers.md lists its arguments.
    Nothing is known of the rule, so `lossless` is None: `audit_verifier` finds out.
    """

    def __init__(self, fn: str | VerifyFunction) -> None:
        self.function = load_function("verifier.fn", fn)
        self.on_host = not is_kernel(self.function)
        self.capturable = not self.on_host
        if not self.on_host:
            check_kernel(self.function)

    @property
    def name(self) -> str:
        return function_name(self.function)

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        if tree.proposal is not None and sequences.any_sampled:
            tree.proposal.require_samples(self.name)
        kernel = is_kernel(self.function)
        dtype = torch.promote_types(logits.dtype, torch.float32) if kernel else torch.float64
        p, broken = target_probabilities(logits, sequences, dtype)
        q = draft_probabilities(tree, sequences, logits.shape[2], dtype)
        last, token = (self._launch if kernel else self._call_each)(tree, p, q, sequences)
        return _verdict(tree, last, token, broken, sequences.backend)

    def _launch(self, tree: DraftTree, p: Tensor, q: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        last, token = run_kernel(self.function, tree, p, q, sequences)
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
            if slots := [slot for slot, draft in enumerate(tokens) if draft != EMPTY]:
                links = [EMPTY] + [slots.index(parents[slot]) for slot in slots[1:]]
                view = RequestTree([tokens[slot] for slot in slots], list(links))
                rng = np.random.default_rng([streams[row] % 2**64, steps[row]])
                try:
                    result = self.function(view, all_p[row, slots], all_q[row, slots], rng)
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


def target_probabilities(logits: Tensor, sequences: Sequences, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """p [B, N, V] after each node, and [B, N] bool: the nodes whose logits allow no token. Those get a uniform p."""
    scores = logits.to(dtype)
    broken = ~scores.amax(2).isfinite()
    if (thresholds := sequences.thresholds(logits)) is not None:
        scores = scores.masked_fill(scores < thresholds[..., None], -torch.inf)
    scores = scores.masked_fill(broken[..., None], 0)
    temperature = sequences.params.temperature.to(dtype)[:, None, None]
    sampled = (scores / torch.where(temperature > 0, temperature, 1)).softmax(2)
    return torch.where(temperature > 0, sampled, _one_hot(scores.argmax(2), logits.shape[2], dtype)), broken


def draft_probabilities(tree: DraftTree, sequences: Sequences, vocab_size: int, dtype: torch.dtype) -> Tensor:
    """q [B, N, V]: what each node's own token was drawn from, given its earlier siblings. One-hot if it was chosen."""
    tokens, nodes = tree.tokens.clamp(min=0), tree.tokens.shape[1]
    certain = _one_hot(tokens, vocab_size, dtype)
    if tree.proposal is None or not tree.proposal.sampled:
        return certain
    logits = tree.proposal.over_target(nodes, vocab_size)
    scores = logits.gather(1, tree.parents.clamp(min=0)[..., None].expand_as(logits)).to(dtype)
    if not tree.proposal.replacement:
        earlier_siblings = (tree.parents[:, :, None] == tree.parents[:, None, :]).tril(-1).to(dtype)
        taken = torch.zeros_like(scores).scatter_add_(2, tokens[:, None].expand(-1, nodes, -1), earlier_siblings)
        scores = scores.masked_fill(taken > 0, -torch.inf)
    drawn = (tree.parents >= 0) & (sequences.params.temperature > 0)[:, None]
    return torch.where(drawn[..., None], scores.softmax(2), certain)


def _one_hot(tokens: Tensor, vocab_size: int, dtype: torch.dtype) -> Tensor:
    return (tokens[..., None] == torch.arange(vocab_size, device=tokens.device)).to(dtype)


def check_kernel(kernel: Any) -> None:
    if is_kernel(inner := kernel.fn):
        while is_kernel(inner):
            inner = inner.fn
        raise SpecloopError(
            f"verifier kernel {inner.__name__} is wrapped in @triton.autotune or @triton.heuristics; keep only "
            f"@triton.jit: the engine sets {', '.join(_CONSTANTS)} itself, and tuning cannot run inside a CUDA graph"
        )
    names = list(kernel.arg_names)
    if len(names) != len(_POINTERS + _CONSTANTS) or set(names[len(_POINTERS) :]) != set(_CONSTANTS):
        raise SpecloopError(
            f"verifier kernel {kernel.fn.__name__} takes ({', '.join(names)}); expected ({', '.join(_POINTERS)}) and "
            f"then the tl.constexpr arguments {', '.join(_CONSTANTS)}"
        )


def run_kernel(kernel: Any, tree: DraftTree, p: Tensor, q: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Each row's last accepted node and next token, [B]. Rows and vocabulary are padded so that it needs no masks."""
    batch, nodes, vocab_size = p.shape
    width = runtime.next_power_of_2(vocab_size)
    # The interpreter pays for each program, so there one program takes as many requests as it can hold.
    room = runtime.INTERPRETER_BLOCK // width if runtime.is_interpreted(p.device) else 1
    rows = min(runtime.next_power_of_2(batch), max(room, 1))
    programs = runtime.cdiv(batch, rows)
    padded = torch.arange(programs * rows, device=p.device).clamp(max=batch - 1)
    p, q = (pad(table, (0, width - vocab_size)) for table in (p, q))
    seeds = sequences.params.stream + sequences.steps
    last, token = torch.full_like(padded, EMPTY), torch.full_like(padded, EMPTY)
    inputs = [tensor[padded].contiguous() for tensor in (tree.tokens, tree.parents, p, q, seeds)]
    runtime.launch(kernel, (programs,), *inputs, last, token, ROWS=rows, N=nodes, V=width)
    return last[:batch], token[:batch]
