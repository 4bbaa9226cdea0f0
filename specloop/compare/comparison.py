"""Runs side by side, best first, each against one reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from specloop.compare.caveats import caveats
from specloop.compare.pairing import compare_length, compare_speed
from specloop.compare.runs import find_runs, names_of
from specloop.errors import SpecloopError, require_choice
from specloop.evaluation.intervals import Estimate
from specloop.reporting.stored import Results, StoredRun
from specloop.reporting.text import printable

RANKINGS = ("speedup", "acceptance_length", "tokens_per_second")
_WITHOUT_EFFECT = ("logger", "cache_dir")


@dataclass(frozen=True)
class Entry:
    name: str
    is_reference: bool
    fidelity: str
    settings: dict[str, Any]  # those that differ between the runs
    figures: dict[str, Estimate]


@dataclass(frozen=True)
class Comparison:
    entries: list[Entry]
    settings: list[str]
    ranked_by: str
    warnings: list[str]

    @property
    def figures(self) -> list[str]:
        """Those that some run has."""
        keys = self.entries[0].figures
        return [key for key in keys if any(entry.figures[key].value is not None for entry in self.entries)]


def compare(paths: Sequence[str], *, reference: str | None = None, by: str | None = None) -> Comparison:
    runs, warnings = find_runs(paths)
    base = runs[0] if reference is None else _reference(reference, runs)
    if not any(run is base for run in runs):
        runs.insert(0, base)
    names, keys = names_of(runs), _differing([run.results.settings for run in runs])
    entries = [_entry(name, run, base, keys) for name, run in zip(names, runs, strict=True)]
    if by is None:
        timed = all(entry.figures["speedup"].value is not None for entry in entries)
        by = "speedup" if timed else "acceptance_length"
    require_choice("--by", by, RANKINGS)
    if by != "acceptance_length" and all(entry.figures[by].value is None for entry in entries):
        raise SpecloopError(f"no run has a measured {by}; rank by acceptance_length")
    entries.sort(key=lambda entry: -(entry.figures[by].value or 0))
    return Comparison(entries, keys, by, warnings + caveats(runs, names, base))


def _reference(given: str, runs: list[StoredRun]) -> StoredRun:
    names = names_of(runs)
    if given in names:
        return runs[names.index(given)]
    try:
        found, _ = find_runs([given])
    except SpecloopError as error:
        raise SpecloopError(f"--reference must be a run's folder or one of {', '.join(names)}: {error}") from error
    if len(found) > 1:
        raise SpecloopError(f"--reference must be one run, and {given} holds {len(found)}")
    return next((run for run in runs if run.folder.samefile(found[0].folder)), found[0])


def _entry(name: str, run: StoredRun, reference: StoredRun, keys: Sequence[str]) -> Entry:
    results, settings = run.results, run.results.settings
    figures = {
        "acceptance_length": _own(results, "acceptance_length"),
        "length_difference": Estimate() if run is reference else compare_length(run, reference),
        "speedup": Estimate() if results.interpreted else _own(results, "speedup"),
        "speedup_ratio": Estimate() if run is reference else compare_speed(run, reference),
        "tokens_per_second": Estimate() if results.interpreted else _own(results, "tokens_per_second"),
        "log_likelihood_difference": _own(results, "log_likelihood_difference"),
    }
    fidelity = "NOT LOSSLESS" if results.faults else "failed turns" if results.counts.failed_turns else results.fidelity
    return Entry(name, run is reference, fidelity, {key: settings[key] for key in keys if key in settings}, figures)


def _own(results: Results, key: str) -> Estimate:
    return Estimate(results.metrics.get(key), *(results.intervals.get(key) or ()))


def _differing(configs: Sequence[dict[str, Any]]) -> list[str]:
    """An option that only one kind of part has is no difference of its own: the part's name already says it."""

    def differs(key: str) -> bool:
        part = key.split(".")[0]
        kinds = [config.get(part) for config in configs if key in config]
        values = [config.get(key) for config in configs if key in config or part == key or config.get(part) in kinds]
        return any(value != values[0] for value in values)

    keys = dict.fromkeys(key for config in configs for key in config)
    parts = list(dict.fromkeys(key.split(".")[0] for key in keys))
    found = [key for key in keys if key.split(".")[0] not in _WITHOUT_EFFECT and differs(key)]
    return sorted(found, key=lambda key: parts.index(key.split(".")[0]))


def label(entry: Entry) -> str:
    settings = " ".join(f"{key}={printable(value, 24)}" for key, value in entry.settings.items())
    flag = "" if entry.fidelity in ("identical", "lossless") else f" [{entry.fidelity}]"
    return f"{printable(entry.name, 30)}{flag}{': ' if settings else ''}{settings}"
