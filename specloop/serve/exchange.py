"""One completion request, from its first byte to the end of its reply. Slow work stays off the event loop."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from specloop.engine import Delta
from specloop.serve.job import Event, Job
from specloop.serve.protocol import Body, Refusal, read_body
from specloop.serve.replies import Reply
from specloop.serve.room import Room
from specloop.serve.worker import Worker

log = logging.getLogger(__name__)
_SMALL_BYTES, _FEW_PROMPTS = 2**14, 16
_PIECE = 2**16  # a reply is written in pieces, so that what a client has not read stays in the room's count
# Estimates of what Python holds for each of these, in bytes.
_VALUE_BYTES, _CHOICE_BYTES, _PROMPT_TOKEN_BYTES, _NEW_TOKEN_BYTES, _LOGPROB_BYTES = 80, 2000, 40, 100, 500
_GUIDE_CHARACTER_BYTES = 200  # once it is compiled


@dataclass(frozen=True, kw_only=True)
class Service:
    """What the exchanges of one server share.

    patience  the seconds that a client has to send its body, or to take a piece of its reply.
    """

    worker: Worker
    room: Room
    name: str
    max_bytes: int
    patience: float
    # The threads that parse, render, tokenise and compile. A slow kind of request never stands before a quick one.
    small_lane: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(2, "small"))
    large_lane: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "large"))
    schema_lane: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(2, "schema"))

    def close(self) -> None:
        for lane in (self.small_lane, self.large_lane, self.schema_lane):
            lane.shutdown(wait=False, cancel_futures=True)

    def require_model(self, model: str | None) -> None:
        if model not in (None, self.name):
            raise Refusal(404, f"the model here is {self.name!r}", code="model_not_found", param="model")


class Exchange(Response):
    """One request and its reply. It reads the body itself, so that every error has OpenAI's format."""

    def __init__(self, service: Service, kind: type[Body]) -> None:
        super().__init__()
        self._service, self._kind = service, kind
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._job: Job | None = None  # while the worker has it
        self._started = self._streams = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        with suppress(ClientDisconnect):
            try:
                with self._service.room.place_for(self):
                    await self._answer(Request(scope, receive))
            except Refusal as refusal:
                await self._refuse(refusal)
            except asyncio.CancelledError:  # the grace period of a shutdown has ended
                await self._refuse(Refusal(503, "the server is shutting down"))
            except ClientDisconnect:
                raise
            except Exception:
                log.exception("A request failed")
                await self._refuse(Refusal(500, "the request failed; the server's log has the cause"))

    async def _answer(self, request: Request) -> None:
        worker = self._service.worker
        job, reply = await self._admit(request)
        if worker.record is not None and job.body.limit != 0:
            await asyncio.to_thread(worker.record.add, worker.intake.rows(job.body, job.requests))
        self._job = job
        worker.submit(job)
        watcher = asyncio.create_task(self._end_when_gone(request))
        try:
            await (self._stream(job, reply) if job.body.stream else self._whole(job, reply))
        finally:
            watcher.cancel()
            self._leave()

    async def _admit(self, request: Request) -> tuple[Job, Reply]:
        service, loop = self._service, asyncio.get_running_loop()
        data = await self._upload(request)
        lane = service.small_lane if len(data) <= _SMALL_BYTES else service.large_lane
        body, values = await loop.run_in_executor(lane, read_body, data, self._kind)
        service.require_model(body.model)
        count, most = body.repeats * len(body.prompts), service.worker.max_requests
        if count > most:
            raise Refusal(400, f"it asks for {count} answers, and the server holds {most}", param="n")
        service.room.take(self, values * _VALUE_BYTES + count * _CHOICE_BYTES, answers=count)
        if len(body.prompts) > _FEW_PROMPTS:
            lane = service.large_lane
        elif body.response_format is not None and lane is service.small_lane:
            lane = service.schema_lane
        job, reply = await loop.run_in_executor(lane, self._prepare, body)
        service.room.take(self, _prepared_bytes(job))
        return job, reply

    async def _upload(self, request: Request) -> bytes:
        # A web page can post other types to a local port without the browser asking the server first.
        if not request.headers.get("content-type", "").lower().startswith("application/json"):
            raise Refusal(415, "the Content-Type must be application/json")
        service, data = self._service, bytearray()
        try:
            async with asyncio.timeout(service.patience):
                async for piece in request.stream():
                    data += piece
                    if len(data) > service.max_bytes:
                        raise Refusal(413, f"a request has at most {service.max_bytes} bytes (serve.max_bytes)")
                    service.room.take(self, 2 * len(piece))  # as bytes, and then as text
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive within {service.patience:g} seconds") from None
        return bytes(data)

    def _prepare(self, body: Body) -> tuple[Job, Reply]:
        """Prepare the request. This runs on a lane's thread, off the event loop."""
        worker = self._service.worker
        job = Job(body, worker.intake.requests(body), self._notify)
        return job, Reply(body, job.requests, job.outputs, worker.engine.target.tokenizer, self._service.name)

    def _notify(self, event: Event) -> None:
        if self._job is None:
            return
        if isinstance(event, Delta):
            try:
                token_bytes = _NEW_TOKEN_BYTES + _logprob_bytes(self._job.body)
                self._service.room.grow(self, len(event.token_ids) * token_bytes)
            except Refusal as refusal:
                event = refusal
        if isinstance(event, Refusal):
            self._leave()
        self._events.put_nowait(event)

    def _leave(self) -> None:
        if self._job is not None:
            self._service.worker.abort(self._job)
            self._job = None

    async def _end_when_gone(self, request: Request) -> None:
        """Wait for the client to disconnect, which is the only ASGI message that can follow the body."""
        await request.receive()
        self._notify(Refusal(499, "the connection was closed"))

    async def _deltas(self, job: Job) -> AsyncIterator[Delta]:
        unfinished = len(job.requests)
        while unfinished:
            event = await self._events.get()
            if isinstance(event, Refusal):
                raise event
            yield event
            unfinished -= event.output is not None
            await asyncio.sleep(0)  # or a backlog would keep the loop to itself

    async def _whole(self, job: Job, reply: Reply) -> None:
        async for _ in self._deltas(job):
            pass
        await self._send_json(200, await asyncio.to_thread(_encoded, reply.whole))

    async def _stream(self, job: Job, reply: Reply) -> None:
        self._streams = True
        await self._start(200, {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"})
        begun: set[int] = set()
        async for delta in self._deltas(job):
            if job.body.scores_prompt and delta.index not in begun:  # this chunk holds the whole prompt's scores
                begun.add(delta.index)
                chunk = await asyncio.to_thread(_encoded, reply.chunk, delta)
            else:
                chunk = json.dumps(reply.chunk(delta)).encode()
            await self._send_event(chunk)
        if job.body.stream_options and job.body.stream_options.include_usage:
            await self._send_event(json.dumps(reply.usage_chunk()).encode())
        await self._send_event(b"[DONE]", last=True)

    async def _refuse(self, refusal: Refusal) -> None:
        data = json.dumps(refusal.body).encode()
        if not self._started:
            await self._send_json(refusal.status, data)
        elif self._streams:
            await self._send_event(data)
            await self._send_event(b"[DONE]", last=True)

    async def _send_json(self, status: int, data: bytes) -> None:
        await self._start(status, {"content-type": "application/json", "content-length": str(len(data))})
        await self._write(data, last=True)

    async def _send_event(self, data: bytes, *, last: bool = False) -> None:
        await self._write(b"data: %s\n\n" % data, last=last)

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        self._started = True
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send_in_time({"type": "http.response.start", "status": status, "headers": pairs})

    async def _write(self, data: bytes, *, last: bool) -> None:
        for start in range(0, len(data), _PIECE):
            more = not last or start + _PIECE < len(data)
            piece = data[start : start + _PIECE]
            await self._send_in_time({"type": "http.response.body", "body": piece, "more_body": more})

    async def _send_in_time(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._service.patience):
                await self._send(message)
        except OSError:  # a timeout is one
            raise ClientDisconnect from None


def _prepared_bytes(job: Job) -> int:
    token_bytes = _PROMPT_TOKEN_BYTES + (_logprob_bytes(job.body) if job.body.scores_prompt else 0)
    size = token_bytes * sum(len(output.prompt_ids) for output in job.outputs)
    if guide := job.requests[0].sampling.guide:
        size += len(guide[1]) * _GUIDE_CHARACTER_BYTES
    return size


def _logprob_bytes(body: Body) -> int:
    """The estimated bytes of one token's logprobs."""
    return 0 if body.top_count is None else (body.top_count + 1) * _LOGPROB_BYTES


def _encoded(render: Callable[..., Any], *arguments: Any) -> bytes:
    """Encode JSON in Python, since `json.dumps` would hold the GIL until a large reply is complete."""
    data = bytearray()
    for piece in json.JSONEncoder(separators=(",", ":"), allow_nan=False).iterencode(render(*arguments)):
        data += piece.encode()
    return bytes(data)
