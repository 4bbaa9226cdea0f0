"""The server's HTTP routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from specloop.serve.exchange import Exchange, Service
from specloop.serve.protocol import Chat, Completion, Refusal
from specloop.serve.room import Room
from specloop.serve.worker import Worker


def make_app(
    worker: Worker, *, name: str, api_key: str | None, max_bytes: int, max_memory: int = 10**9, patience: float = 60
) -> FastAPI:
    room = Room(worker.max_requests, max_memory)
    service = Service(worker=worker, room=room, name=name, max_bytes=max_bytes, patience=patience)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "specloop"}
    card["max_model_len"] = worker.intake.context

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        worker.start()
        yield
        await asyncio.to_thread(worker.stop)  # meanwhile, the requests that were cut off send their errors
        service.close()

    async def authorise(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key and not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), api_key.encode())):
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")

    app, guarded = FastAPI(lifespan=lifespan, openapi_url=None), [Depends(authorise)]

    @app.exception_handler(Refusal)
    @app.exception_handler(HTTPException)
    async def refuse(_request: Request, error: Refusal | HTTPException) -> Response:
        refusal = error if isinstance(error, Refusal) else Refusal(error.status_code, error.detail)
        return Response(json.dumps(refusal.body), refusal.status, media_type="application/json")

    @app.get("/health")
    async def health() -> dict[str, int]:
        return {"requests": worker.in_flight}

    @app.get("/metrics")
    async def metrics() -> Response:
        running = worker.running
        text = worker.metrics.text(name, running=running, waiting=max(worker.in_flight - running, 0))
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}", dependencies=guarded)
    async def model(model: str) -> dict[str, Any]:
        service.require_model(model)
        return card

    @app.post("/v1/completions", dependencies=guarded)
    async def completions() -> Response:
        return Exchange(service, Completion)

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat() -> Response:
        return Exchange(service, Chat)

    return app
