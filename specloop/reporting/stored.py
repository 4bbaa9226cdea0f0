"""Reading a run's folder back, whole or not at all. It imports no torch."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from specloop.errors import SpecloopError
from specloop.evaluation.fairness import Side
from specloop.evaluation.findings import INTERPRETED, against_speedup, without_speedups
from specloop.findings import Finding

_READABLE_FORMAT = 1
# As earlier releases wrote it, whatever the finding's message becomes.
_INTERPRETED_NOTE = "The kernels ran in Triton's interpreter: the tokens are real, but the speeds mean nothing."
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]


class _Record(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)


class Tree(_Record):
    tokens: list[int]
    parents: list[int]
    path: list[int]

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        ordered = all(0 <= parent < node for node, parent in enumerate(self.parents) if node)
        if not (ordered and 0 < len(self.tokens) == len(self.parents) > max(self.path, default=0)):
            raise ValueError("its tokens, parents and path do not make a tree")
        return self


class Trial(_Record):
    draft_token: int
    right_token: int
    candidates: int
    draft_probability: float | None
    target_probability: float
    target_entropy: float
    rank: int | None


class Row(_Record):
    """A line of outputs.jsonl."""

    id: str | int
    category: str
    turn: int = 0
    prompt_ids: list[int]
    token_ids: list[int]
    text: str
    finish_reason: str
    emitted_per_step: list[NonNegativeInt]
    accepted_per_step: list[NonNegativeInt]
    proposed_per_step: list[NonNegativeInt]
    error: str | None = None
    prompt: str | None = None
    pieces: list[str] | None = None
    trees: list[Tree] | None = None
    tree_pieces: dict[str, str] | None = None
    baseline_text: str | None = None
    reference: str | None = None
    loop: bool | None = None
    scores: dict[str, float] = {}
    baseline_scores: dict[str, float] = {}
    trials: list[list[Trial]] | None = None
    logged: dict[str, list[float | None]] = {}

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        steps, tokens = len(self.emitted_per_step), len(self.token_ids)
        if not steps == len(self.accepted_per_step) == len(self.proposed_per_step):
            raise ValueError("its lists by step differ in length")
        if (self.trials and len(self.trials) != steps) or any(len(each) > steps for each in self.logged.values()):
            raise ValueError("its trials or logs do not match its steps")
        if sum(self.emitted_per_step) != max(tokens - 1, 0) or (self.pieces and len(self.pieces) != tokens):
            raise ValueError("its steps or pieces do not add up to its tokens")
        return self


class Counts(_Record):
    model_config = ConfigDict(extra="allow")

    turns: int
    steps: int
    emitted: int
    proposed: int
    accepted: int
    new_tokens: int
    identical_turns: int | None = None
    failed_turns: int = 0


class Category(_Record):
    acceptance_length: float | None = None
    speedup: float | None = None
    intervals: dict[str, Interval | None] = {}
    counts: Counts


class Depth(_Record):
    depth: int
    rate: float | None
    conditional_rate: float | None


class Position(_Record):
    first: int
    last: int
    acceptance_length: float
    interval: Interval | None


class Calibration(_Record):
    trials: int
    draft_probability: float
    right: float


class Diagnosis(_Record):
    steps: int
    rejections: int
    wider: dict[str, float]
    deeper: float
    calibration: list[Calibration]


class Divergence(_Record):
    id: str | int
    turn: int
    position: int
    kind: str


class Fault(_Record):
    id: str | int
    turn: int
    position: int
    part: Literal["verifier", "ops", "rerun", "target"]
    cause: Literal["input", "cache", "attention", "recurrence", "timed"] | None = None


class Check(_Record):
    """The fields with defaults are absent from the results of earlier releases, which compared no ops."""

    turns: int
    tokens: int
    largest_error: float | None
    rounding: float
    faults: list[Fault]
    tolerance: float | None = None
    witnessed_turns: int = 0
    attention_calls: int = 0
    recurrent_calls: int = 0
    largest_op_ulps: float | None = None
    graph_turns: int = 0
    overlap_turns: int = 0
    unsteady_turns: int = 0
    unrepeated_turns: int = 0


class Round(_Record):
    new_tokens: int | None = None
    seconds: float | None = None
    baseline_new_tokens: int | None = None
    baseline_seconds: float | None = None
    category: str | None = None


class Training(_Record):
    history: list[dict[str, float | None]] = []


class Results(_Record):
    """results.json"""

    config: dict[str, Any]
    environment: dict[str, Any]
    mode: str = "live"
    fidelity: Literal["identical", "lossless", "unproven", "lossy"]
    metrics: dict[str, float | None]
    intervals: dict[str, Interval | None]
    counts: Counts
    by_depth: list[Depth] = []
    by_category: dict[str, Category] = {}
    by_task: dict[str, Category] = {}
    by_position: list[Position] = []
    looping_turns: int = 0
    without_loops: Category | None = None
    diagnosis: Diagnosis | None = None
    seconds: dict[str, dict[str, float | None] | None] | None = None
    treatment: dict[str, Side] = {}
    rounds: list[Round] | None = None
    divergences: list[Divergence] = []
    check: Check | None = None
    training: Training | None = None
    findings: list[Annotated[Finding, BeforeValidator(TypeAdapter(Finding).validate_python)]] = []
    notes: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _with_findings(cls, record: Any) -> Any:
        """Results from before there were findings have that one as a note, beside speed-ups that mean nothing."""
        if not isinstance(record, dict) or "findings" in record or not isinstance(record.get("notes"), list):
            return record
        if _INTERPRETED_NOTE in record["notes"]:
            return without_speedups(record) | {"findings": [INTERPRETED]}
        return record

    @property
    def settings(self) -> dict[str, Any]:
        return dict(flattened(self.config))

    @property
    def task_metrics(self) -> list[str]:
        return task_metrics(self.metrics)

    @property
    def replayed(self) -> bool:
        return self.mode == "replay"

    @property
    def against_speedup(self) -> list[Finding]:
        """Why the run gives no speed-up, whatever it timed."""
        return against_speedup(self.findings)

    @property
    def has_true_speeds(self) -> bool:
        return all(finding.invalidates != "speeds" for finding in self.findings)

    @property
    def faults(self) -> int:
        return count_faults(self.model_dump(include={"divergences", "check"}))

    @property
    def standing(self) -> str:
        """The fidelity, unless something worse has to be said."""
        return "NOT LOSSLESS" if self.faults else "failed turns" if self.counts.failed_turns else self.fidelity


def task_metrics(metrics: Mapping[str, Any]) -> list[str]:
    return [name for name in metrics if f"{name}_difference" in metrics and name != "log_likelihood"]


def describe_loops(results: Mapping[str, Any]) -> str:
    """Empty if there are none."""
    if not (count := results.get("looping_turns")):
        return ""
    text = f"{count} of {results['counts']['turns']} turns end in a loop, which flatters a drafter that looks text up."
    rest = results["without_loops"] or {}
    labels = {"acceptance_length": "acceptance length", "speedup": "speed-up"}
    figures = [f"{label} {rest[key]:.2f}" for key, label in labels.items() if rest.get(key) is not None]
    return f"{text} Without them: {', '.join(figures)}." if figures else text


def count_faults(results: Mapping[str, Any]) -> int:
    """The outputs that are not plain decoding's, or that failed the lossless check."""
    faults = [divergence for divergence in results["divergences"] if divergence["kind"] == "fault"]
    faults += (results.get("check") or {}).get("faults", [])
    return len({(fault["id"], fault["turn"]) for fault in faults})


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    results: Results
    rows: list[Row]


def read_run(folder: Path) -> StoredRun:
    summary, outputs = folder / "results.json", folder / "outputs.jsonl"
    results = _parse(Results, _read(summary), str(summary))
    lines = enumerate(_read(outputs).split("\n"), 1)
    rows = [_parse(Row, line, f"{outputs}, line {number},") for number, line in lines if line.strip()]
    found = {
        "turns": len(rows),
        "steps": sum(len(row.emitted_per_step) for row in rows),
        "emitted": sum(sum(row.emitted_per_step) for row in rows),
        "accepted": sum(sum(row.accepted_per_step) for row in rows),
        "proposed": sum(sum(row.proposed_per_step) for row in rows),
    }
    for name, count in found.items():
        if count != (expected := getattr(results.counts, name)):
            raise SpecloopError(
                f"{outputs} is cut short or belongs to another run: it has {count} {name}, and results.json {expected}"
            )
    return StoredRun(folder, results, rows)


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys, as on the command line. A part's class goes under the part's own name."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}.")
        elif key == "_target_" and prefix:
            yield prefix[:-1], str(value).removeprefix("specloop.") if value else None
        else:
            yield f"{prefix}{key}", value


def printable(value: object, width: int | None = None) -> str:
    """Control characters are spelled out, and the middle is cut to fit `width`. Other values are written as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    if width is None or len(text) <= width:
        return text
    return f"{text[: width // 2]}…{text[-((width - 1) // 2) :]}"


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SpecloopError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise SpecloopError(f"{path} is not UTF-8: {error}") from error


_R = TypeVar("_R", bound=_Record)


def _parse(kind: type[_R], text: str, place: str) -> _R:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SpecloopError(f"{place} is damaged: {error}") from error
    version = record.get("format") if isinstance(record, dict) else None
    if version != _READABLE_FORMAT:
        found = "no format" if version is None else f"format {version!r}"
        raise SpecloopError(f"{place} has {found}, and this release of specloop reads format {_READABLE_FORMAT}")
    try:
        return kind.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        raise SpecloopError(
            f"{place} is damaged: {'.'.join(map(str, first['loc'])) or 'row'}: {first['msg']}"
        ) from error
