"""The lossless check of a verifier that claims plain decoding's tokens. docs/metrics.md gives the method.

A round is decoded again, off the clock, with the trees that were timed. Two things are then tested apart. The verifier
must emit exactly what plain sampling picks from the step's own logits, which needs no tolerance. And those logits must
agree with a plain pass over the output, within the rounding measured on this model and device.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

import specloop_kernels
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters import Drafter
from specloop.engine import Engine, Output, Request, validation
from specloop.evaluation.divergence import (
    Divergence,
    could_win,
    find_divergence,
    gap_errors,
    likeliest,
    measure_rounding,
)
from specloop.evaluation.likelihood import TeacherForcing
from specloop.target import TargetOutput
from specloop.verifiers import Verifier

Fidelity = Literal["identical", "lossless", "unproven", "lossy"]

# The largest error among a few hundred positions is passed among many thousands, but not by this factor.
_HEADROOM = 3
# Where rounding can change an expert or a quantised activation, this share of positions may jump.
_JUMPS = 0.2


def fidelity_of(verifier: Verifier) -> Fidelity:
    """What the verifier declares: plain decoding's tokens, its distribution, nothing, or another distribution."""
    if verifier.lossless is False:
        return "lossy"
    if verifier.identical:
        return "identical"
    return "lossless" if verifier.lossless else "unproven"


@dataclass(frozen=True, kw_only=True)
class Check:
    """One output's result. A fault is the index of the first new token that shows it, or None.

    verifier_fault  plain sampling picks another token from the same logits.
    target_fault    the logits, or a timed token that did not repeat, stray from a plain pass by more than rounding.
    error           the largest distance of those logits from the plain pass's.
    rounding        the measured distance between two plain passes.
    """

    tokens: int
    verifier_fault: int | None
    target_fault: int | None
    error: float | None
    rounding: float

    @property
    def failed(self) -> bool:
        return self.verifier_fault is not None or self.target_fault is not None


@dataclass
class _Seen:
    """Of one request, by the position in its text: plain sampling's pick, and the step's `likeliest` logits."""

    picks: dict[int, int] = field(default_factory=dict)
    logits: dict[int, tuple[list[float], list[int]]] = field(default_factory=dict)


class LosslessCheck:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._target = engine, engine.target
        self._rounding: float | None = None

    def __call__(
        self, requests: Sequence[Request], outputs: Sequence[Output], baselines: Sequence[Output]
    ) -> list[tuple[Check | None, Divergence | None]]:
        """The outputs must have their trees. One that equals its baseline is checked in the first round alone."""
        differ = [ours.token_ids != plain.token_ids for ours, plain in zip(outputs, baselines, strict=True)]
        wanted = [
            bool(ours.token_ids) and (parts or self._rounding is None)
            for ours, parts in zip(outputs, differ, strict=True)
        ]
        again, seen = self._decode_again(requests, outputs) if any(wanted) else (outputs, {})
        results: list[tuple[Check | None, Divergence | None]] = []
        for request, timed, repeat, plain, is_wanted in zip(requests, outputs, again, baselines, wanted, strict=True):
            check = self._check(request, timed, repeat, seen[request.stream]) if is_wanted else None
            results.append((check, self._divergence(request, timed.token_ids, plain.token_ids, check)))
        return results

    def _decode_again(
        self, requests: Sequence[Request], outputs: Sequence[Output]
    ) -> tuple[Sequence[Output], Mapping[int, _Seen]]:
        """The whole round, so that its passes have the same shapes. The user's drafter and policy take no part."""
        engine, seen = self._engine, defaultdict[int, _Seen](_Seen)
        # On a split target, the leader alone holds the real verifier, and alone sees the logits.
        witness = _Witness(getattr(engine.verifier, "part", engine.verifier), engine.verifier.name, seen)
        player = engine.variant(
            drafter=_TimedDrafts(requests, outputs, seen),
            verifier=witness,
            **dict.fromkeys(("policy", "max_concurrency")),
            **dict.fromkeys(("graphs", "overlap"), False),
        )
        again = player.run([replace(request, arrival=None, trace=False) for request in requests]).outputs
        replica = getattr(self._target, "replica", None)
        return again, seen if replica is None else replica.decide("the lossless check", lambda: seen)

    def _check(self, request: Request, timed: Output, again: Output, seen: _Seen) -> Check:
        prompt, tokens = request.prompt_ids, again.token_ids
        wrong = (index for index, token in enumerate(tokens) if seen.picks[len(prompt) + index] != token)
        forcing = TeacherForcing(self._target, prompt, max(len(tokens), len(timed.token_ids)))
        errors: list[float] = []
        for span, logits in forcing.logits(tokens):
            # The first token comes from prefill, which is itself a plain pass.
            values, ids = likeliest(logits[0])
            steps = [
                seen.logits.get(len(prompt) + i, (values.tolist(), ids.tolist())) for i in range(span.start, span.stop)
            ]
            own = torch.tensor([values for values, _ in steps], dtype=torch.float64, device=logits.device)
            errors += gap_errors(own, ids.new_tensor([ids for _, ids in steps]), logits).tolist()

        if self._rounding is None:
            self._rounding = measure_rounding(self._target, [*prompt, *tokens])
        largest, rounding = max(errors, default=0.0), self._rounding
        if largest > _HEADROOM * rounding:  # some texts round worse than the first did
            rounding = max(rounding, measure_rounding(self._target, [*prompt, *tokens[: errors.index(largest)]]))
        faults = [index for index, error in enumerate(errors) if error > _HEADROOM * rounding]
        if timed.token_ids != tokens:
            faults += self._unexplained(request, timed.token_ids, forcing, _HEADROOM * rounding)
        if self._target.jumps and len(faults) <= _JUMPS * len(tokens) + 1:
            faults = []
        return Check(
            tokens=len(tokens),
            verifier_fault=next(wrong, None),
            target_fault=min(faults, default=None),
            error=largest if largest < torch.inf else None,
            rounding=rounding,
        )

    def _unexplained(self, request: Request, tokens: list[int], forcing: TeacherForcing, rounding: float) -> list[int]:
        """A graph, or a part with a memory, may not repeat itself. Its tokens are then held to the plain pass."""
        return [
            index
            for span, chunk in forcing.logits(tokens)
            for index, raw in enumerate(chunk, span.start)
            if not could_win(
                self._target, request, request.prompt_ids + tokens[:index], raw, [tokens[index]], rounding
            )[2]
        ]

    def _divergence(
        self, request: Request, tokens: list[int], baseline: list[int], check: Check | None
    ) -> Divergence | None:
        found = find_divergence(self._target, request, tokens, baseline, check.rounding if check else None)
        if found is None or check is None or found.margin is None:
            return found
        if check.failed:
            return replace(found, kind="fault")
        if found.kind == "fault":  # the output has passed, so this asks only whether the baseline's token is sound
            tolerance = max(_HEADROOM * check.rounding, found.margin * self._target.jumps)
            return find_divergence(self._target, request, tokens, baseline, tolerance)
        return found


class _TimedDrafts(Drafter):
    """Proposes the trees that were timed, and notes the target's raw logits along each accepted path."""

    on_host = True

    def __init__(self, requests: Sequence[Request], outputs: Sequence[Output], seen: Mapping[int, _Seen]) -> None:
        self._seen, self._trees = seen, {}
        for request, output in zip(requests, outputs, strict=True):
            length = len(request.prompt_ids) + 1
            for tree in output.trees or ():
                self._trees[request.stream, length] = tree["tokens"][1:], tree["parents"][1:]
                length += len(tree["path"])

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        places = zip(sequences.params.stream.tolist(), sequences.lengths.tolist(), strict=True)
        drafts = [self._trees.get(place, ([], [])) for place in places]
        width = budget.shape.nodes - 1 if sequences.static else 0  # padded as it was, since shapes move the rounding
        width = max(width, *(len(tokens) for tokens, _ in drafts))
        roots = DraftTree.from_roots(sequences.roots)
        tokens, parents = (
            torch.cat([first, first.new_tensor([row + [EMPTY] * (width - len(row)) for row in rows])], dim=1)
            for first, rows in zip((roots.tokens, roots.parents), zip(*drafts, strict=True), strict=True)
        )
        return DraftTree(tokens, parents)

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        rows = zip(sequences.params.stream.tolist(), sequences.lengths.tolist(), verdict.count.tolist(), strict=True)
        for row, (stream, length, count) in enumerate(rows):
            values, ids = likeliest(output.logits[row, verdict.path[row, :count]])
            self._seen[stream].logits.update(enumerate(zip(values.tolist(), ids.tolist(), strict=True), length - count))


class _Witness(Verifier):
    """The verifier under test, and what plain sampling picks from the same logits along the path that it accepts."""

    on_host = True

    def __init__(self, verifier: Verifier, name: str, seen: Mapping[int, _Seen]) -> None:
        self._verifier, self._name, self._seen = verifier, name, seen

    @property
    def name(self) -> str:
        return self._name

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        result = self._verifier(logits.clone(), tree, sequences, depths)
        verdict = validation.check_verdict(result, tree, logits.shape[2], self.name, sequences.static)
        rows, order = (verdict.path != EMPTY).nonzero(as_tuple=True)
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
            backend=sequences.kernels,
        )
        for stream, position, pick in zip(
            params.stream.tolist(), positions.tolist(), picks[:, 0].tolist(), strict=True
        ):
            self._seen[stream].picks[position] = pick
        return verdict
