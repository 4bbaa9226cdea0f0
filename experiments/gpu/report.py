"""The sections' findings as Markdown and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from experiments.gpu.findings import Goal, Row, Section, write_whole

FORMAT = 2
Device = Literal["gpu", "simulated", "cpu"]

_CAVEATS = {
    "gpu": "",
    "simulated": "SIMULATED on a CPU, so no time here is a GPU's. ",
    "cpu": "ON A CPU, so no time here is a GPU's. ",
}
_STEP_SECTIONS = ("decoding", "batches", "long", "experts", "fp8")
_STEP_COLUMNS = ("case", "plain, ms", "Eagle3, ms", "Eagle3 ÷ plain", "eager steps: plain, Eagle3")


@dataclass
class Report:
    size: str
    device: Device
    sections: dict[str, Section] = field(default_factory=dict)

    @property
    def machine(self) -> str:
        return next((section.machine for section in self.sections.values() if section.machine), "Unknown machine")

    def goals(self) -> list[dict[str, Any]]:
        """A goal is judged only at the size that it was set for, and on a real GPU."""
        figures = {name: value for section in self.sections.values() for name, value in section.figures.items()}
        is_judged = self.device == "gpu" and self.size == "8b"
        entries = []
        for goal in Goal:
            measured = figures.get(goal.name)
            met = goal.is_met(measured) if is_judged and measured is not None else None
            wanted = f"{goal.relation} {goal.bound:,}"
            entries.append({"name": goal.description, "wanted": wanted, "measured": measured, "met": met})
        return entries

    def describe(self, name: str) -> str:
        section = self.sections[name]
        lines = [f"## {name}: {section.status}", section.reason]
        if section.title:
            lines.append(f"{_CAVEATS[self.device]}{section.title}.")
        if section.execution:
            lines.append(f"`target.execution`: {section.execution}")
        return _paragraphs([*lines, _table(section.rows)])

    def summary(self) -> str:
        executions: dict[str, list[str]] = {}
        for name, section in self.sections.items():
            if section.execution:
                executions.setdefault(section.execution, []).append(name)
        steps = [
            {column: row[column] for column in _STEP_COLUMNS}
            for name in _STEP_SECTIONS
            for row in self.sections.get(name, Section()).rows
        ]
        goals = [
            {
                "figure": goal["name"],
                "goal for size 8b on an H100": goal["wanted"],
                {"gpu": "measured", "simulated": "simulated", "cpu": "on a CPU"}[self.device]: goal["measured"],
                "met": {None: "–", True: "yes", False: "NO"}[goal["met"]],
            }
            for goal in self.goals()
        ]
        unfinished = [
            f"- {name} {section.status}: {section.reason}"
            for name, section in self.sections.items()
            if section.status != "done"
        ]
        return _paragraphs(
            [
                "## Summary",
                f"{_CAVEATS[self.device]}{self.machine}. Size {self.size}, on random weights.",
                *(f"`target.execution` in {', '.join(names)}: {text}" for text, names in executions.items()),
                _table(steps),
                _table(self.sections.get("arrivals", Section()).rows),
                _table(goals),
                "\n".join(unfinished),
            ]
        )

    def save(self, path: Path) -> None:
        """As JSON, and beside that as Markdown."""
        results = {
            "format": FORMAT,
            "device": self.device,
            "machine": self.machine,
            "size": self.size,
            "sections": {name: asdict(section) for name, section in self.sections.items()},
            "goals": self.goals(),
            "unfinished": {name: section.reason for name, section in self.sections.items() if section.went_wrong},
        }
        write_whole(path, json.dumps(results, indent=1, ensure_ascii=False))
        write_whole(path.with_suffix(".md"), _paragraphs([self.summary(), *map(self.describe, self.sections)]) + "\n")


def _paragraphs(texts: Sequence[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _table(rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(map(_cell, row.values())) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "not measured" if value is None else str(value).replace("|", "\\|")
