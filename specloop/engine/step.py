"""The device's work: one step. It reads no device value on the host, but for a grammar or a part that is `on_host`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.user_code import blamed_on
from specloop.core.verdict import Verdict
from specloop.drafters import Drafter
from specloop.engine import screening
from specloop.engine.prefill import Piece
from specloop.engine.screening import Screened
from specloop.engine.stopwatch import Stopwatch
from specloop.engine.tally import Tallies, tally
from specloop.guided import GrammarState, mask_logits
from specloop.target import Block, Target, TargetOutput
from specloop.verifiers import Match, Verifier


class Stepper:
    """The parts, bound to buffers. A step may be given the first rows of `sequences` alone."""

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
        self._undrafted = Screened.of_roots(sequences.lengths)
        positions = sequences.max_length + (shape.nodes if drafter else 1)
        self.cache = target.new_cache(slots=len(sequences), positions=positions)
        self.cache.backend = sequences.backend
        self.forward = partial(target.forward, self.cache, taps=drafter.taps if drafter else ())
        self.tell_drafter("allocate", sequences, shape)
        if drafter:
            vars(drafter)["_allocated_for"] = sequences

    def step(
        self,
        sequences: Sequences,
        shape: TreeShape | None,
        pieces: Sequence[Piece] = (),
        forward: Callable[[list[Block]], list[TargetOutput]] | None = None,
    ) -> Tallies:
        """Draft `shape` (None drafts nothing), and score the trees and any pieces of prompts in one forward pass."""
        with self.stopwatch.phase("draft"):
            draft, starts = self._draft(sequences, shape)
        with self.stopwatch.phase("verify"):
            tree = draft.tree
            trees = Block.after(sequences, tree.tokens, starts, draft.depths, draft.visible)
            output, *prompts = (forward or self.forward)([trees, *self._blocks(pieces)])
            verdict = self._verify(sequences, output.logits, tree, draft.depths)
        with self.stopwatch.phase("commit"):
            kept = sequences.commit(verdict)
            self.cache.keep_path(starts, kept, sequences.kernels)
            table = tally(draft, verdict, kept, sequences)
        with self.stopwatch.phase("draft"):
            self.tell_drafter("observe", sequences, output, kept)
        return Tallies(table, self._start(pieces, prompts))

    def read_prompts(self, pieces: Sequence[Piece]) -> Tallies:
        """A step without trees."""
        return Tallies(None, self._start(pieces, self.forward(self._blocks(pieces))))

    @property
    def has_drafter(self) -> bool:
        """Whether the drafter's buffers are still the ones that it made for this stepper."""
        return self.drafter is not None and vars(self.drafter).get("_allocated_for") is self.sequences

    def tell_drafter(self, hook: str, *arguments: object) -> None:
        if self.drafter:
            with blamed_on(f"drafter {self.drafter.name}"):
                getattr(self.drafter, hook)(*arguments)

    def _draft(self, sequences: Sequences, shape: TreeShape | None) -> tuple[Screened, Tensor]:
        """The trees, and the positions [B] of their roots."""
        drafter = self.drafter
        if drafter is None or shape is None:
            roots, starts, _ = sequences.bounds()
            return self._undrafted.rooted_at(roots), starts
        roots, starts, room = sequences.bounds(shape.depth, drafter.context_limit)
        budget = self._budget(drafter, shape, room)
        with blamed_on(f"drafter {drafter.name}"):
            draft = drafter.propose(sequences, budget)
        draft = screening.check_layout(draft, roots, self.target.vocab_size, drafter.name)
        if shape.pruned and draft.proposal is not None:  # whatever the drafter believes of its samples
            draft = replace(draft, proposal=replace(draft.proposal, drawn="pruned"))
        return screening.screen(draft, roots, room, self.target.vocab_size, sequences.kernels), starts

    def _budget(self, drafter: Drafter, shape: TreeShape, room: Tensor) -> Budget:
        # Pruning biases sampled children, so draft greedily: every verifier is exact on deterministic drafts.
        draw = "greedy" if shape.pruned and self.verifier.wants == "sampled" else self.verifier.wants
        constrain = (drafter.guided_decoder or self._mask) if self.grammars else None
        return Budget(shape, room, draw, constrain)

    def _verify(self, sequences: Sequences, logits: Tensor, tree: DraftTree, depths: Tensor) -> Verdict:
        logits = sequences.penalise(logits, tree)
        if self.grammars:
            logits = self._mask(logits, tree)
        with blamed_on(f"verifier {self.verifier.name}"):
            result = self.verifier(logits, tree, sequences, depths)
        if type(self.verifier).__call__ is Match.__call__:  # its kernels cannot give a malformed verdict
            return result
        return screening.check_verdict(result, tree, self.target.vocab_size, self.verifier.name, sequences.static)

    def _blocks(self, pieces: Sequence[Piece]) -> list[Block]:
        return [
            Block.prompt(self.sequences.tokens[rows, span], row=rows.start, start=span.start, score_last=last)
            for rows, span, last in pieces
        ]

    def _start(self, pieces: Sequence[Piece], outputs: Sequence[TargetOutput]) -> Tensor | None:
        """Show the drafter the pieces, and commit the first token of each prompt that they complete."""
        sequences, ends = self.sequences, []
        for (rows, span, last), output in zip(pieces, outputs, strict=True):
            self.tell_drafter("observe_prompt", sequences, rows, span, output.features)
            if last:
                ends.append((rows, span, output.logits))
        if not ends:
            return None
        roots = torch.full_like(sequences.lengths, EMPTY)
        logits = ends[0][2].new_zeros(len(sequences), 1, self.target.vocab_size)
        for rows, span, scores in ends:
            logits[rows], roots[rows] = scores, sequences.tokens[rows, span.stop - 1]
        sequences.active |= roots != EMPTY
        draft = self._undrafted.rooted_at(roots)
        verdict = self._verify(sequences, logits, draft.tree, draft.depths)
        return tally(draft, verdict, sequences.commit(verdict), sequences)
