"""python -m specloop.serve: an OpenAI-compatible server that takes `train_eval`'s overrides."""

import os
import resource
import shlex
import socket
import sys
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from specloop.cli.command import command, failures_reported
from specloop.cli.config import build, job_config, require_keys
from specloop.cli.engine import assemble, build_parts
from specloop.cli.settings import unescaped
from specloop.errors import SpecloopError, require_flag, require_int, require_number
from specloop.serve.record import Record

if TYPE_CHECKING:
    from specloop.target import Target

_COUNTS = ("max_requests", "max_bytes", "max_memory")
_FLAGS = ("share_drafter_memory", "share_prefix_cache")
_KEYS = ("host", "port", "name", "api_key", "record", "save_drafter", "max_new_tokens", *_FLAGS, *_COUNTS)
_USUAL_LENGTH, _LONGEST = 2**13, 2**17  # of the context, unless engine.max_length is set
_GRACE_SECONDS = 5
# Each torch op lets go of the interpreter's lock. While another thread computes, it takes this long to get it back.
_SWITCH_SECONDS = 1e-4


@command("serve")
def main(config: DictConfig) -> None:
    with failures_reported(), ExitStack() as stack:
        _serve(job_config(config), stack)


def _serve(config: dict[str, Any], stack: ExitStack) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        install = shlex.join([sys.executable, "-m", "pip", "install", "fastapi", "uvicorn"])
        raise SpecloopError(f"the server needs FastAPI and uvicorn (the [serve] extra). Install them with:\n{install}")
    _check(config)
    options = config["serve"]
    sampling, parts = _given_sampling(config["sampling"]), build_parts(config)
    listener = stack.enter_context(_listen(str(options["host"]), options["port"]))
    host, port = listener.getsockname()[:2]
    api_key = _api_key(options["api_key"], host)
    record = None if options["record"] is None else Record(str(options["record"]))

    import uvicorn
    from transformers.utils.logging import disable_progress_bar

    from specloop.cli.training import TrainingJob
    from specloop.serve.app import make_app
    from specloop.serve.scoring import warm_up_scoring
    from specloop.serve.worker import Worker
    from specloop.training.online import check_online_export

    disable_progress_bar()
    learner = TrainingJob(config, skip_failed_updates=True).learner if config["train"]["online"] else None
    engine = assemble(config, parts)
    on_stop = None
    if learner is not None:
        engine = engine.variant(learner=learner)
        if options["save_drafter"] is not None:
            export = Path(str(options["save_drafter"])).expanduser().absolute()
            _require_new_folder(export)
            check_online_export(engine.drafter, export)
            on_stop = partial(learner.save, export)
    if engine.config.max_length is None:
        engine = engine.variant(max_length=default_length(engine.target, engine.config.batch_size))
    stack.enter_context(engine)
    if engine.target.tokenizer is None:
        raise SpecloopError(f"the server needs a tokenizer, and {engine.target.name} has none")
    if getattr(engine.drafter, "needs_training", False):
        raise SpecloopError(
            "the server trains nothing by default; set drafter.checkpoint to a training run's drafter/ folder, or "
            "train.online=true to learn from the clients' requests"
        )
    if engine.drafter is not None and not options["share_drafter_memory"]:
        engine.drafter.isolate_requests()
    worker = Worker(
        engine,
        max_requests=options["max_requests"],
        record=record,
        on_stop=on_stop,
        sampling=sampling,
        max_new_tokens=options["max_new_tokens"],
        system=config["data"].get("system"),
        template_kwargs=config["data"].get("template_kwargs"),
        share_prefix_cache=options["share_prefix_cache"],
    )
    engine.reserve()
    warm_up_scoring(engine.target, worker.intake.context)
    name = str(options["name"] or engine.target.name)
    app = make_app(worker, name=name, api_key=api_key, max_bytes=options["max_bytes"], max_memory=options["max_memory"])
    _allow_connections(options["max_requests"])
    sys.setswitchinterval(_SWITCH_SECONDS)
    listener.listen(backlog := min(options["max_requests"] + 2048, 2**16))
    print(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
    if learner is not None:
        print("The drafter learns from the clients' requests, and drafts for all of them with that.", flush=True)
    settings = uvicorn.Config(app, log_level="warning", backlog=backlog, timeout_graceful_shutdown=_GRACE_SECONDS)
    uvicorn.Server(settings).run([listener])


def _check(config: dict[str, Any]) -> None:
    require_keys("serve", options := config["serve"], _KEYS)
    for key in _COUNTS:
        require_int(f"serve.{key}", options[key], 1)
    if options["max_new_tokens"] is not None:
        require_int("serve.max_new_tokens", options["max_new_tokens"], 1)
    require_int("serve.port", options["port"], 0)
    require_number("serve.port", options["port"], 0, 65535, "at most 65535")
    for key in _FLAGS:
        require_flag(f"serve.{key}", options[key])
    require_flag("train.online", config["train"]["online"])
    if options["save_drafter"] is not None and not config["train"]["online"]:
        raise SpecloopError("serve.save_drafter saves what the server learns, so it needs train.online=true")
    if config["data"].get("chat") is not None:
        raise SpecloopError("the server does not apply data.chat: a request's route says whether it is a chat")


def _require_new_folder(folder: Path) -> None:
    """Check the folder at start-up. A failure at shutdown would lose what the drafter has learned."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
        is_used = any(folder.iterdir())
    except OSError as error:
        raise SpecloopError(f"serve.save_drafter: cannot write in {folder}: {error.strerror}") from error
    if is_used:
        raise SpecloopError(f"serve.save_drafter must be a new or empty folder, and {folder} holds files")


def _api_key(given: object, host: str) -> str | None:
    if given is not None:
        return str(given)
    key = os.environ.get("SPECLOOP_API_KEY")
    if not key and not ip_address(host).is_loopback:
        raise SpecloopError(
            f"anyone who reaches {host} could use this server: set SPECLOOP_API_KEY, or serve.api_key= to allow that"
        )
    return key


def _given_sampling(group: dict[str, Any]) -> dict[str, Any]:
    """The checked `sampling` settings that are not null. The model's generation_config supplies the rest."""
    sampling = build("sampling", group | {"stop": unescaped(group.get("stop"))})
    return {key: value for key, value in vars(sampling).items() if group.get(key) is not None}


def default_length(target: "Target", batch_size: int) -> int:
    """The default `engine.max_length`: the target's context, cut so that a full batch fits half the free memory.

    It is not cut below 8,192 tokens as long as one such request fits.
    """
    from specloop.core.memory import free_memory

    tokens = free_memory(target.device) // 2 // max(target.kv_bytes_per_token, 1)
    length = max(tokens // batch_size, min(tokens, _USUAL_LENGTH), 2)
    # A power of two, so that it seldom differs from one start to the next.
    return min(target.context_limit, _LONGEST, 1 << (length.bit_length() - 1))


def _allow_connections(count: int) -> None:
    """Raise the limit on open files, which is often 1,024. Each connection is an open file."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * count + 1024
    if most != resource.RLIM_INFINITY:
        wanted = min(wanted, most)
    if 0 <= allowed < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


def _listen(host: str, port: int) -> socket.socket:
    """Bind the port. This runs before the model loads, so that a port in use is reported at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SpecloopError(f"cannot listen on serve.host={host} serve.port={port}: {error.strerror}") from error


if __name__ == "__main__":
    main()
