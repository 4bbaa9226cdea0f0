"""An engine's settings, checked once."""

from dataclasses import dataclass
from typing import Literal, Self

import torch

from specloop.errors import SpecloopError, require_choice, require_flag, require_int
from specloop_kernels.backend import BACKENDS, resolve_backend

Switch = bool | Literal["auto"]


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """`Engine`'s settings, checked, and with every "auto" resolved. `backend` is triton, native or torch."""

    batch_size: int
    max_num_tokens: int
    max_concurrency: int | None
    max_length: int | None
    max_kv_tokens: int | None
    prefix_cache: bool
    prefix_cache_bytes: int | None
    backend: str
    static: bool
    graphs: bool
    overlap: bool

    def __post_init__(self) -> None:
        require_int("engine.batch_size", self.batch_size, 1)
        require_int("engine.max_num_tokens", self.max_num_tokens, 1)
        if self.max_concurrency is not None:
            require_int("engine.max_concurrency", self.max_concurrency, 0)
        require_flag("engine.prefix_cache", self.prefix_cache)
        if self.prefix_cache_bytes is not None:
            require_int("engine.prefix_cache_bytes", self.prefix_cache_bytes, 0)
        for name, limit in self.length_limits.items():
            require_int(f"engine.{name}", limit, 2)

    @classmethod
    def resolve(
        cls, device: torch.device, *, backend: str, static: Switch, graphs: Switch, overlap: Switch, **sizes: int | None
    ) -> Self:
        """The settings for a target on `device`."""
        on_gpu = device.type != "cpu"
        static = _switch("static", static, auto=on_gpu)
        graphs = _switch("graphs", graphs, auto=on_gpu)
        overlap = _switch("overlap", overlap, auto=on_gpu)
        if graphs and not on_gpu:
            raise SpecloopError("engine.graphs needs a CUDA device, and the target is on a CPU; use auto")
        if on_gpu and not static:
            raise SpecloopError("a GPU's steps have static shapes; leave engine.static at auto")
        require_choice("engine.backend", backend, BACKENDS)
        try:
            backend = resolve_backend(backend, device)
        except (ImportError, RuntimeError, ValueError) as error:
            raise SpecloopError(f"engine.backend: {error}") from error
        if static and backend == "native":
            backend = "torch"  # the C kernels read values on the host
        return cls(backend=backend, static=static, graphs=graphs, overlap=overlap, **sizes)  # type: ignore[arg-type]

    @property
    def length_limits(self) -> dict[str, int]:
        """The settings that bound one request's prompt and output together, by name."""
        limits = {"max_length": self.max_length, "max_kv_tokens": self.max_kv_tokens}
        return {name: limit for name, limit in limits.items() if limit is not None}


def _switch(name: str, value: object, *, auto: bool) -> bool:
    if value == "auto":
        return auto
    if not isinstance(value, bool):
        raise SpecloopError(f"engine.{name} must be auto, true or false; got {value!r}")
    return value
