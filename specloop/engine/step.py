"""The device's work: one step. It reads no device value on the host, but for a grammar or a part that is `on_host`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from specloop.core.packed_prompts import PackedPrompts
from specloop.core.proposal import draws_so_far
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import EMPTY, MAX_NODES
from specloop.core.user_code import blamed_on
from specloop.core.verdict import Verdict
from specloop.drafters import Drafter
from specloop.engine import validation
from specloop.engine.guards import SettingsGuard
from specloop.engine.policies import Policy, allot, allots, prune, prunes, report_tree
from specloop.engine.prefill import Prefill
from specloop.engine.provenance import Provenance
from specloop.engine.results import StepTables, raw_logprobs, tabulate, tabulate_logprobs
from specloop.engine.stopwatch import Stopwatch
from specloop.engine.user_parts import user_parts
from specloop.engine.validation import CheckedDraft
from specloop.guided import GrammarState, mask_logits
from specloop.target import Block, ModelState, TargetOutput
from specloop.verifiers import Match, Verifier

Forward = Callable[[list[Block]], list[TargetOutput]]


class Scorer(Protocol):
    """What a step needs of the target. Replay and planning put something else in its place."""

    vocab_size: int
    reads_packed_prompts: bool  # whether `forward` takes a `Block.of_packed`

    @property
    def eos_ids(self) -> tuple[int, ...]: ...

    def new_state(self, sequences: Sequences, *, margin: int) -> ModelState: ...

    def forward(self, cache: ModelState, blocks: Sequence[Block], taps: Sequence[int] = ()) -> list[TargetOutput]: ...


class Stepper:
    """The parts, bound to buffers. A step may be given the first rows of `sequences` alone.

    pads_trees  whether every tree is padded to its shape's nodes, or to a doubling of them, so that few graphs serve.
    """

    def __init__(
        self,
        target: Scorer,
        sequences: Sequences,
        stopwatch: Stopwatch,
        *,
        drafter: Drafter | None,
        shape: TreeShape,
        verifier: Verifier,
        policy: Policy | None = None,
        max_num_tokens: int = 1024,
        pads_trees: bool = False,
    ) -> None:
        self._pads_trees = pads_trees
        self.drafter, self.shape, self.verifier, self.policy = drafter, shape, verifier, policy
        self.sequences, self.stopwatch, self.max_num_tokens = sequences, stopwatch, max_num_tokens
        self.vocab_size = sequences.vocab_size = target.vocab_size
        self.reads_packed_prompts = target.reads_packed_prompts
        self.grammars: dict[int, GrammarState] = {}  # for each guided row, the state after its committed text
        margin = 1 if drafter is None else max(shape.nodes, shape.scratch_nodes * drafter.uses_target_state)
        if pads_trees and drafter is not None and not drafter.capturable:
            margin = max(margin, MAX_NODES)  # its trees may outgrow their shape, and a reserved pool cannot be widened
        self.margin = margin
        self.state = sequences.target_state = target.new_state(sequences, margin=margin)
        self.forward: Forward = partial(target.forward, self.state, taps=() if drafter is None else drafter.taps)
        self._undrafted = CheckedDraft.of_roots(sequences.lengths)
        self._gives_logits = drafter is not None and drafter.reads_logits
        self.user_parts = user_parts(drafter=drafter, verifier=verifier, policy=policy, tree=shape)
        self.guard = SettingsGuard(sequences, self.user_parts)
        self.provenance = Provenance(drafter, shape, verifier, policy)
        self.tell_drafter("allocate", sequences, shape)

    @property
    def logit_bytes(self) -> int:
        """What the logits of the largest pass can take: with penalties and logprobs, four copies in fp32."""
        nodes = self.shape.nodes
        return min(len(self.sequences) * nodes, max(self.max_num_tokens, nodes)) * self.vocab_size * 16

    def step(
        self,
        sequences: Sequences,
        shape: TreeShape | None,
        rows: Sequence[int],
        chunks: Sequence[Block] = (),
        *,
        forward: Forward | None = None,
        prefill: Prefill | None = None,
    ) -> StepTables:
        """Draft `shape` (None drafts nothing), and verify the trees of the decoding `rows`, which rise.

        That is one forward pass, with any prefill chunks in it, unless it would exceed `max_num_tokens`.
        A step without `rows` is prefill alone. `prefill` says what packed `chunks` hold, outside a graph.
        """
        forward = forward or self.forward
        if not rows:
            return self._start(chunks, forward(list(chunks)), prefill)
        sequences.logged.clear()
        with self.stopwatch.phase("draft"):
            drafts = self._propose(sequences, shape)
        self.guard.check(sequences)
        sequences.tree = drafts.tree
        tables, logprobs, observed, prefilled = [], [], [], list[TargetOutput]()
        for start, stop, riders in self.passes(sequences, rows, drafts.tree.tokens.shape[1], chunks):
            batch, draft = sequences.of_rows(start, stop), drafts.of_rows(start, stop)
            with self.stopwatch.phase("verify"):
                trees = Block.after(batch, draft.tree.tokens, draft.starts, draft.depths, draft.visible)
                output, *prefilled = forward([trees, *riders])
                raw = raw_logprobs(output.logits, batch)
                verdict = self._verify(batch, output.logits, draft)
            with self.stopwatch.phase("commit"):
                kept = batch.commit(verdict)
                self.state.keep_path(draft.starts, kept, batch.backend, start)
                tables.append((start, tabulate(draft, verdict, kept, batch)))
                if raw is not None:
                    logprobs.append((False, start, tabulate_logprobs(raw, kept, batch)))
            if self.drafter is not None:
                observed.append((start, *self._for_drafter(output, batch is sequences), *kept))
        if self.drafter is not None:
            with self.stopwatch.phase("draft"):
                logits, features, path, emitted, count = _joined(observed, len(sequences))
                self.tell_drafter("observe", sequences, TargetOutput(logits, features), Verdict(path, emitted, count))
                if shape is not None and self.policy is not None and prunes(self.policy):
                    report_tree(self.policy, sequences, Verdict(path, emitted, count))
        if chunks and not prefilled:
            prefilled = forward(list(chunks))
        first = self._start(chunks, prefilled, prefill)
        return StepTables(tables, first.started, dict(sequences.logged), [*logprobs, *first.logprobs])

    def tell_drafter(self, hook: str, *arguments: object) -> None:
        if self.drafter is not None:
            with blamed_on(f"drafter {self.drafter.name}"):
                getattr(self.drafter, hook)(*arguments)

    def _propose(self, sequences: Sequences, shape: TreeShape | None) -> CheckedDraft:
        drafter = self.drafter
        if drafter is None or shape is None:
            return self._undrafted.rooted_at(*sequences.bounds()[:2])
        roots, starts, room = sequences.bounds(shape.depth, drafter.context_limit)
        # Pruning biases sampled children, so draft greedily: every verifier is exact on deterministic drafts.
        draw = "greedy" if shape.pruned and self.verifier.wants == "sampled" else self.verifier.wants
        mask = partial(mask_logits, self.grammars, self.vocab_size) if self.grammars else None
        asked = granted = Budget(shape, room, draw, mask and (drafter.guided_decoder or mask))
        if self.policy is not None and allots(self.policy):
            granted = allot(self.policy, sequences, asked)
            # A row that is granted nothing is still asked for a token, so that the drafter's cache keeps up with it.
            asked = replace(granted, depth=granted.depth.clamp(min=1).minimum(room))
        pruning = self.policy is not None and prunes(self.policy)
        if pruning and asked.floor is None:
            asked = replace(asked, floor=roots.new_zeros((), dtype=torch.float32))
        draws = draws_so_far()
        with blamed_on(f"drafter {drafter.name}"):
            tree = drafter.propose(sequences, asked)
        tree = validation.check_layout(tree, roots, self.vocab_size, drafter.name)
        if sequences.any_sampled:
            self.provenance.inspect(tree, draws_so_far() - draws)
        if self._pads_trees and tree.tokens.shape[1] != shape.nodes:
            doublings = ((tree.tokens.shape[1] - 1) // shape.nodes).bit_length()
            tree = tree.padded(min(shape.nodes << doublings, MAX_NODES))
        if shape.pruned and tree.proposal is not None:  # whatever the drafter believes of its samples
            tree = replace(tree, proposal=replace(tree.proposal, drawn="pruned"))
        draft = validation.check_draft(tree, roots, starts, granted, self.vocab_size, sequences.backend)
        if self.policy is None or not pruning:
            return draft
        kept = ~(draft.visible & ~prune(self.policy, sequences, draft.tree)[:, None]).any(2)  # with all its ancestors
        again = validation.check_draft(
            draft.tree.keep(kept), roots, starts, granted, self.vocab_size, sequences.backend
        )
        return again._replace(flaw=draft.flaw, proposed=draft.proposed)

    def passes(
        self, sequences: Sequences, rows: Sequence[int], nodes: int, chunks: Sequence[Block]
    ) -> list[tuple[int, int, Sequence[Block]]]:
        """The first and the end row of each forward pass, and the prefill chunks that ride in it."""
        most = max(self.max_num_tokens // nodes, 1)
        by_row_number = self._gives_logits or not self.verifier.capturable  # as a user's part may go
        if len(sequences) <= most and (sequences.static or by_row_number):
            spans = [[0, len(sequences)]]
        else:
            spans = []
            for row in rows:
                if spans and row < spans[-1][0] + most:
                    spans[-1][1] = row + 1
                else:
                    spans.append([row, row + 1])
        *others, (start, stop) = spans
        if chunks:
            trees = stop - start if sequences.static else sum(row >= start for row in rows)
            fit = trees * nodes + sum(chunk.tokens.numel() for chunk in chunks) <= self.max_num_tokens
            chunks = chunks if fit else ()
        return [*((first, end, ()) for first, end in others), (start, stop, chunks)]

    def _verify(self, sequences: Sequences, logits: Tensor, draft: CheckedDraft) -> Verdict:
        tree, first = draft.tree, sequences.first_row
        logits = sequences.penalise(logits, tree)
        if self.grammars:
            states = {row - first: state for row, state in self.grammars.items() if 0 <= row - first < len(sequences)}
            logits = mask_logits(states, self.vocab_size, logits, tree)
        with blamed_on(f"verifier {self.verifier.name}"):
            result = self.verifier(logits, tree, sequences, draft.depths)
        self.guard.check(sequences)
        if type(self.verifier).__call__ is Match.__call__:  # its kernels cannot give a malformed verdict
            return result
        return validation.check_verdict(result, tree, self.vocab_size, self.verifier.name, sequences.static)

    def _for_drafter(self, output: TargetOutput, whole: bool) -> TargetOutput:
        """The logits of several passes are kept only if the drafter reads them."""
        return output if whole or self._gives_logits else TargetOutput(output.logits.new_empty(0), output.features)

    def _start(self, chunks: Sequence[Block], outputs: Sequence[TargetOutput], prefill: Prefill | None) -> StepTables:
        """Show the drafter the prefill chunks, and commit the first token of each prompt that they complete."""
        if chunks and chunks[0].packed:
            return self._start_packed(chunks[0].packed, outputs[0], prefill)
        ends = []
        for chunk, output in zip(chunks, outputs, strict=True):
            self.tell_drafter("observe_prompt", self.sequences, chunk.rows, chunk.span, output.features)
            if chunk.ends_prompt:
                ends.append((chunk, output.logits))
        if not ends:
            return StepTables([], [])
        start, stop = min(chunk.first_row for chunk, _ in ends), max(chunk.rows.stop for chunk, _ in ends)
        batch = self.sequences.of_rows(start, stop) if self.verifier.capturable else self.sequences
        roots, logits = torch.full_like(batch.lengths, EMPTY), ends[0][1].new_zeros(len(batch), 1, self.vocab_size)
        for chunk, scores in ends:
            rows = slice(chunk.rows.start - batch.first_row, chunk.rows.stop - batch.first_row)
            logits[rows], roots[rows] = scores, chunk.tokens[:, -1]
        return self._commit_first(batch, roots, logits)

    def _start_packed(self, prompts: PackedPrompts, output: TargetOutput, prefill: Prefill | None) -> StepTables:
        """`prefill` is the host's copy of the layout, which a step in a graph has no use for."""
        sequences, drafter = self.sequences, self.drafter
        if drafter is not None and drafter.observes_packed:
            features = None if output.features is None else output.features[0]
            self.tell_drafter("observe_packed", sequences, prompts, features)
        elif drafter is not None:
            assert prefill is not None
            first = 0
            for row, span in sorted(prefill.spans.items()):
                features = None if output.features is None else output.features.narrow(1, first, len(span))
                rows = slice(row, row + 1)
                self.tell_drafter("observe_prompt", sequences, rows, slice(span.start, span.stop), features)
                first += len(span)
        if prefill is not None and not prefill.ending:
            return StepTables([], [])
        ending = prompts.present & (prompts.stops == sequences.prompt_lengths)
        roots = prompts.tokens[prompts.last].masked_fill(~ending, EMPTY)
        return self._commit_first(sequences, roots, output.logits[0, :, None])

    def _commit_first(self, batch: Sequences, roots: Tensor, logits: Tensor) -> StepTables:
        """`roots` [b] has the last token of each prompt that has ended, or -1. `logits` [b, 1, V] follow them."""
        batch.active |= roots != EMPTY
        draft = self._undrafted.rooted_at(roots, batch.lengths - 1)
        raw, verdict = raw_logprobs(logits, batch), self._verify(batch, logits, draft)
        kept, row = batch.commit(verdict), batch.first_row
        logprobs = [] if raw is None else [(True, row, tabulate_logprobs(raw, kept, batch))]
        return StepTables([], [(row, tabulate(draft, verdict, kept, batch))], logprobs=logprobs)


def _joined(passes: Sequence[tuple[Any, ...]], rows: int) -> Sequence[Any]:
    """Each pass's first row, logits, features and verdict -> those of the whole batch, idle where no pass was."""
    starts, *columns = zip(*passes, strict=True)
    if len(passes) == 1 and columns[-1][0].shape[0] == rows:
        return passes[0][1:]
    joined = []
    for parts, fill in zip(columns, (0, 0, EMPTY, EMPTY, 0), strict=True):
        whole = parts[0]
        if whole is not None and whole.numel():
            whole = whole.new_full((rows, *whole.shape[1:]), fill)
            for start, part in zip(starts, parts, strict=True):
                whole.narrow(0, start, part.shape[0]).copy_(part)
        joined.append(whole)
    return joined
