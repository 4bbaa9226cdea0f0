"""How a step reaches the device: as one CUDA graph, with only the target in a graph, or op by op.

There is a graph for each tree shape, mix of sampling settings, batch size rounded up to a power of two, and bucket of
prompt tokens. With SDPA there is also one for each 128 positions of context. Shapes are the same without graphs, so
graphs change no rounding.

A server captures a fixed set of graphs in advance, and rounds each step up to one of them. Without a prefill, there is
one for each tree shape, batch size and tier of sampling. With a prefill, there is one for each tree shape and bucket,
with every row and the last tier. After an error in a step, the next request captures the whole set again.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import TreeShape
from specloop.core.traits import TIERS, Traits
from specloop.core.tree import EMPTY
from specloop.engine.cuda_graphs import CudaCapture, Graphs
from specloop.engine.policies import allots, prunes
from specloop.engine.prefill import NO_PREFILL, Prefill, packed_block, padded_size, padded_sizes
from specloop.engine.request import RequestState
from specloop.engine.results import StepTables
from specloop.engine.step import Stepper
from specloop.findings import Finding
from specloop.target import Block, TargetOutput

# Trees that would leave prefill less than this share of the token budget wait for it.
_LEAST_PREFILL_SHARE = 1 / 4


class _Kind(NamedTuple):
    """Each kind of graph is captured, or fails to be, apart from the others."""

    whole: bool  # the whole step, or the target's pass alone
    prefill: bool


class _Layout(NamedTuple):
    """All that the host decides of a step's ops, with static shapes.

    rows  the first rows, which have trees; 0 for prefill alone.
    size  the packed prompt tokens, with their padding; 0 for none.
    """

    shape: TreeShape | None
    rows: int
    size: int
    traits: Traits


class Launcher:
    """Launches each step, and owns the CUDA graphs.

    in_advance   whether the graphs are captured before any request. Steps are then rounded up to fewer layouts.

    pool_tokens  what the lengths of the requests in flight may sum to before the state pools must grow.
    most_packed  how many rows' prompts a step can pack; 0 if prefill goes chunk by chunk, outside any graph.
    replays      of any graph, so far.
    """

    def __init__(self, stepper: Stepper, *, graphs: bool = False, in_advance: bool = False) -> None:
        self.stepper, self.has_graphs, self.in_advance = stepper, graphs, graphs and in_advance
        self.pool_tokens = self.replays = 0
        self.most_packed = stepper.most_packed
        rehearsal = partial(_rehearsal, stepper)  # no method: a cycle would hold the pools until a collection
        self._graphs = {_Kind(*kind): Graphs(rehearsal) for kind in product((True, False), repeat=2)}
        self._uncapturable = _uncapturable_parts(stepper)
        self._missed = 0  # steps since the drafter last proposed or caught up
        self._generations: list[int] | None = None  # of the pools that the graphs hold
        self._guided = False

    @property
    def token_bytes(self) -> int:
        """The bytes that one token takes in the target's and the drafter's pools together."""
        return sum(pool.token_bytes for pool in self.stepper.sequences.pools)

    @property
    def failure(self) -> str | None:
        """Why some capture failed, if one did."""
        return next((graphs.failure for graphs in self._graphs.values() if graphs.failure), None)

    def resize_pools(self, tokens: int) -> None:
        self.pool_tokens = tokens
        for pool in self.stepper.sequences.pools:
            pool.resize(tokens)

    def room_beside(self, shape: TreeShape | None, rows: Sequence[int]) -> int:
        """The prompt tokens that fit in one pass with these rows' trees; 0 if too few do, and the trees should wait."""
        budget = self.stepper.max_num_tokens
        trees = self._padded_rows(rows, prefill=True) if self.most_packed else len(rows)
        room = budget - trees * _nodes(shape)
        return room if room >= budget * _LEAST_PREFILL_SHARE else 0

    def launch(self, shape: TreeShape | None, rows: Sequence[int], prefill: Prefill) -> StepTables:
        """One step for the trees of these rows, if any, and this prefill."""
        stepper, sequences = self.stepper, self.stepper.sequences
        self._guided |= bool(stepper.grammars)
        if not sequences.static:
            return self._with_chunks(sequences, shape, rows, prefill)
        layout = self._layout(shape, rows, prefill)
        sequences.assume(layout.traits)
        if prefill.spans and not self.most_packed:
            return self._with_chunks(sequences.first(layout.rows), shape, rows, prefill)
        spans = [prefill.upload(sequences)] if prefill.spans else []
        whole = self._is_whole(prefill=bool(spans))
        if whole and self.has_graphs and (replay := self._step_graph(layout)):
            with stepper.stopwatch.phase("prompt" if spans else "graph"):
                self.replays += 1
                return replay(*spans)
        if whole or self.has_graphs or self.most_packed:
            rows = range(layout.rows)  # a graph serves whichever of them decode, and graphs must change no rounding
        chunks = [packed_block(sequences, each, layout.size) for each in spans]
        run = partial(stepper.step, sequences.first(layout.rows), shape, rows, chunks, prefill=prefill)
        forward = self._forward if self.has_graphs else None
        if not spans:
            return run(forward=forward)
        with stepper.stopwatch.phase("prompt"):
            return run(forward=forward)

    def capture_all(self, shapes: Sequence[TreeShape | None]) -> None:
        """Capture a graph for every step with these shapes, and compile the kernels that run between graphs."""
        stepper, sequences = self.stepper, self.stepper.sequences
        slots, budget = len(sequences), stepper.max_num_tokens
        largest = [_Layout(shape, slots, 0, TIERS[-1]) for shape in shapes]
        if self.most_packed:
            trees = [(shape, slots) for shape in shapes if self.room_beside(shape, [slots - 1])]
            for shape, rows in [(None, 0), *trees]:
                largest += [
                    _Layout(shape, rows, size, TIERS[-1]) for size in padded_sizes(rows * _nodes(shape), budget)
                ]
        row_counts = sorted({self._padded_rows([row], prefill=False) for row in range(slots)}, reverse=True)
        smaller = [_Layout(shape, rows, 0, traits) for shape, rows, traits in product(shapes, row_counts, TIERS)]
        generations = None
        while generations != self._pool_generations():  # a wide tree may widen a pool, which drops the earlier graphs
            generations = self._pool_generations()
            for layout in [*largest, *smaller]:
                if self._is_whole(prefill=layout.size > 0):
                    sequences.assume(layout.traits)
                    self._step_graph(layout)
            for layout in largest:  # for a grammar, and for the parts that no graph holds
                for blocks in self._idle_passes(layout):
                    self._forward_graph(blocks)
        if stepper.drafter is not None and stepper.drafter.capturable and None in shapes:
            with _rehearsal(stepper), stepper.parts.calling_drafter() as drafter:
                for missed in range(1, (drafter.backlog or 1) + 1):
                    drafter.catch_up(sequences, missed)

    def ready_drafter(self, shape: TreeShape | None) -> None:
        """Before a step with trees, let the drafter read the steps that it skipped.

        That happens if it is about to draft, or if its backlog is full.
        """
        stepper = self.stepper
        if stepper.drafter is None:
            return
        if self._missed and (shape is not None or self._missed == stepper.drafter.backlog):
            with stepper.stopwatch.phase("draft"), stepper.parts.calling_drafter() as drafter:
                drafter.catch_up(stepper.sequences, self._missed)
            self._missed = 0
        if shape is None:
            self._missed += 1

    def renew_drafter(self, running: Mapping[int, RequestState]) -> None:
        """The drafter's weights have changed. Graphs hold its old buffers, so each is captured again when needed."""
        self._generations = None
        self._missed = 0
        self.stepper.renew_drafter(running, self.pool_tokens)

    def findings(self, overlap: bool) -> Iterator[Finding]:
        """What ran outside a graph since the last call, and why; and whether the drafts are unproven."""
        if self.stepper.draft_origin.finding is not None:
            yield self.stepper.draft_origin.finding
        guided, self._guided = self._guided, False
        if guided and (overlap or self.has_graphs):
            message = "A grammar runs on the host, so its steps did not overlap, and a graph held the target alone."
            yield Finding("grammar_on_host", message)
        if not self.has_graphs:
            return
        for prefill, steps in ((False, "every step"), (True, "every step with a prefill")):
            if failure := self._graphs[_Kind(whole=False, prefill=prefill)].failure:
                message = f"The target cannot be captured in a CUDA graph, so {steps} ran eagerly: {failure}"
                yield Finding("uncaptured_target", message)
                return
            if failure := self._graphs[_Kind(whole=True, prefill=prefill)].failure:
                step = "A step with a prefill" if prefill else "The step"
                message = f"{step} cannot be captured, so only the target ran in a CUDA graph: {failure}"
                yield Finding("uncaptured_step", message)
                break
        for part in self._uncapturable:
            yield Finding("uncaptured_step", f"The {part} is not `capturable`, so only the target ran in a CUDA graph.")
        drafter = self.stepper.drafter
        if not self.most_packed and self.stepper.reads_packed_prompts:
            message = "Attention ran on SDPA, which cannot read packed prompts, so steps with a prefill ran eagerly."
            yield Finding("uncaptured_prefill", message)
        elif drafter is not None and not drafter.observes_packed and not self._uncapturable:
            yield Finding(
                "uncaptured_prefill",
                f"The drafter {drafter.name} has no `observe_packed`, so in steps with a prefill only the target ran "
                "in a CUDA graph.",
            )

    # The layout of a step

    def _is_whole(self, *, prefill: bool) -> bool:
        """Whether one graph may hold the whole step."""
        stepper = self.stepper
        if self._uncapturable or stepper.grammars:
            return False
        return not prefill or stepper.drafter is None or stepper.drafter.observes_packed

    def _padded_rows(self, rows: Sequence[int], *, prefill: bool) -> int:
        """How many of the first rows a step computes, for these to be among them."""
        slots = len(self.stepper.sequences)
        if not rows:
            return 0
        if not self._is_whole(prefill=prefill) or (prefill and self.in_advance):
            return slots
        return min(1 << max(rows).bit_length(), slots)

    def _layout(self, shape: TreeShape | None, rows: Sequence[int], prefill: Prefill) -> _Layout:
        has_prefill = bool(prefill.spans)
        padded_rows, size = self._padded_rows(rows, prefill=has_prefill), 0
        if has_prefill and self.most_packed:
            size = padded_size(prefill.tokens, padded_rows * _nodes(shape), self.stepper.max_num_tokens)
        traits = self.stepper.sequences.used_traits
        if self.in_advance and (has_prefill or self.stepper.grammars):
            traits = TIERS[-1]
        elif self.in_advance:
            traits = next(tier for tier in TIERS if tier.covers(traits))
        return _Layout(shape, padded_rows, size, traits)

    def _with_chunks(
        self, sequences: Sequences, shape: TreeShape | None, rows: Sequence[int], prefill: Prefill
    ) -> StepTables:
        """Op by op, with no padding for the prompts."""
        stepper = self.stepper
        if not prefill.spans:
            return stepper.step(sequences, shape, rows)
        chunks = prefill.chunks(stepper.sequences.tokens)
        with stepper.stopwatch.phase("prompt"):
            return stepper.step(sequences, shape, rows, chunks)

    # Graphs

    def _step_graph(self, layout: _Layout) -> Callable[..., StepTables] | None:
        """The graph of a whole step. Its replay takes `PackedPrompts.spans`, if the step has a prefill."""
        stepper, sequences = self.stepper, self.stepper.sequences

        def work(*spans: Tensor) -> StepTables:
            chunks = [packed_block(sequences, each, layout.size) for each in spans]
            return stepper.step(sequences.first(layout.rows), layout.shape, range(layout.rows), chunks)

        def no_prompts() -> list[Tensor]:
            return [NO_PREFILL.upload(sequences)] if layout.size else []

        key = (repr(layout.shape), layout.rows, layout.size, layout.traits, Block.context_for(sequences, 0))
        return self._prepare(_Kind(whole=True, prefill=layout.size > 0), key, work, no_prompts)

    def _forward(self, blocks: list[Block]) -> list[TargetOutput]:
        if any(block.context is None for block in blocks) or not (replay := self._forward_graph(blocks)):
            return self.stepper.forward(blocks)
        self.replays += 1
        outputs = replay(*(tensor for block in blocks for tensor in _inputs_of(block)))
        # A part may keep what it is given, and the next replay overwrites these.
        return [TargetOutput(logits.clone(), None if states is None else states.clone()) for logits, states in outputs]

    def _forward_graph(self, blocks: list[Block]) -> Callable[..., list[TargetOutput]] | None:
        """The graph of the target's pass alone. Its replay takes each block's `_inputs_of`."""
        stepper, sequences = self.stepper, self.stepper.sequences
        trees = None if blocks[0].packed else (blocks[0].context, blocks[0].first_row)
        size = blocks[-1].tokens.shape[1] if blocks[-1].packed else 0

        def work(*inputs: Tensor) -> list[TargetOutput]:
            rebuilt = []
            if trees is not None:
                tokens, starts, depths, visible = inputs[:4]
                context, row = trees
                rebuilt.append(Block(tokens, starts, depths, visible, context, None, row, backend=sequences.backend))
            if size:
                rebuilt.append(packed_block(sequences, inputs[-1], size))
            return stepper.forward(rebuilt)

        def idle_inputs() -> list[Tensor]:
            """A rehearsal must leave no trace in the target's state."""
            inputs = []
            if trees is not None:
                tokens, *layout = _inputs_of(blocks[0])
                inputs += [torch.full_like(tokens, EMPTY), *layout]
            if size:
                inputs.append(NO_PREFILL.upload(sequences))
            return inputs

        key = (trees, size, blocks[0].tokens.shape)
        return self._prepare(_Kind(whole=False, prefill=size > 0), key, work, idle_inputs)

    def _idle_passes(self, layout: _Layout) -> Iterator[list[Block]]:
        """Blocks of the sizes that a step of this layout gives the target, pass by pass."""
        stepper, sequences, nodes = self.stepper, self.stepper.sequences, _nodes(layout.shape)
        chunks = [packed_block(sequences, NO_PREFILL.upload(sequences), layout.size)] if layout.size else []
        if not layout.rows:
            yield chunks
            return
        for start, stop, riders in stepper.passes(sequences, range(layout.rows), nodes, chunks):
            batch = sequences.of_rows(start, stop)
            depths = batch.lengths.new_zeros(len(batch), nodes)
            visible = batch.active.new_ones(len(batch), nodes, nodes)
            yield [Block.after(batch, depths + EMPTY, torch.zeros_like(batch.lengths), depths, visible), *riders]

    def _prepare(
        self, kind: _Kind, key: Hashable, work: Callable[..., Any], inputs: Callable[[], Sequence[Tensor]]
    ) -> Callable[..., Any] | None:
        """The replay of `work`, or None if it cannot be captured.

        Graphs hold the pools' addresses. A pool may have moved since, or may move in this very rehearsal.
        """
        graphs = self._graphs[kind]
        while True:
            if (generations := self._pool_generations()) != self._generations:
                capture = CudaCapture(self.stepper.sequences.tokens.device)  # a memory pool ends with its last graph
                for each in self._graphs.values():
                    each.restart(capture)
                self._generations = generations
            if graphs.failure:
                return None
            if key in graphs:
                return partial(graphs.replay, key)
            graphs.prepare(key, work, inputs())

    def _pool_generations(self) -> list[int]:
        return [pool.generation for pool in self.stepper.sequences.pools]


def _nodes(shape: TreeShape | None) -> int:
    return 1 if shape is None else shape.nodes


def _inputs_of(block: Block) -> list[Tensor]:
    if block.packed:
        return [block.packed.spans]
    return [block.tokens, block.starts, block.depths, block.visible]


def _uncapturable_parts(stepper: Stepper) -> list[str]:
    names = [name for name, part in stepper.parts.named.items() if not part.capturable]
    policy = stepper.policy
    if policy is not None and (allots(policy) or prunes(policy)) and not policy.capturable:
        names.append(f"policy {type(policy).__name__}")
    return names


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
