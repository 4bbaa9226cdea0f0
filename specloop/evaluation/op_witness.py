"""Watches the target's passes over the timed trees, op by op.

Only attention, convolutions and scans can tell a tree from plain text. So a tree is scored as its paths would be if its
nodes have the right tokens and positions, if the cache holds what the committed tokens gave it, and if those ops agree
with twins that go by the tree's parents. None of that needs a tolerance wider than one op's rounding.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY
from specloop.core.verdict import Verdict
from specloop.engine.step import Scorer
from specloop.evaluation.op_twins import MOST_ULPS, TextOp, attention_ulps, commit_ulps, recurrence_ulps
from specloop.evaluation.timed_drafts import ROOT_ALONE, PaddedTree, TimedTrees
from specloop.target import Block, ModelState, TargetOutput
from specloop.target.attention import CachedAttention
from specloop.target.flat_block import FlatBlock
from specloop.target.kv_cache import AttentionSpan, KVLayer
from specloop.target.kv_dtype import rounded
from specloop.target.recurrent import CachedRecurrence, RecurrentLayer
from specloop_kernels.layers.convolution import prefill_convolution
from specloop_kernels.layers.scan import prefill_scan

Cause = Literal["input", "cache", "attention", "recurrence", "timed"]

# A pass has about this many twins of each kind, and at least one for each row. Each row takes the layers in turn.
_TWINS_PER_PASS = 16


@dataclass
class OpFindings:
    """Of one request.

    attention_calls, recurrent_calls  those that were compared with a twin.
    ulps                              their largest error.
    fault                             the length of the text at the first fault, and its cause.
    """

    attention_calls: int = 0
    recurrent_calls: int = 0
    ulps: float = 0.0
    fault: tuple[int, Cause] | None = None

    @classmethod
    def joined(cls, parts: Sequence["OpFindings"]) -> "OpFindings":
        """Of the ranks of a split target."""
        return cls(
            sum(part.attention_calls for part in parts),
            sum(part.recurrent_calls for part in parts),
            max(part.ulps for part in parts),
            min((part.fault for part in parts if part.fault), default=None),
        )


@dataclass
class _Request:
    """kv_sums  [attention calls, cached tokens]: a checksum of the keys and values that each was given.
    state_sum  one of its recurrent states after the last commit.
    """

    findings: OpFindings = field(default_factory=OpFindings)
    steps: int = 0
    kv_sums: Tensor | None = None
    state_sum: int | None = None


class _Row(NamedTuple):
    """A request's part in one pass. `tree` is the timed one, with the real root, and `length` counts that root."""

    request: _Request
    slot: int
    length: int
    tree: PaddedTree

    def blame(self, cause: Cause) -> None:
        findings = self.request.findings
        findings.fault = findings.fault or (self.length, cause)

    def judge(self, cause: Cause, ulps: float) -> None:
        findings = self.request.findings
        findings.ulps = max(findings.ulps, ulps)
        if ulps > MOST_ULPS:
            self.blame(cause)


class OpWitness:
    """Stands in for the target. Without `twins` it checks the tokens and positions alone.

    Every pass reads the device, so no graph can hold one: an engine with graphs runs it eagerly, in the graphs' shapes.
    """

    def __init__(self, scorer: Scorer, trees: TimedTrees, *, twins: bool) -> None:
        self._scorer, self._trees, self._twins = scorer, trees, twins
        self.vocab_size, self.eos_ids = scorer.vocab_size, scorer.eos_ids
        self.reads_packed_prompts = scorer.reads_packed_prompts
        self._requests = defaultdict[int, _Request](_Request)

    @property
    def findings(self) -> dict[int, OpFindings]:
        """By stream."""
        return {stream: request.findings for stream, request in self._requests.items()}

    def new_state(self, sequences: Sequences, *, margin: int) -> ModelState:
        self._sequences = sequences
        return _WatchedState(self._scorer.new_state(sequences, margin=margin), twins=self._twins)

    def forward(self, cache: ModelState, blocks: Sequence[Block], taps: Sequence[int] = ()) -> list[TargetOutput]:
        assert isinstance(cache, _WatchedState)
        sequences, rows = self._sequences, []
        columns = sequences.active, sequences.params.stream, sequences.lengths, sequences.roots
        for slot, (active, stream, length, root) in enumerate(zip(*(each.tolist() for each in columns), strict=True)):
            if active and not blocks[0].is_prompt and blocks[0].rows.start <= slot < blocks[0].rows.stop:
                tokens, parents = self._trees.get((stream, length), ROOT_ALONE)
                rows.append(_Row(self._requests[stream], slot, length, PaddedTree([root, *tokens[1:]], parents)))
        cache.expect(rows)
        return self._scorer.forward(cache, blocks, taps)


class _WatchedState(ModelState):
    def __init__(self, state: ModelState, *, twins: bool) -> None:
        super().__init__(state.kv, state.recurrent)
        self._twins = twins
        self._rows: Sequence[_Row] = ()
        self._watchers: list[_WatchedAttention | _WatchedRecurrence] = []

    def expect(self, rows: Sequence[_Row]) -> None:
        """The next pass begins with these rows' trees."""
        self._rows, self._watchers = rows, []

    def watch(self, attention: CachedAttention, recurrence: CachedRecurrence | None) -> tuple[Any, Any]:
        trees = _locate(self._rows, attention.flats[0]) if self._rows else []
        if not (trees and self._twins):
            return attention, recurrence
        self._watchers = [_WatchedAttention(attention, trees)]
        if recurrence is None:
            return self._watchers[0], None
        self._watchers.append(_WatchedRecurrence(recurrence, self.recurrent, trees))
        return self._watchers[0], self._watchers[1]

    def keep_path(self, starts: Tensor, verdict: Verdict, backend: str, first_row: int = 0) -> None:
        super().keep_path(starts, verdict, backend, first_row)
        kept = zip(verdict.path.tolist(), verdict.count.tolist(), strict=True)
        paths = {slot: path[:count] for slot, (path, count) in enumerate(kept, first_row)}
        for watcher in self._watchers:
            watcher.commit(paths)
        for row in self._rows:
            row.request.steps += 1
        self.expect(())


class _Tree(NamedTuple):
    """A row's live nodes, numbered from 0.

    numbers   each one's, by its column of the block.
    tokens    their flat tokens.
    lineages  each one's nodes from the root.
    """

    row: _Row
    numbers: dict[int, int]
    tokens: list[int]
    lineages: list[list[int]]

    def numbered(self, paths: dict[int, list[int]]) -> list[int]:
        """Its accepted path. An empty node on it is the verifier's fault, which is judged elsewhere."""
        return [self.numbers[node] for node in paths[self.row.slot] if node in self.numbers]


def _locate(rows: Iterable[_Row], flat: FlatBlock) -> list[_Tree]:
    """Find the rows' nodes in the pass. A row whose tokens or positions are not its tree's is blamed, and left out."""
    block, trees = flat.block, []
    grid, tokens, positions = block.tokens.tolist(), flat.tokens.tolist(), flat.positions.tolist()
    places = {cell: place for place, cell in enumerate(flat.cells.tolist())}
    for row in rows:
        line = row.slot - block.first_row
        nodes = [node for node, token in enumerate(grid[line]) if token != EMPTY]
        own = [places[line * len(grid[line]) + node] for node in nodes]
        lineages = [row.tree.lineage(node) for node in nodes if node < len(row.tree.tokens)]
        expected = [(row.tree.tokens[lineage[-1]], row.length + len(lineage) - 2) for lineage in lineages]
        whole = {0, *(node for lineage in lineages for node in lineage)} == set(nodes)
        if not whole or [(tokens[place], positions[place]) for place in own] != expected:
            row.blame("input")
            continue
        numbers = {node: number for number, node in enumerate(nodes)}
        trees.append(_Tree(row, numbers, own, [[numbers[node] for node in lineage] for lineage in lineages]))
    return trees


def _sampled(trees: Sequence[_Tree], call: int, calls: int) -> list[_Tree]:
    """Those that get a twin at this call."""
    each = max(_TWINS_PER_PASS // len(trees), 1)
    return [tree for tree in trees if (call - (tree.row.request.steps + tree.row.slot) * each) % calls < each]


def _checksums(keys: Tensor, values: Tensor) -> Tensor:
    """[KV heads, n, size] each -> [n] int32. Each channel has its own odd weight, so that an exchange shows."""
    bits = torch.cat([keys, values], dim=2).float().view(torch.int32)
    heads, _, channels = bits.shape
    weights = torch.arange(1, 2 * heads * channels, 2, dtype=torch.int32, device=bits.device)
    return (bits * weights.view(heads, 1, channels)).sum((0, 2), dtype=torch.int32)


def _all_finite(tensors: Iterable[Tensor]) -> bool:
    """A rejected node may overflow fp16. It gets no twin, and on an accepted path its request fails anyway."""
    return all(bool(x.isfinite().all()) for x in tensors)


class _WatchedAttention:
    """Native programs use `cache` and `flats` alone, and never call it."""

    def __init__(self, attention: CachedAttention, trees: Sequence[_Tree]) -> None:
        self._attention, self._trees = attention, trees
        self.cache, self.flats = attention.cache, attention.flats
        self._sums: list[Tensor] = []  # of each call's new keys and values

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any) -> Tensor:
        call, layers = len(self._sums), self.cache.calls
        if call == 0:
            self._record_prompts()
        output = self._attention(query, key, value, mask, **options)
        dtype, stored_as = layers[call].dtype, layers[call].pool.dtype
        query = query[0].to(dtype)
        key, value = (rounded(x[0].to(dtype), stored_as).to(dtype) for x in (key, value))
        self._sums.append(_checksums(key, value))
        for tree in _sampled(self._trees, call, len(layers)):
            own = [x[:, tree.tokens] for x in (query, key, value)]
            if _all_finite(own):
                self._compare(tree, call, output[0, tree.tokens], own, options)
        return output

    def commit(self, paths: dict[int, list[int]]) -> None:
        if not self._sums:
            return
        sums = torch.stack(self._sums)
        for tree in self._trees:
            request, kept = tree.row.request, [tree.tokens[node] for node in tree.numbered(paths)]
            assert request.kv_sums is not None
            request.kv_sums = torch.cat([request.kv_sums, sums[:, kept]], dim=1)

    def _record_prompts(self) -> None:
        """Prefill has no tree, and plain decoding shares it. So its keys and values are taken as it left them."""
        for row in (tree.row for tree in self._trees):
            if row.request.kv_sums is None or row.request.findings.fault:  # a fault may have left a gap in the record
                row.request.kv_sums = torch.stack([_checksums(*_cached(layer, row)) for layer in self.cache.calls])

    def _compare(self, tree: _Tree, call: int, output: Tensor, inputs: list[Tensor], options: dict[str, Any]) -> None:
        row, layer, (query, key, value) = tree.row, self.cache.calls[call], inputs
        keys, values = _cached(layer, row)
        assert row.request.kv_sums is not None
        if not torch.equal(_checksums(keys, values), row.request.kv_sums[call]):
            row.blame("cache")
        scale = options.get("scaling")
        ulps = attention_ulps(
            output,
            query.transpose(0, 1),
            torch.cat([keys, key], dim=1),
            torch.cat([values, value], dim=1),
            _visible(tree, layer.spec.span, output.device),
            scale=query.shape[2] ** -0.5 if scale is None else scale,
            softcap=options.get("softcap"),
            sinks=options.get("s_aux"),
        )
        row.request.findings.attention_calls += 1
        row.judge("attention", ulps)


def _cached(layer: KVLayer, row: _Row) -> tuple[Tensor, Tensor]:
    """The keys and the values of the text before the root, [KV heads, length - 1, size]."""
    keys, values = layer.read(slice(row.slot, row.slot + 1), row.length - 1)
    return keys[0], values[0]


def _visible(tree: _Tree, span: AttentionSpan, device: torch.device) -> Tensor:
    """[nodes, cached tokens + nodes], from the parents alone."""
    start, nodes = tree.row.length - 1, range(len(tree.tokens))
    related = torch.tensor([[node in lineage for node in nodes] for lineage in tree.lineages], device=device)
    visible = torch.cat([related.new_ones(len(nodes), start), related], dim=1)
    own = torch.tensor([start + len(lineage) - 1 for lineage in tree.lineages], device=device)
    positions = torch.cat([torch.arange(start, device=device), own])
    if span.window is not None:
        visible &= positions > own[:, None] - span.window
    if span.chunk is not None:
        visible &= positions >= own[:, None] // span.chunk * span.chunk
    return visible


class _WatchedRecurrence:
    def __init__(self, recurrence: CachedRecurrence, layers: Sequence[RecurrentLayer], trees: Sequence[_Tree]) -> None:
        self._recurrence, self._layers, self._trees, self._call = recurrence, layers, trees, 0
        self._commits: list[tuple[_Tree, Callable[[list[int]], float]]] = []
        for row in (tree.row for tree in trees):
            if row.request.state_sum not in (None, self._state_sum(row)):
                row.blame("cache")

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        def twin(x: Tensor, state: Tensor, counts: Tensor) -> Tensor:
            return prefill_convolution(x, weight, bias, state, counts, silu=silu, backend="torch")

        return self._watch(partial(self._recurrence.convolve, x, weight, bias, silu=silu), twin, [x])

    def scan(self, *inputs: Tensor, **options: Any) -> Tensor:
        twin = partial(prefill_scan, backend="torch", **options)
        return self._watch(partial(self._recurrence.scan, *inputs, **options), twin, inputs)

    def commit(self, paths: dict[int, list[int]]) -> None:
        for tree, ulps_after in self._commits:
            if path := tree.numbered(paths):
                tree.row.judge("cache", ulps_after(path))
        for row in (tree.row for tree in self._trees):
            row.request.state_sum = self._state_sum(row)

    def _watch(self, kernel: Callable[[], Tensor], twin: TextOp, inputs: Sequence[Tensor]) -> Tensor:
        layer, trees = self._layers[self._call], _sampled(self._trees, self._call, len(self._layers))
        self._call += 1
        states = [layer.pool.states[layer.plane, tree.row.slot] for tree in trees]
        copies = [state.clone() for state in states]
        output = kernel()
        for tree, state, before in zip(trees, states, copies, strict=True):
            own = [x[tree.tokens] for x in inputs]
            if not _all_finite(own):
                continue
            inner = {node for lineage in tree.lineages for node in lineage[:-1]}
            to_leaves = [lineage for lineage in tree.lineages if lineage[-1] not in inner]
            tree.row.request.findings.recurrent_calls += 1
            tree.row.judge("recurrence", recurrence_ulps(output[tree.tokens], twin, own, before, to_leaves))
            self._commits.append((tree, partial(commit_ulps, state, twin, own, before)))
        return output

    def _state_sum(self, row: _Row) -> int:
        """Adding 0 clears the sign of a zero, which a commit of no nodes may flip."""
        states = (pool.states[:, row.slot] + 0.0 for pool in {layer.pool for layer in self._layers})
        return sum(int(each.float().view(torch.int32).sum(dtype=torch.int32)) for each in states)
