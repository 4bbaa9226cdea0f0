"""The one thread that drives the engine. Handlers reach it by a queue, and it answers on their event loop."""

import asyncio
import json
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from typing import IO, Any

from specloop.core.sampling import Streams
from specloop.engine import Delta, Engine, Output, Request
from specloop.errors import SpecloopError
from specloop.serve.protocol import Body, Chat, Refusal

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """One HTTP request. `events` gets its choices' outputs once it is admitted, and then each delta; or a refusal."""

    body: Body
    events: "asyncio.Queue[list[Output] | Delta | Refusal]" = field(default_factory=asyncio.Queue)
    indices: list[int] = field(default_factory=list)


class Worker:
    """sampling      what a request does not set.
    max_requests  the most choices that may run or wait.
    record        a file that gets each admitted prompt, as a row of a prompt file.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        sampling: dict[str, Any],
        max_new_tokens: int,
        max_requests: int,
        record: IO[str] | None = None,
    ) -> None:
        self.engine, self._sampling, self._record = engine, sampling, record
        self._max_new_tokens, self._max_requests = max_new_tokens, max_requests
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs: dict[int, Job] = {}
        self._events: list[tuple[Job, Any]] = []
        self._noted: set[str] = set()

    @property
    def in_flight(self) -> int:
        return len(self._jobs)

    def start(self) -> None:
        self._loop, self._thread = asyncio.get_running_loop(), threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def submit(self, job: Job) -> None:
        self._commands.put(partial(self._add, job))

    def abort(self, job: Job) -> None:
        self._commands.put(partial(self._end, job, Refusal(499, "the connection was closed")))

    def _run(self) -> None:
        while True:
            try:
                if self._jobs and self._commands.empty():
                    self._step()
                elif (command := self._commands.get()) is None:
                    return
                else:
                    command()
            except Exception as error:  # the engine has cancelled every request
                log.exception("A step failed")
                self._events += [(job, Refusal(500, f"decoding failed: {error}")) for job in {*self._jobs.values()}]
                self._jobs.clear()
            if self._events:
                events, self._events = self._events, []
                self._loop.call_soon_threadsafe(_deliver, events)

    def _step(self) -> None:
        for delta in self.engine.step():
            if (job := self._jobs.get(delta.index)) is None:
                continue
            if delta.output is not None and delta.output.error:
                self._end(job, Refusal(500, delta.output.error))
                continue
            self._events.append((job, replace(delta, index=job.indices.index(delta.index))))
            if delta.output is not None:
                del self._jobs[delta.index]

    def _end(self, job: Job, refusal: Refusal) -> None:
        for index in job.indices:
            if self._jobs.pop(index, None):
                self.engine.abort(index)
        self._events.append((job, refusal))

    def _add(self, job: Job) -> None:
        try:
            requests = self._requests(job.body)
            for request in requests:
                job.indices.append(index := self.engine.add_request(request))
                self._jobs[index] = job
        except Refusal as refusal:
            self._end(job, refusal)
        except Exception as error:  # a chat template can raise anything at a message that it does not expect
            self._end(job, Refusal(400, str(error) if isinstance(error, SpecloopError) else repr(error)))
        else:
            self._events.append((job, [self.engine.output(index) for index in job.indices]))
            self._write(job.body, requests)
        for note in self.engine.notes:
            if note not in self._noted and len(self._noted) < 100:
                self._noted.add(note)
                log.warning(note)
        self.engine.findings.clear()

    def _requests(self, body: Body) -> list[Request]:
        engine, repeats = self.engine, body.n or 1
        if (count := repeats * len(body.prompts)) > self._max_requests:
            raise Refusal(400, f"it asks for {count} answers, and the server holds {self._max_requests}", param="n")
        if count + self.in_flight > self._max_requests:
            raise Refusal(429, f"the queue of {self._max_requests} requests is full; try again", code="queue_full")
        asked: dict[str, Any] = dict(sampling=body.sampling(self._sampling), template_kwargs=body.template_kwargs)
        first = engine.make_requests(body.prompts, max_new_tokens=body.limit or self._max_new_tokens, **asked)
        most, streams, requests = min([engine.target.context_limit, *engine.length_limits.values()]), Streams(), []
        for request in first:
            if (length := len(request.prompt_ids)) + (body.limit or 1) > most:
                message = f"{length} prompt tokens and {body.limit or 1} new ones pass the limit of {most}"
                raise Refusal(400, message, code="context_length_exceeded")
            for _ in range(repeats):
                stream = streams.next(request.sampling.seed, request.prompt_ids)
                requests.append(replace(request, limit=min(request.limit, most), stream=stream))
        return requests

    def _write(self, body: Body, requests: list[Request]) -> None:
        """A chat that does not end with the user's words is kept as tokens: a file would not give it back."""
        if self._record is None:
            return
        is_chat = isinstance(body, Chat) and body.messages[-1].get("role") == "user"
        try:
            for request in requests[:: body.n or 1]:
                chat = {"messages": body.prompts[0], "template_kwargs": body.template_kwargs}
                row: dict[str, Any] = chat if is_chat else {"input_ids": request.prompt_ids}
                row["max_new_tokens"] = request.limit - len(request.prompt_ids)
                print(json.dumps(row), file=self._record, flush=True)
        except OSError as error:
            log.error("serve.record cannot be written, so recording stops: %s", error)
            self._record = None


def _deliver(events: list[tuple[Job, Any]]) -> None:
    for job, event in events:
        job.events.put_nowait(event)
