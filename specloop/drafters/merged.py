"""Any two drafters under one node budget."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from specloop.core.packed_prompts import PackedPrompts
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, Chain, StaticTree, TreeShape
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters.base import Drafter
from specloop.errors import SpecloopError
from specloop.findings import Finding
from specloop.target import Target, TargetOutput


def _to_both(hook: str) -> Callable[..., None]:
    def forward(self: "Merged", *arguments: object) -> None:
        for part in self.parts:
            getattr(part, hook)(*arguments)

    forward.__doc__ = "Tells both drafters."
    return forward


class Merged(Drafter):
    """A drafter that merges two drafters' trees, and keeps the `tree.nodes` likeliest nodes.

    A path that both propose counts once, and as likelier. Under a chain, the likelier of the two chains is verified. A
    drafter without probabilities drafts a chain where the tree needs them. A head must have been trained already.
    """

    observes_packed = True
    _own_findings: Sequence[Finding] = ()

    def __init__(self, first: Drafter, second: Drafter) -> None:
        if first is second or not all(isinstance(part, Drafter) for part in (first, second)):
            raise SpecloopError("Merged takes two distinct Drafters; wrap a function in FunctionDrafter")
        self.parts = first, second
        self.ranks_tokens = first.ranks_tokens or second.ranks_tokens

    @property
    def name(self) -> str:
        return " + ".join(part.name for part in self.parts)

    @property
    def trained_prompts(self) -> frozenset[str]:
        return self.parts[0].trained_prompts | self.parts[1].trained_prompts

    @property
    def draftable_tokens(self) -> frozenset[int] | None:
        first, second = (part.draftable_tokens for part in self.parts)
        return None if first is None or second is None else first | second

    @property
    def findings(self) -> Sequence[Finding]:
        """The current findings of both drafters, and any that a subclass sets."""
        found: list[Finding] = []
        for held in (*(part.findings for part in self.parts), self._own_findings):
            if isinstance(held, list | tuple):  # a user's drafter may use the name for something else
                found += [finding for finding in held if isinstance(finding, Finding) and finding not in found]
        return tuple(found)

    @findings.setter
    def findings(self, findings: Sequence[Finding]) -> None:
        self._own_findings = findings

    def default_depth(self, target: Target) -> int | None:
        return min(filter(None, (part.default_depth(target) for part in self.parts)), default=None)

    def attach(self, target: Target, shape: TreeShape) -> None:
        for part in (parts := self.parts):
            part.attach(target, _shape_for(part, shape))
            if getattr(part, "needs_training", False):
                raise SpecloopError(f"drafter {part.name} has no weights; train it alone, and merge its checkpoint")
        self.taps = (*parts[0].taps, *parts[1].taps)
        self.target_kv_layers = (*parts[0].target_kv_layers, *parts[1].target_kv_layers)
        self._widths = [sum(map(target.feature_size, part.taps)) for part in parts]
        self.capturable = all(part.capturable for part in parts)
        for claim in ("on_host", "reads_logits", "uses_target_state"):
            setattr(self, claim, any(getattr(part, claim) for part in parts))
        self.observes_packed = type(self).observes_packed and all(part.observes_packed for part in parts)
        self.remembers = any(part.remembers is not False for part in parts)
        self.backlog = min((part.backlog for part in parts if part.backlog is not None), default=None)
        limits = [part.context_limit for part in parts if part.context_limit is not None]
        self.context_limit = max(limits) if len(limits) == 2 else None
        self.execution_note = "; ".join(filter(None, (part.execution_note for part in parts)))

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        for part in self.parts:
            part.allocate(sequences, _shape_for(part, shape))

    def weights_revision(self) -> object:
        return [part.weights_revision() for part in self.parts]

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        # Choosing among samples would bias a rejection rule, and every rule is exact on deterministic drafts.
        draw = "greedy" if budget.draw == "sampled" else budget.draw
        shape, floor = budget.shape, budget.depth.new_zeros((), dtype=torch.float32)
        trees = []
        for part in self.parts:
            depth = budget.depth
            if part.context_limit is not None:
                depth = depth.minimum(part.context_limit - sequences.lengths).clamp(min=0)
            own = replace(budget, listen=None, shape=_shape_for(part, shape), depth=depth, draw=draw)
            trees.append(part.propose(sequences, own if budget.floor is not None else replace(own, floor=floor)))
        return _best_of(*trees, shape=shape)

    def observe_prompt(self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        for part, own in zip(self.parts, self._split(features), strict=True):
            part.observe_prompt(sequences, rows, span, own)

    def observe_packed(self, sequences: Sequences, prompts: PackedPrompts, features: Tensor | None) -> None:
        for part, own in zip(self.parts, self._split(features), strict=True):
            part.observe_packed(sequences, prompts, own)

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        for part, own in zip(self.parts, self._split(output.features), strict=True):
            part.observe(sequences, TargetOutput(output.logits, own), verdict)

    def isolate_requests(self) -> None:
        for part in self.parts:
            part.isolate_requests()
        self.remembers = any(part.remembers is not False for part in self.parts)

    def _split(self, features: Tensor | None) -> list[Tensor | None]:
        if features is None:
            return [None, None]
        return [own if own.shape[-1] else None for own in features.split(self._widths, dim=-1)]

    follow_weights = _to_both("follow_weights")
    warm_up, start_request, catch_up = map(_to_both, ("warm_up", "start_request", "catch_up"))
    end_request, forget_requests, release_graphs = map(_to_both, ("end_request", "forget_requests", "release_graphs"))
    sleep, wake, close = map(_to_both, ("sleep", "wake", "close"))


def _shape_for(part: Drafter, shape: TreeShape) -> TreeShape:
    if part.needs_static_tree and not isinstance(shape, StaticTree):
        return _chain(min(shape.depth, shape.nodes - 1))
    return shape


_chain = cache(Chain)  # a shape keeps tables on the device


def _best_of(first: DraftTree, second: DraftTree, *, shape: TreeShape) -> DraftTree:
    depth, offset = shape.depth, first.tokens.shape[1]
    ours, theirs = first.survival(depth), second.survival(depth)
    if shape.width == 1:
        wins = (ours.sum(1) >= theirs.sum(1))[:, None]
        ours, theirs = ours * (wins | (first.parents < 0)), theirs * ~wins
    same = (second.path_keys(depth)[:, :, None] == first.path_keys(depth)[:, None]) & second.live[..., None]
    same &= (ours > 0)[:, None]
    repeated, twins = same.max(2)
    shared = (same * theirs[..., None]).amax(1)
    survival = torch.cat([1 - (1 - ours) * (1 - shared), theirs * ~repeated], dim=1).clamp(max=1)
    places = twins.where(repeated, offset + torch.arange(twins.shape[1], device=twins.device))
    parents = torch.cat([first.parents, second.of_parent(places).where(second.parents >= 0, -1)], dim=1)
    union = DraftTree(torch.cat([first.tokens, second.tokens], dim=1), parents)
    for _ in range(depth):  # so that rounding puts no child above its parent
        survival = survival.minimum(union.of_parent(survival))
    union = replace(union, confidence=survival / union.of_parent(survival).clamp(min=1e-30))
    return union.best(survival.log(), shape.nodes)
