"""The target's answers, made once, and any number of engines scored against them."""

import copy
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import distributed

from specloop.core.ranks import Ranks
from specloop.core.sampling import Sampling
from specloop.engine import Engine, Output
from specloop.errors import SpecloopError
from specloop.evaluation.findings import of_counted_repeats, raised_by
from specloop.evaluation.head_checks import seen_prompts
from specloop.evaluation.metrics import summarise
from specloop.evaluation.rounds import Round, Turn, in_input_order
from specloop.evaluation.schedule import Question, Schedule, one_each, traced
from specloop.findings import Finding, messages
from specloop.rollouts.cache import RolloutCache
from specloop.rollouts.replay import replay
from specloop.rollouts.replay_guards import may_remember, require_replayable, require_whole
from specloop.target import Target

# Bounds on one replayed batch, for the memory of its features and of a drafter's logits.
_MOST_TOKENS, _MOST_NODES = 2**16, 2048


class Rollout:
    """The target's plain answers to some prompts, cached in `cache_dir`, against which drafters are replayed.

    prompts     what `Engine.generate` takes, or the `Prompt`s of `specloop.data.load_prompts`, with all their turns.
    batch_size  the requests in flight while the target answers, and in a replay.
    group       ranks that each have a copy of the target and make the same calls. They share out the work.
    bad_rows    "skip" leaves out the prompts that cannot be asked, and lists them in `skipped_rows`.
    outputs     plain decoding's, one for each turn, in input order.
    findings    what of the prompts, or of the model's generation_config, was not applied; `notes` are their messages.

    Its other attributes serve evaluation and planning, and may change.
    """

    def __init__(
        self,
        target: Target,
        prompts: Sequence[Any],
        *,
        max_new_tokens: int = 128,
        sampling: Sampling | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        batch_size: int = 32,
        group: "distributed.ProcessGroup | None" = None,
        bad_rows: str = "refuse",
    ) -> None:
        require_whole(target)
        self.target, self._cache_dir, self.copies = target, cache_dir, Ranks(group)
        sampling = sampling.seeded() if isinstance(sampling, Sampling) else sampling
        if getattr(sampling, "logprobs", None) is not None:
            raise SpecloopError(
                "a rollout keeps no logits, so sampling.logprobs needs a live run with a timed baseline"
            )
        self.plain = Engine(target, batch_size=batch_size, prefix_cache=False)
        self._new_schedule = partial(
            Schedule,
            target,
            copy.copy(prompts),
            max_new_tokens=max_new_tokens,
            sampling=sampling or Sampling(),
            bad_rows=bad_rows,
        )
        self.schedule, self.cache = self._new_schedule(), RolloutCache(target, cache_dir)
        if any(each.logprobs is not None for each in self.schedule.samplings):
            raise SpecloopError("a rollout keeps no logits, so a row's logprobs need a live run with a timed baseline")
        self.questions: list[Question] = []
        self._answers: dict[tuple[int, int], Output] = {}
        for wave in self.schedule.waves(batch_size, self.copies.size):
            asked = [[question.request for question in questions] for questions in wave]
            answers = one_each(self.copies, partial(self.cache.answers, self.plain), asked)
            for question, answer in zip(chain(*wave), chain(*answers), strict=True):
                self.questions.append(question)
                self._answers[question.place] = answer
                self.schedule.answer(question, answer)
        self.plain.release_graphs()
        self.outputs = [self._answers[place] for place in sorted(self._answers)]
        self.findings = self.schedule.findings() + self.cache.store.findings
        self.notes = messages(self.findings)
        self.skipped_rows = self.schedule.prompts.skipped_rows

    def replay(self, engine: Engine, *, trace: bool = False) -> list[Output]:
        """The outputs and step counts that the engine would give live, one for each turn, in input order."""
        rounds = self.rounds(engine, trace=len(self.outputs) if trace else 0)
        return [turn.output for turn in in_input_order(rounds)]

    def score(self, engine: Engine, *, count_repeats: bool = False) -> dict[str, Any]:
        """Replay the engine, and return its acceptance figures under the keys of results.json.

        A repeated prompt is left out if the drafter may remember its answer, unless `count_repeats` is set.
        """
        rounds = list(self.rounds(engine, count_repeats=count_repeats))
        findings = self.findings_with(engine, in_input_order(rounds))
        if count_repeats and may_remember(engine.drafter):
            findings += of_counted_repeats(len(self.schedule.repeats))
        draftable = None if engine.drafter is None else engine.drafter.draftable_tokens
        return summarise(rounds, findings, depth=engine.tree.depth, draftable=draftable)

    def findings_with(self, engine: Engine, turns: Sequence[Turn]) -> list[Finding]:
        """For evaluation and planning: what qualifies the figures of a replay that gave these turns."""
        return [*self.findings, *raised_by(engine), *seen_prompts(engine.drafter, self.schedule.prompts, turns)]

    def rounds(self, engine: Engine, *, trace: int = 0, count_repeats: bool = False) -> Iterator[Round]:
        """Replay the engine, and yield the results one batch at a time."""
        self._check(engine)
        if engine.drafter is not None:
            engine.drafter.forget_requests()
        if may_remember(engine.drafter):
            schedule = self._new_schedule(repeats_last=not count_repeats)
            batch_size, waves = engine.config.batch_size, self._as_live(schedule, engine.config.batch_size)
        else:
            schedule, batch_size = self.schedule, min(self.plain.config.batch_size, _MOST_NODES // engine.tree.nodes)
            width = self.copies.size
            waves = ([batch[copy::width] for copy in range(min(width, len(batch)))] for batch in self._by_length())
        for wave in waves:
            yield from one_each(self.copies, partial(self._round, engine, schedule, batch_size, trace), wave)

    def _round(
        self, engine: Engine, schedule: Schedule, batch_size: int, trace: int, questions: Sequence[Question]
    ) -> Round:
        answers, taps = self.answers_to(questions), () if engine.drafter is None else engine.drafter.taps
        recordings = [
            self.cache.recording(request, answer.token_ids, taps)
            for request, answer in zip(traced(questions, trace), answers, strict=True)
        ]
        turns = zip(questions, replay(engine, recordings, batch_size=batch_size), answers, strict=True)
        return Round(
            [
                Turn(*asked.place, output, answer, repeat=schedule.is_put_last(asked.place))
                for asked, output, answer in turns
            ]
        )

    def _check(self, engine: Engine) -> None:
        require_replayable(engine)
        self.cache.require_current()
        for sampling in self.schedule.samplings:
            engine.verifier.check_sampling(sampling)
        same = engine.target is self.target and self.target.unknown_code is not None
        if not same and RolloutCache(engine.target, self._cache_dir).key != self.cache.key:
            raise SpecloopError(
                f"this is a rollout of {self.target.name}, and the engine's target, {engine.target.name}, differs from "
                "it in weights, code, dtype or device; make a Rollout of engine.target"
            )

    def answers_to(self, questions: Sequence[Question]) -> list[Output]:
        """For evaluation and planning: plain decoding's outputs for some of its turns."""
        return [self._answers[question.place] for question in questions]

    def _as_live(self, schedule: Schedule, batch_size: int) -> Iterator[list[list[Question]]]:
        for wave in schedule.waves(batch_size, self.copies.size):
            yield wave
            for question in chain(*wave):
                schedule.answer(question, self._answers[question.place])

    def _by_length(self) -> Iterator[list[Question]]:
        """A batch works as far as its longest text."""
        batch: list[Question] = []
        for question in sorted(self.questions, key=lambda question: question.request.limit):
            if batch and (len(batch) + 1) * question.request.limit > _MOST_TOKENS:
                yield batch
                batch = []
            batch.append(question)
        yield batch


class ReplayEvaluation:
    """A replay that stands for a `LiveEvaluation`, down to the warm-up that a drafter may remember."""

    fidelity = "identical"

    def __init__(self, engine: Engine, rollout: Rollout, *, trace: int = 0, count_repeats: bool = False) -> None:
        self.engine, self.schedule, self.copies = engine, rollout.schedule, rollout.copies
        self.findings = list(rollout.cache.store.findings)
        self._rollout, self._trace, self.count_repeats = rollout, trace, count_repeats

    def __iter__(self) -> Iterator[Round]:
        engine, cache = self.engine, self._rollout.cache
        if engine.drafter is not None and may_remember(engine.drafter):
            for requests in self.schedule.warm_ups(engine.config.batch_size):
                (answer,) = cache.answers(self._rollout.plain, requests[:1])
                replay(engine, [cache.recording(requests[0], answer.token_ids, engine.drafter.taps)] * len(requests))
                if answer.emitted_per_step:
                    break
        return self._rollout.rounds(engine, trace=self._trace, count_repeats=self.count_repeats)
