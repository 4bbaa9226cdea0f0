"""How a step reaches the device: as one CUDA graph, with only the target in a graph, or op by op."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from specloop.compat.torch import clear_cublas_workspaces, close_graph_pool
from specloop.core.shapes import TreeShape
from specloop.core.tree import EMPTY
from specloop.engine.policies import allots, prunes
from specloop.engine.results import StepTables
from specloop.engine.step import Stepper
from specloop.errors import SpecloopError
from specloop.target import Block, TargetOutput


class Launcher:
    """pool_tokens  what the lengths of the requests in flight may sum to before the state pools must grow."""

    def __init__(self, stepper: Stepper, new_capture: Callable[[], "GraphCapture"] | None = None) -> None:
        self.stepper, self.has_graphs, self.pool_tokens = stepper, new_capture is not None, 0
        self._new_capture = new_capture
        rehearsal = partial(_rehearsal, stepper)  # no method: a cycle would hold the pools until a collection
        self._steps, self._forwards = Graphs(rehearsal), Graphs(rehearsal)
        parts = {"drafter": stepper.drafter, "verifier": stepper.verifier}
        self._eager = [
            f"{role} {part.name}" for role, part in parts.items() if part is not None and not part.capturable
        ]
        if (
            stepper.policy is not None
            and (allots(stepper.policy) or prunes(stepper.policy))
            and not stepper.policy.capturable
        ):
            self._eager.append(f"policy {type(stepper.policy).__name__}")
        self._missed = 0  # steps since the drafter last proposed or caught up
        self._generations: list[int] | None = None  # of the pools that the graphs hold
        self._guided = False
        self.replays = 0

    @property
    def token_bytes(self) -> int:
        """The target's and the drafter's together."""
        return sum(pool.token_bytes for pool in self.stepper.sequences.pools)

    @property
    def failure(self) -> str | None:
        return self._forwards.failure or self._steps.failure

    def resize_pools(self, tokens: int) -> None:
        self.pool_tokens = tokens
        for pool in self.stepper.sequences.pools:
            pool.resize(self.pool_tokens)

    def launch(self, shape: TreeShape | None, rows: Sequence[int], chunks: Sequence[Block]) -> StepTables:
        """One step for the trees of these rows, if any, and these prefill chunks."""
        stepper, sequences = self.stepper, self.stepper.sequences
        self._guided |= bool(stepper.grammars)
        whole = not self._eager and not stepper.grammars
        if rows and whole and sequences.static:
            sequences = sequences.first(1 << rows[-1].bit_length())
        if chunks:
            with stepper.stopwatch.phase("prompt"):
                return stepper.step(sequences, shape, rows, chunks) if rows else stepper.prefill(chunks)
        if not self.has_graphs:
            return stepper.step(sequences, shape, rows)
        rows = range(len(sequences))  # a graph serves whichever of them decode
        key = (repr(shape), len(sequences), Block.context_for(sequences, 0), sequences.traits)
        if whole and self._prepare(self._steps, key, partial(stepper.step, sequences, shape, rows)):
            with stepper.stopwatch.phase("graph"):
                self.replays += 1
                return self._steps.replay(key)
        return stepper.step(sequences, shape, rows, forward=self._forward)

    def ready_drafter(self, shape: TreeShape | None) -> None:
        """Before each step with trees: a drafter that sat out catches up, if it is to draft or can hold no more."""
        stepper = self.stepper
        if stepper.drafter is None:
            return
        if self._missed and (shape is not None or self._missed == stepper.drafter.backlog):
            with stepper.stopwatch.phase("draft"):
                stepper.tell_drafter("catch_up", stepper.sequences, self._missed)
            self._missed = 0
        self._missed += shape is None

    def notes(self, overlap: bool) -> Iterator[str]:
        """What ran outside a graph, and why."""
        if self._guided and (overlap or self.has_graphs):
            yield "A grammar runs on the host, so its steps did not overlap, and a graph held the target alone."
        if self._forwards.failure:
            yield f"The target cannot be captured in a CUDA graph, so every step ran eagerly: {self._forwards.failure}"
            return
        if self._steps.failure:
            yield f"The step cannot be captured, so only the target ran in a CUDA graph: {self._steps.failure}"
        for part in self._eager if self.has_graphs else ():
            yield f"The {part} is not `capturable`, so only the target ran in a CUDA graph."

    def _forward(self, blocks: list[Block]) -> list[TargetOutput]:
        stepper, (block,) = self.stepper, blocks
        if block.context is None:
            return stepper.forward(blocks)
        inputs = (block.tokens, block.starts, block.depths, block.visible)
        context, row, backend = block.context, block.first_row, block.backend

        def work(tokens: Tensor, starts: Tensor, depths: Tensor, visible: Tensor) -> TargetOutput:
            return stepper.forward([Block(tokens, starts, depths, visible, context, None, row, backend=backend)])[0]

        key = (block.tokens.shape, row, context)
        # Idle tokens, since a rehearsal must leave no trace in the target's state.
        if not self._prepare(self._forwards, key, work, lambda: (torch.full_like(block.tokens, EMPTY), *inputs[1:])):
            return stepper.forward(blocks)
        self.replays += 1
        logits, features = self._forwards.replay(key, inputs)
        # A part may keep what it is given, and the next replay overwrites these.
        return [TargetOutput(logits.clone(), None if features is None else features.clone())]

    def _prepare(
        self, graphs: "Graphs", key: Hashable, work: Callable[..., Any], inputs: Callable[[], Sequence[Tensor]] = tuple
    ) -> bool:
        """Graphs hold the pools' addresses. A pool may have moved since, or may move in this very rehearsal."""
        while True:
            generations = [pool.generation for pool in self.stepper.sequences.pools]
            if generations != self._generations and self._new_capture is not None:
                capture = self._new_capture()  # a memory pool cannot be used again after its last graph
                self._steps.restart(capture)
                self._forwards.restart(capture)
                self._generations = generations
            if key in graphs or graphs.failure:
                return graphs.failure is None
            graphs.prepare(key, work, inputs())


@contextmanager
def _rehearsal(stepper: Stepper) -> Iterator[None]:
    """Untimed, and with every row idle: a step then changes nothing."""
    active = stepper.sequences.active
    with stepper.stopwatch.paused():
        saved = active.clone()
        active.zero_()
        try:
            yield
        finally:
            active.copy_(saved)


class GraphCapture(Protocol):
    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """How to replay `work`, and the tensors that each replay fills. It raises if `work` cannot be recorded."""


class CudaCapture:
    """Its graphs share one memory pool, so a replay may overwrite what any of them returned before."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        with torch.cuda.device(self._device):
            # A wait during capture spoils the stream, so look for one first. It also readies this stream's libraries.
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream), _refusing_to_wait():
                    work()
            finally:
                torch.cuda.current_stream().wait_stream(self._stream)
            graph = torch.cuda.CUDAGraph()
            gc.collect()  # an old graph that is freed during a capture spoils it too
            try:
                # The outer context restores the stream, which `graph` does not when its capture has been spoilt.
                with (
                    torch.cuda.stream(self._stream),
                    _own_workspace(),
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
    """`rehearsal` is entered while work is recorded. Work runs more than once then, and must leave no trace.

    failure  why the work could not be recorded. From then on it all runs eagerly.
    """

    def __init__(self, rehearsal: Callable[[], AbstractContextManager[object]]) -> None:
        self._rehearsal = rehearsal
        self._graphs: dict[Hashable, _Graph] = {}
        self.failure: str | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def restart(self, capture: GraphCapture) -> None:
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

    def replay(self, key: Hashable, inputs: Sequence[Tensor] = ()) -> Any:
        graph = self._graphs[key]
        for held, tensor in zip(graph.inputs, inputs, strict=True):
            held.copy_(tensor)
        graph.replay()
        return graph.outputs
