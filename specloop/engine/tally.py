"""All that the host needs of a step, packed so that one copy brings it over."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY
from specloop.core.verdict import Verdict
from specloop.engine.screening import Screened
from specloop_kernels.tally import COUNTS, tally_step


class Tallies(NamedTuple):
    """A table from `tally` for the rows that decoded, and one for those whose prompt has just ended."""

    decoded: Tensor | None
    started: Tensor | None


def tally(draft: Screened, verdict: Verdict, kept: Verdict, sequences: Sequences) -> Tensor:
    """[B, 6 + 4 N] int64; `RowResult` reads a row."""
    trees = draft.tree.tokens, draft.tree.parents, draft.draft.tokens, draft.draft.parents, draft.flaw
    return tally_step(*trees, verdict.path, verdict.count, *kept, sequences.active, backend=sequences.kernels)


class RowResult:
    """flaw  the first node that breaks a tree's rules, or -1. `tokens` and `parents` are then the drafter's own."""

    def __init__(self, row: list[int]) -> None:
        self.count, self.accepted, self.tried, self.proposed, self.active, self.flaw = row[:COUNTS]
        self.emitted = row[COUNTS : COUNTS + self.count]
        self._row, self._nodes = row, (len(row) - COUNTS) // 4

    @property
    def tokens(self) -> list[int]:
        return self._row[-2 * self._nodes : -self._nodes]

    @property
    def parents(self) -> list[int]:
        return self._row[-self._nodes :]

    def tree(self, kept: int) -> dict[str, list[int]]:
        """The live nodes, renumbered, and the first `kept` nodes of the path."""
        tokens, parents, path = self.tokens, self.parents, self._row[COUNTS + self._nodes :][:kept]
        live = [node for node, token in enumerate(tokens) if token != EMPTY]
        number = {EMPTY: EMPTY} | {node: index for index, node in enumerate(live)}
        return {
            "tokens": [tokens[node] for node in live],
            "parents": [number[parents[node]] for node in live],
            "path": [number[node] for node in path],
        }


class Receipt:
    """Tallies on their way to the host. The copy is queued at once: the next step may overwrite a graph's output."""

    def __init__(self, tallies: Tallies, device: torch.device) -> None:
        self._rows = _rows(tallies) if device.type != "cuda" else None
        if self._rows is None:
            self._tables = [None if table is None else table.to("cpu", non_blocking=True) for table in tallies]
            self._arrived = torch.cuda.current_stream(device).record_event()

    def wait(self) -> list[list[list[int]]]:
        """The rows of both tables. It waits for this step alone, not for any launched since."""
        if self._rows is None:
            self._arrived.synchronize()
            self._rows = _rows(self._tables)
        return self._rows


def _rows(tables: Iterable[Tensor | None]) -> list[list[list[int]]]:
    return [[] if table is None else table.tolist() for table in tables]
