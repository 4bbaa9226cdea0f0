"""python -m specloop.serve: the engine of `train_eval`'s overrides, behind OpenAI's routes."""

import logging
import os
import socket
from contextlib import ExitStack
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from specloop.cli.command import command, failures_reported
from specloop.cli.config import build, job_config, require_keys
from specloop.cli.engine import assemble, build_parts
from specloop.errors import SpecloopError, require_flag, require_int, require_number

_COUNTS = ("max_new_tokens", "max_requests", "max_bytes")
_LONGEST = 8192  # the buffers' length, unless engine.max_length is set


@command("serve")
def main(config: DictConfig) -> None:
    with failures_reported(), ExitStack() as stack:
        _serve(job_config(config), stack)


def _serve(config: dict[str, Any], stack: ExitStack) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise SpecloopError("the server needs FastAPI and uvicorn: pip install 'specloop[serve]'")
    require_keys(
        "serve",
        options := config["serve"],
        ["host", "port", "name", "api_key", "record", "share_drafter_memory", *_COUNTS],
    )
    for key in _COUNTS:
        require_int(f"serve.{key}", options[key], 1)
    require_int("serve.port", options["port"], 0)
    require_number("serve.port", options["port"], 0, 65535, "at most 65535")
    api_key = os.environ.get("SPECLOOP_API_KEY") if options["api_key"] is None else str(options["api_key"])
    sampling, parts = build("sampling", config["sampling"]), build_parts(config)
    listener = stack.enter_context(_listen(str(options["host"]), options["port"]))
    record = None if options["record"] is None else stack.enter_context(_open_record(str(options["record"])))

    import uvicorn
    from transformers.utils.logging import disable_progress_bar

    from specloop.serve.app import make_app
    from specloop.serve.worker import Worker

    disable_progress_bar()
    engine = stack.enter_context(assemble(config, parts))
    if engine.target.tokenizer is None:
        raise SpecloopError(f"the server needs a tokenizer, and {engine.target.name} has none")
    if getattr(engine.drafter, "needs_training", False):
        raise SpecloopError("the server trains nothing; set drafter.checkpoint to a training run's drafter/ folder")
    engine.max_length = engine.max_length or min(engine.target.context_limit, _LONGEST)
    require_flag("serve.share_drafter_memory", options["share_drafter_memory"])
    if engine.drafter is not None and not options["share_drafter_memory"]:
        engine.drafter.isolate_requests()
    engine.reserve()
    limits = {key: options[key] for key in _COUNTS[:2]}
    worker = Worker(engine, sampling=dict(vars(sampling)), record=record, **limits)
    name = str(options["name"] or engine.target.name)
    app = make_app(worker, name=name, api_key=api_key, max_bytes=options["max_bytes"])
    host, port = listener.getsockname()[:2]
    if not api_key and not ip_address(host).is_loopback:
        logging.getLogger(__name__).warning("Anyone who reaches %s can use this server: set SPECLOOP_API_KEY", host)
    print(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use shows at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SpecloopError(f"cannot listen on serve.host={host} serve.port={port}: {error.strerror}") from error


def _open_record(path: str) -> Any:
    if not path.endswith(".jsonl"):
        raise SpecloopError(f"serve.record must be a .jsonl file, got {path}")
    try:
        return Path(path).expanduser().open("a", encoding="utf-8")
    except OSError as error:
        raise SpecloopError(f"serve.record: cannot write {path}: {error.strerror}") from error


if __name__ == "__main__":
    main()
