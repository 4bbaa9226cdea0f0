"""All that the host needs of a step, packed so that one copy brings it over."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specloop.compat.torch import tree_map_only
from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY
from specloop.core.verdict import Verdict
from specloop.engine.validation import CheckedDraft
from specloop_kernels.bookkeeping.step_result import COUNTS, pack_result

Rows = dict[int, list[int]]
Logprobs = dict[tuple[bool, int], list[list[float]]]


class StepTables(NamedTuple):
    """For each pass, its first row and its table: of the rows that decoded, and of those whose prefill has ended.

    `logged` has what the drafter logged for each row, by name. `logprobs` has each pass's `tabulate_logprobs`, after
    whether it ended a prefill and its first row.
    """

    decoded: list[tuple[int, Tensor]]
    started: list[tuple[int, Tensor]]
    logged: Mapping[str, Tensor] = {}
    logprobs: Sequence[tuple[bool, int, Tensor]] = ()


def tabulate(draft: CheckedDraft, verdict: Verdict, kept: Verdict, sequences: Sequences) -> Tensor:
    """[B, 6 + 4 N] int64; `RowResult` reads a row."""
    trees = draft.tree.tokens, draft.tree.parents, draft.proposed.tokens, draft.proposed.parents, draft.flaw
    return pack_result(*trees, verdict.path, verdict.count, *kept, sequences.active, backend=sequences.backend)


def raw_logprobs(logits: Tensor, sequences: Sequences) -> Tensor | None:
    """If any request wants them. Taken before the verifier, which may edit the logits in place."""
    wanted = sequences.most_logprobs is not None
    return logits.log_softmax(2, dtype=torch.promote_types(logits.dtype, torch.float32)) if wanted else None


def tabulate_logprobs(logprobs: Tensor, kept: Verdict, sequences: Sequences) -> Tensor:
    """[B, N, 1 + 2 k] float64, for each emitted token: its own, and then the k highest with their ids."""
    rows, nodes = torch.arange(len(logprobs), device=logprobs.device)[:, None], kept.path.clamp(min=0)
    values, ids = logprobs.topk(min(sequences.most_logprobs or 0, logprobs.shape[2]))
    parts = logprobs[rows, nodes, kept.emitted.clamp(min=0)][..., None], values[rows, nodes], ids[rows, nodes]
    return torch.cat([part.double() for part in parts], dim=2)


class TracedTree(dict[str, list[int]]):
    """An entry of `Output.trees`. Rounding depends on its padding: it lay in these `slots` of a row of `width`.

    history  a hash of the shapes of every step up to its own, and of all the tokens that the earlier steps emitted.
    """

    def __init__(self, entries: Any, *, slots: Sequence[int] = (), width: int = 0, history: int = 0) -> None:
        super().__init__(entries)
        self.slots, self.width, self.history = slots, width, history


class RowResult:
    """flaw  the first node that breaks a tree's rules, or -1. `tokens` and `parents` are then the drafter's own."""

    def __init__(self, row: list[int], history: int = 0) -> None:
        self._history = history
        self.count, self.accepted, self.tried, self.proposed, self.active, self.flaw = row[:COUNTS]
        self.emitted = row[COUNTS : COUNTS + self.count]
        self._row, self._nodes = row, (len(row) - COUNTS) // 4

    @property
    def tokens(self) -> list[int]:
        return self._row[-2 * self._nodes : -self._nodes]

    @property
    def parents(self) -> list[int]:
        return self._row[-self._nodes :]

    def tree(self, kept: int) -> TracedTree:
        """The live nodes, renumbered, and the first `kept` nodes of the path."""
        tokens, parents, path = self.tokens, self.parents, self._row[COUNTS + self._nodes :][:kept]
        live = [node for node, token in enumerate(tokens) if token != EMPTY]
        number = {EMPTY: EMPTY} | {node: index for index, node in enumerate(live)}
        entries = {
            "tokens": [tokens[node] for node in live],
            "parents": [number[parents[node]] for node in live],
            "path": [number[node] for node in path],
        }
        return TracedTree(entries, slots=live, width=len(tokens), history=self._history)


class StepResult:
    """Tables on their way to the host. The copy is queued at once: the next step may overwrite a graph's output."""

    def __init__(self, tables: StepTables, device: torch.device) -> None:
        self._tables, self._arrived = tables, None
        if device.type == "cuda":
            self._tables = tree_map_only(Tensor, lambda table: table.to("cpu", non_blocking=True), tables)
            self._arrived = torch.cuda.current_stream(device).record_event()
        self._read = None if self._arrived else _as_lists(tables)

    def wait(self) -> tuple[Rows, Rows, dict[str, list[float]], Logprobs]:
        """`StepTables` by row. It waits for this step alone, not for any launched since."""
        if self._arrived is not None:
            self._arrived.synchronize()
        self._read = self._read or _as_lists(self._tables)
        return self._read


def _as_lists(tables: StepTables) -> tuple[Rows, Rows, dict[str, list[float]], Logprobs]:
    decoded, started = (
        {row: values for first, table in passes for row, values in enumerate(table.tolist(), first)}
        for passes in (tables.decoded, tables.started)
    )
    logprobs = {
        (starts, row): values
        for starts, first, table in tables.logprobs
        for row, values in enumerate(table.tolist(), first)
    }
    return decoded, started, {name: values.tolist() for name, values in tables.logged.items()}, logprobs
