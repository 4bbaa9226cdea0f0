"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specloop.engine import Delta
from specloop.serve.protocol import Body, Chat, Completion, Refusal
from specloop.serve.replies import Reply
from specloop.serve.worker import Job, Worker


def make_app(worker: Worker, *, name: str, api_key: str | None, max_bytes: int) -> FastAPI:
    watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks weakly
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "specloop"}

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        worker.start()
        yield
        worker.stop()

    async def authorise(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key and not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), api_key.encode())):
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")

    def require_model(model: str | None) -> None:
        if model not in (None, name):
            raise Refusal(404, f"the model here is {name!r}", code="model_not_found", param="model")

    async def abort_when_gone(request: Request, job: Job) -> None:
        """After the body, the next message comes when the client leaves or the response is complete."""
        await request.receive()
        worker.abort(job)

    async def answer(request: Request, kind: type[Body]) -> Response:
        body = await _read(request, kind, max_bytes)
        require_model(body.model)
        worker.submit(job := Job(body))
        watchers.add(watcher := asyncio.create_task(abort_when_gone(request, job)))
        watcher.add_done_callback(watchers.discard)
        outputs = await _next_event(job)
        reply, deltas = Reply(body, outputs, worker.engine.target.tokenizer, name), _deltas(job, len(outputs))
        if body.stream:
            return StreamingResponse(_stream(body, reply, deltas), media_type="text/event-stream")
        async for _ in deltas:
            pass
        return JSONResponse(reply.whole())

    app, guarded = FastAPI(lifespan=lifespan, openapi_url=None), [Depends(authorise)]

    @app.exception_handler(Refusal)
    @app.exception_handler(HTTPException)
    async def refuse(_request: Request, error: Refusal | HTTPException) -> Response:
        refusal = error if isinstance(error, Refusal) else Refusal(error.status_code, error.detail)
        return Response(json.dumps(refusal.body), refusal.status, media_type="application/json")

    @app.get("/health")
    async def health() -> dict[str, int]:
        return {"requests": worker.in_flight}

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}", dependencies=guarded)
    async def model(model: str) -> dict[str, Any]:
        require_model(model)
        return card

    @app.post("/v1/completions", dependencies=guarded)
    async def completions(request: Request) -> Response:
        return await answer(request, Completion)

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat(request: Request) -> Response:
        return await answer(request, Chat)

    return app


async def _read(request: Request, kind: type[Body], max_bytes: int) -> Body:
    # A web page can post other types to a local port without the browser asking the server first.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise Refusal(415, "the Content-Type must be application/json")
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            if len(data) > max_bytes:
                raise Refusal(413, f"a request has at most {max_bytes} bytes (serve.max_bytes)")
        return kind.model_validate_json(data)
    except ClientDisconnect:
        raise Refusal(499, "the connection was closed") from None
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise Refusal(400, f"{param or 'the request'}: {first['msg']}", param=param) from None


async def _next_event(job: Job) -> Any:
    if isinstance(event := await job.events.get(), Refusal):
        raise event
    return event


async def _deltas(job: Job, choices: int) -> AsyncIterator[Delta]:
    while choices:
        yield (delta := await _next_event(job))
        choices -= delta.output is not None


async def _stream(body: Body, reply: Reply, deltas: AsyncIterator[Delta]) -> AsyncIterator[str]:
    try:
        async for delta in deltas:
            yield f"data: {json.dumps(reply.chunk(delta))}\n\n"
        if body.stream_options and body.stream_options.include_usage:
            yield f"data: {json.dumps(reply.usage_chunk())}\n\n"
    except Refusal as refusal:
        yield f"data: {json.dumps(refusal.body)}\n\n"
    yield "data: [DONE]\n\n"
