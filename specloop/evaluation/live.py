"""Decoding the same requests with and without the drafter, in alternation."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from specloop.core.ranks import ALONE, Ranks
from specloop.core.sampling import Sampling
from specloop.data import Prompt
from specloop.engine import Engine, Request
from specloop.engine.draft_origin import UNPROVEN_DRAFTS
from specloop.errors import SpecloopError
from specloop.evaluation.cpu_time import LoadMeter
from specloop.evaluation.likelihood import log_likelihoods
from specloop.evaluation.lossless import Fidelity, LosslessCheck, fidelity_of
from specloop.evaluation.rounds import Journal, Round, Turn
from specloop.evaluation.schedule import Question, Schedule, arriving, one_each, traced
from specloop.findings import Finding
from specloop.progress import doing
from specloop.released import usable_rounds
from specloop.rollouts.replay import Recording, replay
from specloop.rollouts.replay_guards import may_remember, require_whole
from specloop.verifiers import Match

if TYPE_CHECKING:
    from specloop.evaluation.adaptation import Adaptation
    from specloop.evaluation.rollout import Rollout


def fidelity_with_drafts(engine: Engine) -> Fidelity:
    """The verifier's fidelity, unless the drafts so far void its proof."""
    declared = fidelity_of(engine.verifier)
    doubted = any(finding.code == UNPROVEN_DRAFTS for finding in engine.findings)
    return "unproven" if declared == "lossless" and doubted else declared


def with_likelihoods(engine: Engine, turn: Turn) -> Turn:
    """The turn, with the target's log-likelihood of each side's output."""
    outputs = [turn.output.token_ids, turn.baseline.token_ids]
    ours, plain = log_likelihoods(engine.target, turn.output.prompt_ids, outputs)
    return replace(turn, log_likelihood=ours, baseline_log_likelihood=plain)


class LiveEvaluation:
    """Decodes prompts speculatively and plainly, in alternation, and yields each timed `Round`.

    Every first turn is checked on construction, before any work.

    rollout       gives the baseline's tokens, which is then neither decoded nor timed.
    trace         how many of the first prompts keep their trees.
    arrival_rate  requests a second. A round is then every waiting turn, and both sides get them at the same times.
    copies        ranks that each have such an engine. They share out one process's rounds, and each yields them all.
    count_repeats  whether a repeated prompt counts even though the drafter may remember its answer.

    If the engine has a learner, `adaptation.summary()` says afterwards what it gained.
    """

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int,
        sampling: Sampling,
        rollout: "Rollout | None" = None,
        trace: int = 0,
        arrival_rate: float | None = None,
        copies: Ranks = ALONE,
        unmixed: bool = False,
        count_repeats: bool = False,
    ) -> None:
        engine.verifier.check_sampling(sampling)
        self.engine, self.copies = engine, copies
        remembers = may_remember(engine.drafter) or engine.learner is not None
        self.adaptation: Adaptation | None = None
        if engine.learner is not None:
            from specloop.evaluation import adaptation  # it needs SciPy, which the GPU benchmarks run without

            self.adaptation = adaptation.Adaptation(engine)
        self.schedule = Schedule(
            engine.target,
            prompts,
            max_new_tokens=max_new_tokens,
            sampling=sampling,
            limits=engine.config.length_limits,
            unmixed=unmixed,
            repeats_last=remembers and not count_repeats,
        )
        self.count_repeats = count_repeats
        self.baseline = engine.variant(drafter=None, verifier=Match(), policy=None, max_concurrency=None)
        self._check = LosslessCheck(engine) if self.fidelity == "identical" else None
        self.findings = list(rollout.cache.store.findings) if rollout else []
        self.traced: list[tuple[Request, Turn]] = []
        self._rollout, self._trace, self._arrival_rate = rollout, trace, arrival_rate
        self._meter = LoadMeter(torch.get_num_threads() if engine.target.device.type == "cpu" else 1)
        if arrival_rate:
            message = (
                f"Requests arrived at {arrival_rate:g} a second, and waiting for them counts as time. Unless that "
                "saturates the engine, it sets both sides' tokens a second: compare the latencies."
            )
            self.findings.append(Finding("paced_arrivals", message))

    @property
    def fidelity(self) -> Fidelity:
        return fidelity_with_drafts(self.engine)

    def __iter__(self) -> Iterator[Round]:
        return self.rounds()

    def rounds(self, journal: Journal | None = None) -> Iterator[Round]:
        """The journal's rounds are not decoded again, and each new one is added to it."""
        doing("Warming up")
        self._warm_up()
        if journal:
            journal.keep(usable_rounds(journal.finished, self.schedule.is_put_last))
        finished = journal.finished if journal else []
        if finished:
            message = f"The first {len(finished)} rounds come from an earlier, interrupted run of this job."
            self.findings.append(Finding("resumed", message))
        waves = self.schedule.waves(self.engine.config.batch_size, self.copies.size, whole=bool(self._arrival_rate))
        done = 0
        for count, wave in enumerate(waves):
            # Each copy alternates its sides.
            work = partial(self._round, journal, baseline_first=(count + self.copies.rank) % 2 == 1)
            rounds = one_each(self.copies, work, list(enumerate(wave, start=done)))
            for questions, round in zip(wave, rounds, strict=True):
                if journal and done >= len(finished):
                    journal.add(round)
                done += 1
                if self.adaptation is not None and not round.turns[0].repeat:
                    self.adaptation.add(traced(questions, 0), [turn.output for turn in round.turns])
                for question, turn in zip(questions, round.turns, strict=True):
                    self.schedule.answer(question, turn.baseline)
                    self.traced += [(question.request, turn)] * (turn.output.trees is not None)
                yield round
        if self.adaptation is not None:
            self.findings += self.adaptation.seen_prompts()

    def _round(self, journal: Journal | None, task: tuple[int, list[Question]], *, baseline_first: bool) -> Round:
        number, questions = task
        if journal is None or number >= len(journal.finished):
            return self._decode(questions, baseline_first=baseline_first)
        doing("Resuming", f"round {number + 1} of {len(journal.finished)}")
        round = journal.recall(number, questions)
        self._remind_drafter(questions, round)
        return round

    def _warm_up(self) -> None:
        for engine in [self.engine] if self._rollout else [self.engine, self.baseline]:
            for requests in self.schedule.warm_ups(engine.config.batch_size):
                if engine.run(requests).steps:
                    break
            engine.clear_prefix_cache()
        if self.engine.drafter is not None:
            self.engine.drafter.forget_requests()
        if self.engine.policy is not None:
            self.engine.policy.attach(self.engine.tree)  # it must not judge the drafter by that text

    def _decode(self, questions: Sequence[Question], *, baseline_first: bool) -> Round:
        work = [(self.engine, traced(questions, len(self.schedule.prompts) if self._check else self._trace))]
        if not self._rollout:
            work.insert(0 if baseline_first else 1, (self.baseline, traced(questions, 0)))
        if self.fidelity != "identical":
            # A later turn holds plain decoding's answer, which only the baseline would find in its cache.
            work = [(engine, [replace(each, caches_answer=False) for each in requests]) for engine, requests in work]
        if self._arrival_rate:
            work = [
                (engine, arriving(requests, self._arrival_rate, self.schedule.sampling.seed))
                for engine, requests in work
            ]
        before, runs = self._meter.read(), {}
        with _full_collections_put_off():
            for engine, requests in work:
                doing("Decoding speculatively" if engine is self.engine else "Decoding plainly")
                runs[engine] = engine.run(requests)
        cpu_time = self._meter.since(before)
        self.engine.check_weights()
        ours, plain = runs[self.engine], runs.get(self.baseline)
        baselines = self._rollout.answers_to(questions) if self._rollout else runs[self.baseline].outputs
        sides = zip(questions, ours.outputs, baselines, strict=True)
        turns = [
            Turn(*question.place, output, baseline, self.fidelity, repeat=self.schedule.is_put_last(question.place))
            for question, output, baseline in sides
        ]
        if self._check is None:
            doing("Scoring the outputs' log-likelihood")
            return Round([with_likelihoods(self.engine, turn) for turn in turns], ours, plain, cpu_time)
        doing("Checking that the outputs are lossless")
        found = self._check(traced(questions, 0), ours.outputs, baselines, kv_tokens=ours.treatment.kv_tokens)
        for turn in turns:
            if turn.prompt_index >= self._trace:
                turn.output.trees = None
        checked = zip(turns, found, strict=True)
        turns = [replace(turn, check=check, divergence=parts) for turn, (check, parts) in checked]
        return Round(turns, ours, plain, cpu_time)

    def _remind_drafter(self, questions: Sequence[Question], round: Round) -> None:
        """What a drafter learnt from a round went with the interrupted process. A replay teaches it again."""
        if self.engine.learner is not None:  # it learns from the target's own passes, so these run again, untimed
            self.engine.run(traced(questions, 0))
            self.engine.clear_prefix_cache()  # the baseline's cache lacks these rounds
            return
        drafter = self.engine.drafter
        if drafter is None or not may_remember(drafter):
            return
        target = self.engine.target
        try:
            require_whole(target)
            recordings = [
                Recording.read(target, question.request, turn.output.token_ids, drafter.taps)
                for question, turn in zip(questions, round.turns, strict=True)
                if not turn.output.error
            ]
            replay(self.engine, recordings)
        except SpecloopError:
            message = f"Drafter {drafter.name} cannot be replayed, so it lost any memory of those rounds."
            self.findings.append(Finding("lost_memory", message))


@contextmanager
def _full_collections_put_off() -> Iterator[None]:
    """A full garbage collection walks all of torch and transformers, and would add tenths of a second to one side.

    Young objects are still collected, so a long round does not pile up garbage.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 2**31 - 1)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
