"""The device's work: the prompt pass and the step. Neither reads a device value on the host, but for a grammar."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.user_code import blamed_on
from specloop.core.verdict import Verdict
from specloop.drafters import Drafter
from specloop.engine import screening
from specloop.engine.prefill import plan_prompt_passes
from specloop.engine.stopwatch import Stopwatch
from specloop.guided import GrammarState, mask_logits
from specloop.target import Block, Target
from specloop.verifiers import Verifier


class RowResult(NamedTuple):
    emitted: list[int]
    accepted: int
    tried: int
    proposed: int
    active: bool


@dataclass(frozen=True)
class StepResult:
    """What the host needs of a step, still on the device."""

    table: Tensor  # [B, 5 + N]: count, accepted, tried, proposed, active, then the emitted tokens
    draft: DraftTree  # as the drafter returned it
    flaws: Tensor  # [B, N] bool

    def rows(self) -> list[RowResult]:
        return [
            RowResult(emitted[:count], accepted, tried, proposed, bool(active))
            for count, accepted, tried, proposed, active, *emitted in self.table.tolist()
        ]


class Stepper:
    """The parts of one call, bound to its buffers."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        shape: TreeShape,
        verifier: Verifier,
        sequences: Sequences,
        stopwatch: Stopwatch,
    ) -> None:
        self.target, self.drafter, self.shape, self.verifier = target, drafter, shape, verifier
        self.sequences, self.stopwatch = sequences, stopwatch
        self.grammars: dict[int, GrammarState] = {}  # for each guided row, the state after its committed text
        self._mask = partial(mask_logits, self.grammars, target.vocab_size)
        self.taps = drafter.taps if drafter else ()
        nodes = shape.nodes if drafter else 1
        self.cache = target.new_cache(slots=len(sequences), positions=sequences.max_length + nodes)
        self.tell_drafter("allocate", shape)

    def step(self) -> StepResult:
        sequences = self.sequences
        with self.stopwatch.phase("draft"):
            budget = self._budget()
            draft = self._propose(budget)
            tree, depths, visible, flaws = self._screen(draft, budget)
        with self.stopwatch.phase("verify"):
            starts = sequences.lengths - 1
            block = Block(tree.tokens, starts, depths, visible, Block.context_for(sequences, tree.tokens.shape[1]))
            (output,) = self.target.forward(self.cache, [block], self.taps)
            verdict = self._verify(output.logits, tree, depths)
        kept = sequences.commit(verdict)
        self.cache.keep_path(starts, kept, sequences.backend)
        with self.stopwatch.phase("draft"):
            self.tell_drafter("observe", output, kept)
        return StepResult(self._tally(tree, verdict, kept), draft, flaws)

    def read_prompts(self, prompt_lengths: Mapping[int, int], max_num_tokens: int) -> StepResult:
        """Cache the prompts of the rows just admitted, and commit each one's first token."""
        sequences = self.sequences
        roots = torch.full_like(sequences.lengths, EMPTY)
        logits = None
        with self.stopwatch.phase("prompt"):
            for pieces in plan_prompt_passes(prompt_lengths, max_num_tokens):
                blocks = [
                    Block.prompt(sequences.tokens[rows, span], row=rows.start, start=span.start, score_last=last)
                    for rows, span, last in pieces
                ]
                outputs = self.target.forward(self.cache, blocks, self.taps)
                for (rows, span, last), output in zip(pieces, outputs, strict=True):
                    self.tell_drafter("observe_prompt", rows, span, output.features)
                    if logits is None:
                        logits = output.logits.new_zeros(len(sequences), 1, self.target.vocab_size)
                    if last:
                        logits[rows], roots[rows] = output.logits, sequences.tokens[rows, span.stop - 1]
            assert logits is not None
            tree = DraftTree.from_roots(roots)
            verdict = self._verify(logits, tree, torch.zeros_like(tree.tokens))
            return StepResult(self._tally(tree, verdict, sequences.commit(verdict)), tree, torch.zeros_like(tree.live))

    def tell_drafter(self, hook: str, *arguments: object) -> None:
        if self.drafter:
            with blamed_on(f"drafter {self.drafter.name}"):
                getattr(self.drafter, hook)(self.sequences, *arguments)

    def _budget(self) -> Budget:
        sequences = self.sequences
        room = sequences.limits - sequences.lengths - 1  # the target's own token must fit too
        if self.drafter and self.drafter.context_limit is not None:
            room = room.minimum(self.drafter.context_limit - sequences.lengths)
        depth = room.clamp(0, self.shape.depth) * sequences.active
        # Pruning spoils samples, whereas any rule is exact on chosen children.
        draw = "greedy" if self.shape.pruned and self.verifier.wants == "sampled" else self.verifier.wants
        return Budget(self.shape, depth, draw, self._mask if self.grammars else None)

    def _propose(self, budget: Budget) -> DraftTree:
        roots = self.sequences.roots
        if self.drafter is None:
            return DraftTree.from_roots(roots)
        with blamed_on(f"drafter {self.drafter.name}"):
            draft = self.drafter.propose(self.sequences, budget)
        draft = screening.check_layout(draft, roots, self.target.vocab_size, self.drafter.name)
        if self.shape.pruned and draft.proposal is not None:  # whatever the drafter believes of its samples
            draft = replace(draft, proposal=replace(draft.proposal, drawn="pruned"))
        return draft

    def _screen(self, draft: DraftTree, budget: Budget) -> tuple[DraftTree, Tensor, Tensor, Tensor]:
        """Drop the drafts of idle and flawed rows, and nodes past the budget. Also gives the ancestry and the flaws."""
        sequences = self.sequences
        flaws = screening.find_flaws(draft, sequences.roots, self.target.vocab_size)
        tree = draft.keep((sequences.active & ~flaws.any(1))[:, None])
        tree.tokens[:, 0] = sequences.roots
        depths, visible = tree.ancestry(sequences.backend)
        return tree.keep(depths <= budget.depth[:, None]), depths, visible, flaws

    def _verify(self, logits: Tensor, tree: DraftTree, depths: Tensor) -> Verdict:
        logits = self.sequences.penalise(logits, tree)
        if self.grammars:
            logits = self._mask(logits, tree)
        with blamed_on(f"verifier {self.verifier.name}"):
            result = self.verifier(logits, tree, self.sequences, depths)
        return screening.check_verdict(result, tree, self.target.vocab_size, self.verifier.name, self.sequences.static)

    def _tally(self, tree: DraftTree, verdict: Verdict, kept: Verdict) -> Tensor:
        accepted = (verdict.count - 1).clamp(min=0)
        refused_next = (tree.parents == verdict.path.gather(1, accepted[:, None])).any(1)
        counts = [kept.count, accepted, accepted + refused_next, tree.live[:, 1:].sum(1), self.sequences.active]
        return torch.cat([torch.stack(counts, dim=1), kept.emitted], dim=1)
