"""Decoding a timed round again, off the clock, with its trees. The user's drafter and policy take no part."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from torch import Tensor

import specloop_kernels
from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters import Drafter
from specloop.engine import Engine, Output, Policy, Request, Run, validation
from specloop.engine.step import Scorer
from specloop.evaluation.divergence import likeliest
from specloop.evaluation.flips import Choices, ChoiceWitness
from specloop.evaluation.op_witness import OpFindings, OpWitness
from specloop.evaluation.timed_drafts import TimedDrafts, TimedTrees, TimedWidths, timed_trees
from specloop.target import TargetOutput
from specloop.verifiers import Match, Verifier

Likeliest = tuple[list[float], list[int]]


class Witnessed(NamedTuple):
    """One request's eager rerun.

    picks   by the position in its text, what plain sampling picks from the step's logits.
    logits  by the same, the `likeliest` of the target's raw logits.
    choices  by the position of the token that was read, its routes and quantised outputs, if the target has any.
    """

    output: Output
    picks: dict[int, int]
    logits: dict[int, Likeliest]
    ops: OpFindings
    choices: dict[int, Choices]


class Redecoder:
    """The outputs must have their trees. `kv_tokens` is the room that the timed run had, or 0 if it is not known.

    Both reruns have the timed engine's settings, so they have one schedule and the same shapes. Results are by stream.
    """

    def __init__(self, engine: Engine, requests: Sequence[Request], outputs: Sequence[Output], kv_tokens: int) -> None:
        self._engine, self._kv_tokens = engine, kv_tokens or engine.config.max_kv_tokens
        self._trees = timed_trees(requests, outputs)
        repeats_hits = not engine.target.jumps  # the routes of a cached prefix could not be watched
        self._requests = [
            replace(request, arrival=None, trace=True, cache_revision=output.cache_revision if repeats_hits else None)
            for request, output in zip(requests, outputs, strict=True)
            if output.token_ids
        ]
        on_host = any(part is not None and part.on_host for part in (engine.drafter, engine.verifier))
        guided = all(request.sampling.guide is not None for request in requests)
        self.overlaps = engine.config.overlap and not on_host and not guided
        self.uses_graphs_or_overlap = engine.config.graphs or self.overlaps
        # A drafter on the host sets each step's width itself. On the device, only a policy can.
        chosen = engine.policy is not None or engine.config.max_concurrency is not None
        fit = all(len(tree.tokens) <= engine.tree.nodes for tree in self._trees.values())
        self._needs_policy = chosen and fit and engine.config.static and not on_host
        self._widths: list[int] = []

    def witnessed(self) -> dict[int, Witnessed]:
        """Op by op, with the verifier and the target watched."""
        engine, target = self._engine, self._engine.target
        drafter = _NotingDrafts(self._trees, engine, digests=self.uses_graphs_or_overlap)
        verifier = _NotingVerifier(engine.verifier)
        chooser = ChoiceWitness(engine.scorer, target)
        inner = chooser if target.jumps else engine.scorer
        # In a wider type, and without jumps, the logits themselves show a fault.
        scorer = OpWitness(inner, self._trees, twins=target.dtype.itemsize < 4 or target.jumps)
        policy = TimedWidths(drafter.next_width)
        outputs, self._widths = self._run(drafter, verifier, policy, scorer).outputs, policy.chosen
        # On a split target the leader alone holds the real verifier and sees the logits. Each rank sees its own ops.
        picks, logits = target.replica.decide("the lossless check", lambda: (verifier.picks, drafter.logits))
        by_rank = target.replica.each("the lossless check", lambda: scorer.findings)
        witnessed = {}
        for stream, output in self._by_stream(outputs).items():
            ops = OpFindings.joined([findings.get(stream, OpFindings()) for findings in by_rank])
            choices = chooser.choices(stream, output.prompt_ids + output.token_ids)
            witnessed[stream] = Witnessed(output, picks[stream], logits[stream], ops, choices)
        return witnessed

    @cached_property
    def plainly(self) -> dict[int, tuple[list[int], dict[int, Choices]]]:
        """The baseline's side: each request's new tokens by plain decoding, and the target's choices on the way."""
        engine = self._engine
        chooser = ChoiceWitness(engine.scorer, engine.target)
        outputs = self._by_stream(self._run(None, Match(), None, chooser).outputs)
        return {
            stream: (output.token_ids, chooser.choices(stream, output.prompt_ids + output.token_ids))
            for stream, output in outputs.items()
        }

    def as_timed(self) -> tuple[dict[int, Output], bool]:
        """Through the graphs and with overlap, as far as the timed run was; and whether any graph ran.

        It follows `witnessed`, whose widths it takes so that it need not wait for the device.
        """
        engine = self._engine
        drafter = TimedDrafts(self._trees, engine, digests=True)
        policy = TimedWidths(partial(next, iter(self._widths), 1))
        run = self._run(drafter, _TimedVerifier(engine.verifier), policy, engine.scorer)
        return self._by_stream(run.outputs), run.treatment.eager_launches < run.treatment.launches

    def _run(self, drafter: Drafter | None, verifier: Verifier, policy: Policy | None, scorer: Scorer) -> Run:
        player = self._engine.variant(
            drafter=drafter,
            verifier=verifier,
            scorer=scorer,
            policy=policy if self._needs_policy else None,
            max_concurrency=None,
            max_kv_tokens=self._kv_tokens,
            prefix_cache=False,
        )
        try:
            return player.run(self._requests)
        finally:
            player.release_graphs()

    def _by_stream(self, outputs: Sequence[Output]) -> dict[int, Output]:
        return {request.stream: output for request, output in zip(self._requests, outputs, strict=True)}


class _NotingDrafts(TimedDrafts):
    """Notes the target's raw logits along each accepted path."""

    def __init__(self, trees: TimedTrees, engine: Engine, *, digests: bool) -> None:
        super().__init__(trees, engine, digests=digests)
        self.logits = defaultdict[int, dict[int, Likeliest]](dict)

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        super().observe(sequences, output, verdict)
        rows = zip(sequences.params.stream.tolist(), sequences.lengths.tolist(), verdict.count.tolist(), strict=True)
        for row, (stream, length, count) in enumerate(rows):
            if count:
                values, ids = likeliest(output.logits[row, verdict.path[row, :count]])
                self.logits[stream].update(enumerate(zip(values.tolist(), ids.tolist(), strict=True), length - count))


class _TimedVerifier(Verifier):
    """The verifier under test, on a copy of the logits, which it may edit."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier, self._name = getattr(verifier, "part", verifier), verifier.name  # a split target's is relayed
        self.on_host, self.capturable = verifier.on_host, verifier.capturable

    @property
    def name(self) -> str:
        return self._name

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        return self._verifier(logits.clone(), tree, sequences, depths)


class _NotingVerifier(_TimedVerifier):
    """Notes what plain sampling picks from the same logits, along the path that the verifier accepts."""

    def __init__(self, verifier: Verifier) -> None:
        super().__init__(verifier)
        self.picks = defaultdict[int, dict[int, int]](dict)

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        result = super().__call__(logits, tree, sequences, depths)
        verdict = validation.check_verdict(result, tree, logits.shape[2], self.name, sequences.static)
        rows, order = (verdict.path != EMPTY).nonzero(as_tuple=True)
        if not len(rows):
            return verdict
        nodes, positions = verdict.path[rows, order], sequences.lengths[rows] + order
        scores, alone = logits[rows, nodes, None], DraftTree.from_roots(tree.tokens[rows, nodes].clamp(min=0))
        params = specloop_kernels.SamplingParams(*(column[rows] for column in sequences.params))
        _, picks, _ = specloop_kernels.verify_match(
            scores,
            alone.tokens,
            alone.parents,
            params,
            positions[:, None],
            thresholds=sequences.thresholds(scores, params),
            backend=sequences.backend,
        )
        for stream, position, pick in zip(
            params.stream.tolist(), positions.tolist(), picks[:, 0].tolist(), strict=True
        ):
            self.picks[stream][position] = pick
        return verdict
