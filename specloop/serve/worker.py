"""The one thread that drives the engine. Handlers reach it by a queue, and it answers on their event loop."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from specloop.engine import Delta, Engine, Output
from specloop.findings import messages
from specloop.serve.intake import Intake
from specloop.serve.job import Event, Job
from specloop.serve.metrics import Metrics
from specloop.serve.protocol import Refusal
from specloop.serve.record import Record
from specloop.serve.scoring import score_prompts

log = logging.getLogger(__name__)
_SCORED_AT_ONCE = 2  # each has a KV cache of its own; with two, a short prompt passes a long one
_MOST_NOTES = 100


class _Running(NamedTuple):
    job: Job
    choice: int
    output: Output  # the engine's


class Worker:
    """The engine gets a choice only when it has a slot for it. Jobs take turns, so many choices hold up no other job.

    max_requests  the most choices that may run or wait.
    record        gets each queued prompt.
    on_stop       is called once the engine has taken its last step.
    defaults      `Intake`'s keywords.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        max_requests: int,
        record: Record | None = None,
        on_stop: Callable[[], None] | None = None,
        **defaults: Any,
    ) -> None:
        self._on_stop = on_stop
        self.engine, self.max_requests, self.record = engine, max_requests, record
        self.intake = Intake(engine, **defaults)
        self.metrics = Metrics(0 if engine.drafter is None else engine.tree.depth)
        self.in_flight = 0  # choices
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._unfinished: dict[Job, int] = {}  # how many choices each has left
        # Queues in the order of their keys. A job that takes its turn goes to the back.
        self._to_score: dict[Job, Iterator[bool]] = {}
        self._scoring: dict[Job, Iterator[bool]] = {}
        self._to_start: dict[Job, deque[int]] = {}
        self._running: dict[int, _Running] = {}
        self._events: list[tuple[Job, Event]] = []
        self._noted: set[str] = set()

    @property
    def running(self) -> int:
        return len(self._running)

    def start(self) -> None:
        self._loop, self._thread = asyncio.get_running_loop(), threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()
        if self._on_stop is not None:
            self._on_stop()

    def submit(self, job: Job) -> None:
        self._commands.put(partial(self._add, job))

    def abort(self, job: Job) -> None:
        self._commands.put(partial(self._drop, job))

    def _run(self) -> None:
        while True:
            is_idle = not (self._running or self._to_score or self._scoring or self._can_start)
            commands = [self._commands.get()] if is_idle else []
            commands += [self._commands.get() for _ in range(self._commands.qsize())]
            for command in commands:
                if command is None:
                    return
                self._guarded(command)
            for work in (self._score, self._fill_slots, self._step, self._log_notes):
                self._guarded(work)
            if self._events:
                events, self._events = self._events, []
                self._loop.call_soon_threadsafe(_deliver, events)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except (Exception, SystemExit):  # a user's drafter may raise anything
            log.exception("A step failed")
            for job in {running.job for running in self._running.values()}:
                with suppress(Exception):  # a drafter that fails again as its request ends
                    self._fail(job)

    def _add(self, job: Job) -> None:
        self._unfinished[job] = len(job.requests)
        self.in_flight += len(job.requests)
        if job.body.scores_prompt:
            self._to_score[job] = score_prompts(self.engine.target, job)
        else:
            self._queue(job)

    def _queue(self, job: Job) -> None:
        if job.body.limit != 0:
            self._to_start[job] = deque(range(len(job.requests)))
            return
        for choice, output in enumerate(job.outputs):
            self.metrics.add_prompt(len(output.prompt_ids))
            self.metrics.add_tokens(0, [], [], finished=True)
            self._events.append((job, Delta(index=choice, token_ids=[], text="", output=output)))
        self._drop(job)

    def _score(self) -> None:
        """Score one chunk of one prompt."""
        while self._to_score and len(self._scoring) < _SCORED_AT_ONCE:
            job = next(iter(self._to_score))
            self._scoring[job] = self._to_score.pop(job)
        if not self._scoring:
            return
        job = next(iter(self._scoring))
        chunks = self._scoring.pop(job)
        try:
            ends_prompt = next(chunks)
        except Exception:
            log.exception("A prompt could not be scored")
            self._fail(job)
            return
        if not ends_prompt:
            self._scoring[job] = chunks
        elif job.outputs[-1].prompt_logprobs is None:
            self._to_score[job] = chunks
        else:
            self._queue(job)

    @property
    def _can_start(self) -> bool:
        return bool(self._to_start) and len(self._running) < self.engine.config.batch_size

    def _fill_slots(self) -> None:
        while self._can_start:
            job = next(iter(self._to_start))
            choices = self._to_start.pop(job)
            choice = choices.popleft()
            if choices:
                self._to_start[job] = choices
            self._start(job, choice)

    def _start(self, job: Job, choice: int) -> None:
        try:
            index = self.engine.add_request(job.requests[choice])
        except (Exception, SystemExit):
            log.exception("A request could not start")
            self._fail(job)
        else:
            self._running[index] = _Running(job, choice, self.engine.output(index))
            self.metrics.add_prompt(len(job.requests[choice].prompt_ids))

    def _step(self) -> None:
        for delta in self.engine.step():
            if delta.index not in self._running:  # another choice of its job has failed
                continue
            job, choice, output = self._running[delta.index]
            if output.error:
                self._fail(job, output.error, status=400 if delta.is_dead_end else 500)
                continue
            counted, finished = len(job.outputs[choice].proposed_per_step), delta.output is not None
            proposed, accepted = output.proposed_per_step[counted:], output.accepted_per_step[counted:]
            self.metrics.add_tokens(len(delta.token_ids), proposed, accepted, finished=finished)
            self._events.append((job, job.follow(choice, output, delta)))
            if finished:
                del self._running[delta.index]
                self._unfinished[job] -= 1
                self.in_flight -= 1
                if not self._unfinished[job]:
                    del self._unfinished[job]

    def _fail(
        self, job: Job, cause: str = "decoding failed; the server's log has the cause", status: int = 500
    ) -> None:
        """Fail a job. `cause` must never quote an exception, whose text may hold paths or other clients' tokens."""
        self._events.append((job, Refusal(status, cause)))
        self._drop(job)

    def _drop(self, job: Job) -> None:
        self.in_flight -= self._unfinished.pop(job, 0)
        for queue in (self._to_score, self._scoring, self._to_start):
            queue.pop(job, None)
        indices = [index for index, running in self._running.items() if running.job is job]
        for index in indices:
            del self._running[index]
        for index in indices:
            self.engine.abort(index)

    def _log_notes(self) -> None:
        learner = self.engine.learner
        for note in [*self.engine.notes, *messages(() if learner is None else learner.findings)]:
            if note not in self._noted and len(self._noted) < _MOST_NOTES:
                self._noted.add(note)
                log.warning(note)
        self.engine.findings.clear()


def _deliver(events: list[tuple[Job, Event]]) -> None:
    for job, event in events:
        job.notify(event)
