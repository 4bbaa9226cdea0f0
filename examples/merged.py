"""Any two drafters as one: the target scores the union of their trees.

python -m specloop.train_eval drafter=user drafter._target_=examples/merged.py:Merged \
    +drafter.first._target_=specloop.NGram +drafter.second._target_=examples.suffix_tree.SuffixTree

Each fills the `tree` by itself, so the union has up to twice its nodes. Both observe the union's nodes and verdict.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import specloop


def union(first: specloop.DraftTree, second: specloop.DraftTree, depth: int) -> specloop.DraftTree:
    """Each path of up to `depth` tokens once. It reads no device value.

    It has no proposal, since its children follow neither drafter's distribution. A verifier then takes each as a
    deterministic draft, which is exact however the tree was chosen.
    """
    tokens = torch.cat([first.tokens, second.tokens], dim=1)
    shifted = torch.where(second.parents < 0, -1, second.parents + first.tokens.shape[1])
    parents = own_parents = torch.cat([first.parents, shifted], dim=1)
    for _ in range(depth + 1):  # duplicates have the same token and parent; each round merges one more level
        duplicates = (tokens[:, :, None] == tokens[:, None]) & (parents[:, :, None] == parents[:, None])
        earliest = duplicates.int().argmax(2)
        parents = torch.where(own_parents < 0, -1, earliest.gather(1, own_parents.clamp(min=0)))
    return specloop.DraftTree(tokens, parents).keep(earliest == torch.arange(tokens.shape[1], device=tokens.device))


def to_both(hook: str) -> Callable[..., None]:
    def forward(self: "Merged", *arguments: object) -> None:
        for part in self.parts:
            getattr(part, hook)(*arguments)

    return forward


class Merged(specloop.Drafter):
    def __init__(self, first: specloop.Drafter, second: specloop.Drafter) -> None:
        if first is second or not all(isinstance(part, specloop.Drafter) for part in (first, second)):
            raise specloop.SpecloopError("Merged takes two distinct Drafters; wrap a function in FunctionDrafter")
        self.parts = (first, second)

    @property
    def name(self) -> str:
        return " + ".join(part.name for part in self.parts)

    @property
    def trained_prompts(self) -> frozenset[str]:
        return self.parts[0].trained_prompts | self.parts[1].trained_prompts

    def default_depth(self, target: specloop.Target) -> int | None:
        return min(filter(None, (part.default_depth(target) for part in self.parts)), default=None)

    def attach(self, target: specloop.Target, shape: specloop.TreeShape) -> None:
        first, second = self.parts
        first.attach(target, shape)
        second.attach(target, shape)
        self.taps, self.on_host = (*first.taps, *second.taps), first.on_host or second.on_host
        self.capturable = first.capturable and second.capturable
        self.observes_packed = first.observes_packed and second.observes_packed
        self.backlog = min((part.backlog for part in self.parts if part.backlog is not None), default=None)
        self.widths = [sum(map(target.feature_size, part.taps)) for part in self.parts]
        limits = [part.context_limit for part in self.parts if part.context_limit is not None]
        self.context_limit = max(limits) if len(limits) == 2 else None

    def propose(self, sequences: specloop.Sequences, budget: specloop.Budget) -> specloop.DraftTree:
        draw = "greedy" if budget.draw == "sampled" else budget.draw  # without a proposal, greedy drafts are best
        trees = []
        for part in self.parts:
            depth = budget.depth
            if part.context_limit is not None:
                depth = depth.minimum(part.context_limit - sequences.lengths).clamp(min=0)
            constrain = budget.constrain and (part.guided_decoder or budget.constrain)
            tree = part.propose(sequences, replace(budget, depth=depth, draw=draw, constrain=constrain))
            trees.append(tree.keep(tree.ancestry(sequences.backend)[0] <= depth[:, None]))
        return union(trees[0], trees[1], budget.shape.depth)

    def observe_prompt(self, sequences: specloop.Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        for part, own in self.shares(features):
            part.observe_prompt(sequences, rows, span, own)

    def observe_packed(
        self, sequences: specloop.Sequences, prompts: specloop.PackedPrompts, features: Tensor | None
    ) -> None:
        for part, own in self.shares(features):
            part.observe_packed(sequences, prompts, own)

    def observe(self, sequences: specloop.Sequences, output: specloop.TargetOutput, verdict: specloop.Verdict) -> None:
        for part, own in self.shares(output.features):
            part.observe(sequences, output._replace(features=own), verdict)

    def weights_revision(self) -> object:
        return [part.weights_revision() for part in self.parts]

    def shares(self, features: Tensor | None) -> list[tuple[specloop.Drafter, Tensor | None]]:
        chunks = (None, None) if features is None else features.split(self.widths, dim=-1)
        return [(part, chunk if part.taps else None) for part, chunk in zip(self.parts, chunks, strict=True)]

    allocate, start_request, end_request = map(to_both, ["allocate", "start_request", "end_request"])
    warm_up, catch_up, release_graphs = map(to_both, ["warm_up", "catch_up", "release_graphs"])
    sleep, wake, close = map(to_both, ["sleep", "wake", "close"])
    forget_requests, isolate_requests = map(to_both, ["forget_requests", "isolate_requests"])
