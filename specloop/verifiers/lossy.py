"""Rules that accept more by giving up the target's distribution."""

import torch
from torch import Tensor

import specloop_kernels
from specloop.core.sequences import Sequences
from specloop.core.shapes import TreeShape
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.errors import SpecloopError, require_int, require_number
from specloop.target import Target
from specloop.verifiers.base import Verifier


class Typical(Verifier):
    """Medusa's lossy rule: accept a token if p > min(epsilon, delta * exp(-entropy)).

    At temperature 0 it is greedy.
    """

    lossless = False
    capturable = True
    wants = "greedy"

    def __init__(self, *, epsilon: float = 0.09, delta: float = 0.3) -> None:
        require_number("verifier.epsilon", epsilon, 0, 1, "between 0 and 1")
        require_number("verifier.delta", delta, 0, 1, "between 0 and 1")
        self.epsilon, self.delta = epsilon, delta

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        return Verdict(
            *specloop_kernels.verify_typical(
                logits,
                tree.tokens,
                tree.parents,
                sequences.params,
                sequences.lengths[:, None] + depths,
                thresholds=sequences.thresholds(logits),
                epsilon=self.epsilon,
                delta=self.delta,
                backend=sequences.backend,
            )
        )


class Relaxed(Verifier):
    """TensorRT-LLM's lossy rule: accept a `top_k` token whose probability is within `delta` of the largest.

    `span` is a pair of tokens or ids, such as ("<think>", "</think>"). The rule then holds only in steps that begin
    inside such a span, and every other step is verified exactly, as by `Match`.
    """

    lossless = False
    capturable = True
    wants = "greedy"

    def __init__(self, *, top_k: int = 10, delta: float = 0.6, span: tuple[str | int, str | int] | None = None) -> None:
        require_int("verifier.top_k", top_k, 1)
        require_number("verifier.delta", delta, 0, 1, "between 0 and 1")
        if span is not None and (not isinstance(span, list | tuple) or len(span) != 2 or span[0] == span[1]):
            raise SpecloopError(
                f"verifier.span must be two different tokens or ids, a beginning and an end; got {span!r}"
            )
        self.top_k, self.delta, self.span = top_k, delta, span

    def attach(self, target: Target, shape: TreeShape) -> None:
        self._span_ids = [_token_id(marker, target) for marker in self.span or ()]

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        return Verdict(
            *specloop_kernels.verify_relaxed(
                logits,
                tree.tokens,
                tree.parents,
                sequences.params,
                sequences.lengths[:, None] + depths,
                thresholds=sequences.thresholds(logits),
                top_k=self.top_k,
                delta=self.delta,
                enabled=self._inside_span(sequences) if self.span else None,
                backend=sequences.backend,
            )
        )

    def _inside_span(self, sequences: Sequences) -> Tensor:
        positions = torch.arange(sequences.tokens.shape[1], device=sequences.tokens.device)
        committed = positions < sequences.lengths[:, None]
        begin, end = (torch.where(committed & (sequences.tokens == id), positions, -1).amax(1) for id in self._span_ids)
        return begin > end


def _token_id(marker: str | int, target: Target) -> int:
    found = target.tokenizer.get_vocab().get(marker) if isinstance(marker, str) and target.tokenizer else marker
    if type(found) is not int or not 0 <= found < target.vocab_size:
        raise SpecloopError(f"verifier.span: {marker!r} is not a single token of {target.name}")
    return found
