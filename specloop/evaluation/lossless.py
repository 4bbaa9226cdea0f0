"""The lossless check of a verifier that claims plain decoding's tokens.

A round is decoded again, off the clock, with the trees that were timed, and four things are tested apart. The verifier
must emit exactly what plain sampling picks from the step's own logits. The ops that see the tree must agree with their
fp32 twins. A second rerun, through the CUDA graphs and with overlap, must give the same logits bit for bit. And those
logits must agree with a plain pass over the output, within the rounding measured on this model and device. A
target in integer blocks is allowed none.

The ops are tested apart because, in 16 bits, a deep model's logits round by more than a wrong mask moves them, while
one op rounds by less than an ulp. The reruns have the timed trees, step sizes and prefix-cache hits, but not the
drafter's own ops or the arrival times.
"""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, starmap, takewhile, zip_longest
from operator import eq
from typing import Literal

import torch

from specloop.engine import Engine, Output, Request
from specloop.engine.results import TracedTree
from specloop.evaluation.divergence import (
    Divergence,
    could_win,
    find_divergence,
    gap_errors,
    ignores_shapes,
    likeliest,
    measure_rounding,
)
from specloop.evaluation.flips import Choices, Follower
from specloop.evaluation.likelihood import TeacherForcing
from specloop.evaluation.op_witness import Cause
from specloop.evaluation.redecoding import Redecoder, Witnessed
from specloop.evaluation.timed_drafts import DIGEST
from specloop.verifiers import Verifier

Fidelity = Literal["identical", "lossless", "unproven", "lossy"]

# The largest error among a few hundred positions is passed among many thousands, but not by this factor.
_HEADROOM = 3
# A fault changes quantised values too. So flips excuse no output in which more than this share of positions stray.
_MOST_EXCUSED = 0.2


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

    verifier_fault   plain sampling picks another token from the same logits.
    target_fault     the logits, or a timed token that did not repeat, stray from a plain pass by more than rounding.
    error            the largest distance of those logits from the plain pass's.
    rounding         the measured distance between two plain passes.
    op_fault         a node has the wrong input, the cache has changed, or an op strays from its twin: see `op_cause`.
    attention_calls  those compared with a twin, as are `recurrent_calls`. `op_ulps` is their largest error, if finite.
    rerun_fault     the rerun through the graphs or with overlap differs from the witnessed one.
    graphs, overlap  whether such a rerun was compared.
    unsteady         whether it could not be, since two witnessed reruns differed from each other too.
    repeated         whether the rerun gave the timed tokens. None in the journal of an earlier release.
    unseen_flips     whether a token was put down to a flip that could have happened, in a run that was not watched.
    """

    tokens: int
    verifier_fault: int | None
    target_fault: int | None
    error: float | None
    rounding: float
    op_fault: int | None = None
    op_cause: Cause | None = None
    attention_calls: int = 0
    recurrent_calls: int = 0
    op_ulps: float | None = 0.0
    rerun_fault: int | None = None
    graphs: bool = False
    overlap: bool = False
    unsteady: bool = False
    repeated: bool | None = None
    unseen_flips: bool = False

    @property
    def faults(self) -> dict[str, int]:
        """By the part that failed."""
        parts = dict(verifier=self.verifier_fault, ops=self.op_fault, rerun=self.rerun_fault, target=self.target_fault)
        return {part: position for part, position in parts.items() if position is not None}

    @property
    def failed(self) -> bool:
        return bool(self.faults)

    @property
    def tolerance(self) -> float:
        """Of `error`, in logits."""
        return _HEADROOM * self.rounding


@dataclass(frozen=True)
class _Rerun:
    """How one output fared through the graphs and with overlap. The fields are `Check`'s."""

    fault: int | None = None
    graphs: bool = False
    overlap: bool = False
    unsteady: bool = False


class LosslessCheck:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._target = engine, engine.target
        self._rounding: float | None = None
        self._has_checked_a_hit = False

    def __call__(
        self, requests: Sequence[Request], outputs: Sequence[Output], baselines: Sequence[Output], *, kv_tokens: int = 0
    ) -> list[tuple[Check | None, Divergence | None]]:
        """The outputs must have their trees. `kv_tokens` is the room that the timed run had, if it is known.

        One that equals its baseline is held to a plain pass only in the first round, and in the first with a hit in the
        prefix cache: the baseline has a cache too, so it would share a fault of the cache.
        """
        has_hit = any(output.cached_tokens and output.emitted_per_step for output in outputs)
        checks_all = self._rounding is None or (has_hit and not self._has_checked_a_hit)
        self._has_checked_a_hit |= has_hit
        wanted = {
            request.stream
            for request, ours, plain in zip(requests, outputs, baselines, strict=True)
            if ours.token_ids and (ours.token_ids != plain.token_ids or checks_all)
        }
        redecoder = Redecoder(self._engine, requests, outputs, kv_tokens) if wanted else None
        checks = self._check_round(redecoder, requests, outputs, wanted) if redecoder else {}
        results: list[tuple[Check | None, Divergence | None]] = []
        for request, timed, plain in zip(requests, outputs, baselines, strict=True):
            check = checks.get(request.stream)
            found = self._divergence(request, timed.token_ids, plain.token_ids, check)
            if self._target.jumps and redecoder and check and not check.failed and found and found.kind == "fault":
                check, found = self._after_flips(redecoder, request, plain.token_ids, check, found)
            results.append((check, found))
        return results

    def _check_round(
        self, redecoder: Redecoder, requests: Sequence[Request], outputs: Sequence[Output], wanted: set[int]
    ) -> dict[int, Check]:
        """By stream. The whole round is decoded again, so that its passes have the same shapes."""
        witnessed = redecoder.witnessed()
        reruns = _compare_reruns(redecoder, witnessed)
        _blame_timed_run(redecoder, witnessed, requests, outputs)
        checks = {}
        for request, timed in zip(requests, outputs, strict=True):
            if (again := witnessed.get(request.stream)) is None:
                continue
            rerun = reruns[request.stream]
            if request.stream in wanted or again.ops.fault or rerun.fault is not None:
                checks[request.stream] = self._check(request, timed, again, rerun)
        return checks

    def _check(self, request: Request, timed: Output, again: Witnessed, rerun: _Rerun) -> Check:
        prompt, tokens, ops = request.prompt_ids, again.output.token_ids, again.ops
        wrong = (index for index, token in enumerate(tokens) if again.picks[len(prompt) + index] != token)
        forcing, follower = self._plain_pass(prompt, tokens, again.choices)
        errors = _logit_errors(forcing, again)
        largest = max(errors, default=0.0)
        rounding = self._rounding_of(prompt, again, errors)
        faults = [index for index, error in enumerate(errors) if error > _HEADROOM * rounding]
        jumped = [index for index in faults if len(prompt) + index - 1 in follower.jumped]
        unseen = faults if self._target.jumps and not again.choices else []
        if timed.token_ids != tokens:
            strays, may_have_flipped = self._unexplained(request, timed.token_ids, again, _HEADROOM * rounding)
            faults, unseen = faults + strays, unseen + may_have_flipped
        if len(faults) <= _MOST_EXCUSED * len(tokens) + 1:
            faults = list((Counter(faults) - Counter(jumped + unseen)).elements())
        return Check(
            tokens=len(tokens),
            verifier_fault=next(wrong, None),
            target_fault=min(faults, default=None),
            error=largest if largest < torch.inf else None,
            rounding=rounding,
            op_fault=None if ops.fault is None else ops.fault[0] - len(prompt),
            op_cause=None if ops.fault is None else ops.fault[1],
            attention_calls=ops.attention_calls,
            recurrent_calls=ops.recurrent_calls,
            op_ulps=ops.ulps if ops.ulps < torch.inf else None,
            rerun_fault=rerun.fault,
            graphs=rerun.graphs,
            overlap=rerun.overlap,
            unsteady=rerun.unsteady,
            repeated=timed.token_ids == tokens,
            unseen_flips=bool(unseen) and not faults,
        )

    def _plain_pass(
        self, prompt: list[int], tokens: list[int], choices: Mapping[int, Choices]
    ) -> tuple[TeacherForcing, Follower]:
        """Where a route is a near-tie, it takes the one in `choices`."""
        follower = Follower(self._target, choices)
        forward = follower.forward if self._target.jumps else None
        # Only passes on one back end are bit-equal.
        backend = self._engine.config.backend if self._target.integer_blocks else "auto"
        return TeacherForcing(self._target, prompt, len(tokens), forward, backend), follower

    def _rounding_of(self, prompt: list[int], again: Witnessed, errors: list[float]) -> float:
        target, tokens, largest = self._target, again.output.token_ids, max(errors, default=0.0)
        if self._rounding is None:
            self._rounding = measure_rounding(target, [*prompt, *tokens])
        # A native program hides its ops from their twins, but then the shape of a pass should move no bit.
        compared = again.ops.attention_calls or again.ops.recurrent_calls
        native = "native" in target.matmul and target.dtype.itemsize < 4 and not compared
        if largest and native and not target.jumps and ignores_shapes(target, prompt, tokens):
            return 0.0
        if largest > _HEADROOM * self._rounding:  # some texts round worse than the first did
            return max(self._rounding, measure_rounding(target, [*prompt, *tokens[: errors.index(largest)]]))
        return self._rounding

    def _unexplained(
        self, request: Request, tokens: list[int], again: Witnessed, rounding: float
    ) -> tuple[list[int], list[int]]:
        """A graph, or a part with a memory, may not repeat itself. Its tokens are then held to the plain pass.

        Returns those that it could not give, and those of them that a flip in the timed run could explain.
        """
        first = len(request.prompt_ids)
        pairs = zip(tokens, again.output.token_ids, strict=False)
        shared = first + sum(takewhile(bool, starmap(eq, pairs)))
        choices = {position: each for position, each in again.choices.items() if position < shared}
        forcing, follower = self._plain_pass(request.prompt_ids, tokens, choices)
        strays = [
            index
            for span, chunk in forcing.logits(tokens)
            for index, raw in enumerate(chunk, span.start)
            if not could_win(
                self._target, request, request.prompt_ids + tokens[:index], raw, [tokens[index]], rounding
            )[2]
        ]
        return strays, [index for index in strays if self._target.jumps and follower.may_flip_by(first + index - 1)]

    def _divergence(
        self, request: Request, tokens: list[int], baseline: list[int], check: Check | None
    ) -> Divergence | None:
        found = find_divergence(self._target, request, tokens, baseline, check.rounding if check else None)
        if found is None or check is None or found.margin is None:
            return found
        if check.failed:
            return replace(found, kind="fault")
        if found.kind == "fault":  # the output has passed, so this asks only whether the baseline's token is sound
            return find_divergence(self._target, request, tokens, baseline, check.tolerance)
        return found

    def _after_flips(
        self, redecoder: Redecoder, request: Request, baseline: list[int], check: Check, found: Divergence
    ) -> tuple[Check, Divergence]:
        """The output has passed. The baseline's token is sound too if its own routes, or a flipped code, give it."""
        if found.token is None or found.baseline_token is None:
            return check, found
        prompt, tokens = request.prompt_ids, baseline[: found.position + 1]
        repeated, choices = redecoder.plainly[request.stream]
        watched = bool(choices) and repeated[: len(tokens)] == tokens
        forcing, follower = self._plain_pass(prompt, tokens, choices if watched else {})
        raw = deque(forcing.logits(tokens), maxlen=1)[0][1][-1]
        text = prompt + tokens[:-1]
        _, _, sound = could_win(self._target, request, text, raw, tokens[-1:], check.tolerance)
        if not sound and len(text) - 1 not in follower.jumped:
            if watched or not follower.may_flip_by(len(text) - 1):
                return check, found
            check = replace(check, unseen_flips=True)
        return check, replace(found, kind="near_tie", tolerance=max(check.tolerance, found.margin or 0))


def _logit_errors(forcing: TeacherForcing, again: Witnessed) -> list[float]:
    """For each new token, how far the logits that it was chosen from lie from a plain pass's."""
    errors: list[float] = []
    first = len(again.output.prompt_ids)
    for span, logits in forcing.logits(again.output.token_ids):
        # The first token comes from prefill, which is itself a plain pass.
        values, ids = likeliest(logits[0])
        steps = [again.logits.get(first + i, (values.tolist(), ids.tolist())) for i in range(span.start, span.stop)]
        own = torch.tensor([values for values, _ in steps], dtype=torch.float64, device=logits.device)
        errors += gap_errors(own, ids.new_tensor([ids for _, ids in steps]), logits).tolist()
    return errors


def _compare_reruns(redecoder: Redecoder, witnessed: dict[int, Witnessed]) -> dict[int, _Rerun]:
    """The same kernels on the same shapes give the same bits, unless they add in no fixed order."""
    if not redecoder.uses_graphs_or_overlap:
        return dict.fromkeys(witnessed, _Rerun())
    outputs, graphs = redecoder.as_timed()
    faults = {stream: _first_difference(outputs[stream], each.output) for stream, each in witnessed.items()}
    if any(fault is not None for fault in faults.values()):
        second = redecoder.witnessed()
        if any(_first_difference(second[stream].output, each.output) is not None for stream, each in witnessed.items()):
            return dict.fromkeys(witnessed, _Rerun(unsteady=True))
    return {stream: _Rerun(fault, graphs, redecoder.overlaps) for stream, fault in faults.items()}


def _blame_timed_run(
    redecoder: Redecoder, witnessed: dict[int, Witnessed], requests: Sequence[Request], outputs: Sequence[Output]
) -> None:
    """A fault of the timed run alone, such as a stale graph or a drafter that spoils the cache, shows in no rerun.

    But a step with the same history as the rerun's must give the same tokens, if the kernels repeat their bits.
    """
    suspects = {}
    for request, timed in zip(requests, outputs, strict=True):
        again = witnessed.get(request.stream)
        if again is not None and (place := _unrepeated_step(timed, again.output)) is not None:
            suspects[request.stream] = len(timed.prompt_ids) + place
    if not suspects:
        return
    second = redecoder.witnessed()
    for stream, length in suspects.items():
        again = witnessed[stream]
        if _first_difference(second[stream].output, again.output) is None:
            again.ops.fault = again.ops.fault or (length, "timed")


def _unrepeated_step(timed: Output, again: Output) -> int | None:
    """The first new token of a step that had the same history in both, and emitted other tokens."""
    first = 1
    steps = zip(timed.trees or (), again.trees or (), timed.emitted_per_step, again.emitted_per_step, strict=False)
    for ours, theirs, count, other_count in steps:
        assert isinstance(ours, TracedTree) and isinstance(theirs, TracedTree)
        if ours.history != theirs.history:
            return None
        if timed.token_ids[first : first + count] != again.token_ids[first : first + other_count]:
            return first
        first += count
    return None


def _first_difference(ours: Output, theirs: Output) -> int | None:
    """The first new token that differs, or whose step's logits do."""
    tokens = enumerate(zip_longest(ours.token_ids, theirs.token_ids))
    firsts = accumulate(ours.emitted_per_step, initial=1)
    digests = zip(firsts, ours.logged.get(DIGEST, ()), theirs.logged.get(DIGEST, ()), strict=False)
    places = [index for index, (one, other) in tokens if one != other]
    places += [first for first, one, other in digests if one != other]
    return min(places, default=None)
