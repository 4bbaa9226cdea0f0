"""What a section finds, and how a worker hands that over as it goes."""

import json
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Literal, NamedTuple


class Goal(Enum):
    """A figure of the final table, and its bound for size 8b on an H100."""

    FAILED_TESTS = "GPU tests that fail", "at most", 0
    PLAIN_SHARE = "plain decoding's share of the weight-bandwidth limit", "at least", 0.8
    STEP_RATIO = "an Eagle3 step of depth 4 ÷ a plain step", "at most", 1.3
    TRAINING = "training tokens/s", "at least", 40_000
    FALSE_ALARMS = "false alarms of the lossless check", "at most", 0
    GREEDY_SHARE = "greedy verification's share of bandwidth", "at least", 0.7
    SAMPLED_SHARE = "sampled verification's share of bandwidth", "at least", 0.7
    SAMPLED_GAIN = "sampled verification: torch twin ÷ Triton", "at least", 5
    ATTENTION_GAIN = "masked SDPA ÷ tree attention, at the worst shape", "at least", 2

    def __init__(self, description: str, relation: str, bound: float) -> None:
        self.description, self.relation, self.bound = description, relation, bound

    def is_met(self, measured: float) -> bool:
        return measured <= self.bound if self.relation == "at most" else measured >= self.bound


class Title(NamedTuple):
    """The heading of a section's table. `execution` is `target.execution`, if the section has a target."""

    text: str
    execution: str = ""


class Figure(NamedTuple):
    goal: Goal
    measured: float | None


class Rows(NamedTuple):
    """All of a table's rows, in place of those so far."""

    rows: list[dict[str, Any]]


Row = dict[str, Any]  # a cell of None was not measured
Findings = Iterator[Title | Row | Rows | Figure]


class Unavailable(Exception):
    """This machine lacks something that the section needs. That is no failure."""


@dataclass
class Section:
    """All that one section has found so far. `reason` says why it was skipped, failed or was stopped."""

    status: Literal["running", "done", "skipped", "failed", "stopped"] = "running"
    reason: str = ""
    machine: str = ""
    title: str = ""
    execution: str = ""
    rows: list[Row] = field(default_factory=list)
    figures: dict[str, float | None] = field(default_factory=dict)

    @property
    def went_wrong(self) -> bool:
        return self.status in ("failed", "stopped")

    def add(self, finding: Title | Row | Rows | Figure) -> None:
        if isinstance(finding, Title):
            self.title, self.execution = finding
        elif isinstance(finding, Figure):
            self.figures[finding.goal.name] = finding.measured
        elif isinstance(finding, Rows):
            self.rows = finding.rows
        else:
            self.rows.append(finding)

    def end(self, status: Literal["done", "skipped", "failed", "stopped"], reason: str = "") -> None:
        self.status, self.reason = status, reason


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old text or the new, even if the writer is killed."""
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)


def read_section(folder: Path, name: str) -> Section:
    path = folder / f"{name}.json"
    return Section(**json.loads(path.read_bytes())) if path.exists() else Section()


def record_sections(sections: Mapping[str, Callable[[], Findings]], folder: Path, machine: str) -> None:
    """Run them in order, up to the first failure: after a CUDA error, only a new process can use the GPU."""
    for name, measure in sections.items():
        print(f"\n=== {name} ===", flush=True)
        section, path = Section(machine=machine), folder / f"{name}.json"
        try:
            for finding in measure():
                section.add(finding)
                write_whole(path, json.dumps(asdict(section)))
            section.end("done")
        except Unavailable as reason:
            section.end("skipped", str(reason))
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            section.end("failed", f"{type(error).__name__}: {first_line}")
        write_whole(path, json.dumps(asdict(section)))
        if section.went_wrong:
            return
