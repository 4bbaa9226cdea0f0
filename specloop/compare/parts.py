"""The parts of a run that a paper's table can set side by side: categories, tasks, turns and context lengths."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from specloop.errors import SpecloopError
from specloop.evaluation.results import Category, Results, context_bucket
from specloop.evaluation.spec_bench import TASKS, task_of
from specloop.reporting.stored import Row, StoredRun

OVERALL = "all"
_NAME_OF: dict[str, Callable[[Row], str | None]] = {
    "category": lambda row: row.category,
    "task": lambda row: task_of(row.category),
    "turn": lambda row: str(row.turn + 1),
    "context_length": lambda row: "{}-{}".format(*context_bucket(len(row.prompt_ids))),
}
KINDS = tuple(_NAME_OF)


class Part(NamedTuple):
    """The turns that results.json sums under `by_<kind>` and `name`."""

    kind: str
    name: str

    @property
    def is_of_categories(self) -> bool:
        return self.kind in ("category", "task")

    def holds(self, row: Row) -> bool:
        return _NAME_OF[self.kind](row) == self.name

    def recorded_in(self, results: Results) -> Category | None:
        parts: dict[str, Category] = getattr(results, f"by_{self.kind}")
        return parts.get(self.name)


def parts_by_heading(runs: Sequence[StoredRun], kind: str) -> dict[str, Part | None]:
    """The last, `OVERALL`, is None, and stands for all the turns."""
    rows = [row for run in runs for row in run.rows]
    if kind == "task" and (others := [row.category for row in rows if task_of(row.category) is None]):
        raise SpecloopError(f"--columns task is for Spec-Bench, which has no {others[0]!r}; use --columns category")
    if kind == "turn":
        rows.sort(key=lambda row: row.turn)
    elif kind == "context_length":
        rows.sort(key=lambda row: len(row.prompt_ids))
    names = list(dict.fromkeys(str(_NAME_OF[kind](row)) for row in rows))
    if kind == "task":
        names = [task for task in TASKS if task in names]
    elif kind == "category" and len(names) == 1:
        names = []
    return {**{_heading(kind, name): Part(kind, name) for name in names}, OVERALL: None}


def _heading(kind: str, name: str) -> str:
    if kind == "turn":
        return f"turn {name}"
    if kind == "context_length":
        return f"{name} tokens"
    return f"'{name}'" if name == OVERALL else name
