"""Capturing work in CUDA graphs, and replaying it."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specloop.compat.torch import clear_cublas_workspaces, close_graph_pool
from specloop.errors import SpecloopError


class CudaCapture:
    """Its graphs share one memory pool, so a replay may overwrite what any of them returned before."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """How to replay `work`, and the tensors that each replay fills. It raises if `work` cannot be recorded."""
        with torch.cuda.device(self._device):
            # A wait during capture spoils the stream, so look for one first. It also readies this stream's libraries.
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream), _refusing_to_wait():
                    work()
            finally:
                torch.cuda.current_stream().wait_stream(self._stream)
            graph = torch.cuda.CUDAGraph()
            try:
                # The outer context restores the stream, which `graph` does not when its capture has been spoilt.
                with (
                    torch.cuda.stream(self._stream),
                    _own_workspace(),
                    _without_collection(),
                    torch.cuda.graph(graph, pool=self._pool, stream=self._stream),
                ):
                    outputs = work()
            except BaseException:
                self._recover()
                raise
        return graph.replay, outputs

    def _recover(self) -> None:
        """When CUDA invalidates a capture, torch may skip its own clean-up. Later captures take a new pool."""
        spoilt, self._pool = self._pool, torch.cuda.graph_pool_handle()
        with suppress(RuntimeError):
            close_graph_pool(spoilt)
        # The random generator may still believe that it is being captured, until some capture ends well.
        with (
            suppress(RuntimeError),
            torch.cuda.stream(self._stream),
            torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self._stream),
        ):
            torch.zeros(1, device=self._device)


@contextmanager
def _own_workspace() -> Iterator[None]:
    """cuBLAS's must lie in the pool: torch frees a stream's with any graph of that stream, and streams are reused."""
    clear_cublas_workspaces()
    try:
        yield
    finally:
        clear_cublas_workspaces()


@contextmanager
def _without_collection() -> Iterator[None]:
    """An old graph that is freed during a capture spoils it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: Any
    work: Callable[..., Any]  # it keeps alive the tensors whose addresses were recorded


class Graphs:
    """A set of CUDA graphs, each captured on first use and found by a key.

    `rehearsal` is entered while work is recorded. Work runs more than once then, and must leave no trace.

    failure  why the work could not be recorded. From then on it all runs eagerly.
    """

    def __init__(self, rehearsal: Callable[[], AbstractContextManager[object]]) -> None:
        self._rehearsal = rehearsal
        self._graphs: dict[Hashable, _Graph] = {}
        self.failure: str | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def restart(self, capture: CudaCapture) -> None:
        """Drop the graphs, and record the next ones by `capture`."""
        self._capture, self._graphs = capture, {}

    def prepare(self, key: Hashable, work: Callable[..., Any], inputs: Sequence[Tensor] = ()) -> bool:
        """Whether there is a graph for `key`, which must hold every host value that `work` depends on."""
        if self.failure is None and key not in self._graphs:
            with self._rehearsal():
                held = [tensor.clone() for tensor in inputs]
                work(*held)  # compiles kernels and fills tables; an error here has nothing to do with graphs
                try:
                    replay, outputs = self._capture.record(lambda: work(*held))
                    self._graphs[key] = _Graph(replay, held, outputs, work)
                except (RuntimeError, SpecloopError) as error:
                    self.failure = str(error).strip().partition("\n")[0]
        return self.failure is None

    def replay(self, key: Hashable, *inputs: Tensor) -> Any:
        graph = self._graphs[key]
        for held, tensor in zip(graph.inputs, inputs, strict=True):
            held.copy_(tensor)
        graph.replay()
        return graph.outputs
