"""A profiler's trace of decoding, taken apart from the timed rounds because profiling slows them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from specloop.engine import Engine
from specloop.engine.request import Request
from specloop.storage import replacing

_MOST_NEW_TOKENS = 24  # a step adds about a megabyte


def write_trace(engine: Engine, requests: Sequence[Request], path: Path | None) -> None:
    """Without a path it only decodes, as a rank that writes nothing must."""
    requests = [replace(each, limit=min(each.limit, len(each.prompt_ids) + _MOST_NEW_TOKENS)) for each in requests]
    devices = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (engine.target.device.type == "cuda")]
    with profile(activities=devices) as profiler:
        engine.run(requests)
    if path is not None:
        with replacing(path) as scratch:
            profiler.export_chrome_trace(str(scratch))
