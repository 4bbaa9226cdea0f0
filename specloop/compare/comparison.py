"""Runs side by side, best first, each against one reference, with the caveats of each difference."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from specloop import released
from specloop.compare import RANKINGS
from specloop.compare.names import differing, drafter_name, is_plain, method_names, with_flag
from specloop.compare.paired import compare_length, compare_speed, prompts_of
from specloop.compare.provenance import unexplained
from specloop.compare.runs import find_runs, names_of
from specloop.errors import SpecloopError, require_choice
from specloop.evaluation import other_tools
from specloop.evaluation.findings import FLATTERING, in_brief
from specloop.evaluation.intervals import Estimate
from specloop.evaluation.results import Results, flattened
from specloop.findings import Finding
from specloop.reporting.check_text import gaps
from specloop.reporting.stored import StoredRun, printable
from specloop.reporting.verdicts import lossless

_UNUSED_WHEN_GREEDY = ("sampling.seed", "sampling.top_k", "sampling.top_p", "sampling.min_p")
_UNLESS_RECORDED = {"environment.quantization": "none", "environment.kv_dtype": "unrounded"}

# The keys that make up each condition, and what follows if it differs.
_CONDITIONS = {
    "another target": (
        "environment.target environment.dtype environment.quantization environment.kv_dtype target.load_format",
        "so the text differs",
    ),
    "other sampling": ("sampling.", "so the text differs"),
    "other limits": ("data.max_new_tokens", "and acceptance changes along an answer"),
    "another machine or software": (
        "environment.device environment.cpu_count environment.threads environment.backend environment.versions. "
        "environment.matmul environment.execution environment.graphs environment.overlap",
        "so speeds are not like for like",
    ),
    "another load": (
        "engine.batch_size engine.max_num_tokens engine.prefix_cache eval.arrival_rate eval.unmixed parallel.",
        "so the baselines differ",
    ),
    "another policy": ("policy engine.max_concurrency", "and length counts the steps that drafted less or nothing"),
    "other online training": ("train.online", "and a drafter that learns depends on the prompts' number and order"),
    "another mode": ("eval.mode", "and only a live run has a measured speed"),
}
_OF_THE_METHOD = {"another policy", "other online training"}  # these leave the baseline as it is


@dataclass(frozen=True)
class Entry:
    name: str  # its folder's
    method: str  # its drafter, and the settings that tell it from other runs of that drafter
    label: str  # the method, with the folder too if another run has the same method
    run: StoredRun
    is_reference: bool
    fidelity: str
    settings: dict[str, Any]  # those that differ between the runs
    figures: dict[str, Estimate]
    withheld: str  # why it has no speed-up, in brief; empty if nothing invalidates it
    findings: list[Finding]
    null_reasons: dict[str, str]  # why a figure of another tool is null

    @property
    def flag(self) -> str:
        return flag_of([self.run])

    @property
    def flagged_label(self) -> str:
        return with_flag(self.label, self.flag)

    @property
    def flattered(self) -> str:
        """Why its figures are too high, in brief; empty if nothing says so."""
        return in_brief(finding for finding in self.findings if finding.code in FLATTERING)


@dataclass(frozen=True)
class Comparison:
    entries: list[Entry]
    settings: list[str]
    ranked_by: str
    warnings: list[str]
    has_chosen_reference: bool

    @property
    def has_plain_run(self) -> bool:
        return any(is_plain(entry.run.results.settings) for entry in self.entries)

    @property
    def figures(self) -> list[str]:
        """Those that some run has."""
        keys = self.entries[0].figures
        return [key for key in keys if any(entry.figures[key].value is not None for entry in self.entries)]

    @property
    def columns(self) -> list[str]:
        """specloop's own figures, and the speed-up if there is a reason to show in its place."""
        shown = [key for key in self.figures if key not in other_tools.LABELS]
        if any(entry.withheld for entry in self.entries):
            shown.append("speedup")
        return [key for key in self.entries[0].figures if key in shown]


def compare(paths: Sequence[str], *, reference: str | None = None, by: str | None = None) -> Comparison:
    runs, warnings = find_runs(paths)
    base = runs[0] if reference is None else _reference(reference, runs)
    if not any(run is base for run in runs):
        runs.insert(0, base)
    names, keys = names_of(runs), differing([run.results.settings for run in runs])
    metrics = list(dict.fromkeys(name for run in runs for name in run.results.task_metrics))
    methods = method_names([run.results.settings for run in runs])
    entries = []
    for name, method, run in zip(names, methods, runs, strict=True):
        label = method if methods.count(method) == 1 else f"{method} (run {printable(name)})"
        entries.append(_entry(name, method, label, run, base, keys, metrics))
    if by is None:
        drafting = [entry for entry in entries if not is_plain(entry.run.results.settings)] or entries
        timed = all(entry.figures["speedup"].value is not None for entry in drafting)
        by = "speedup" if timed else "acceptance_length"
    require_choice("--by", by, RANKINGS)
    if by != "acceptance_length" and all(entry.figures[by].value is None for entry in entries):
        reasons = in_brief(finding for run in runs for finding in run.results.against_speedup)
        cause = f" ({reasons})" if reasons else ""
        raise SpecloopError(f"no run has a measured {by}{cause}; rank by acceptance_length")
    entries.sort(key=lambda entry: -(entry.figures[by].value or 0))
    return Comparison(entries, keys, by, warnings + caveats(runs, names, base), reference is not None)


def _reference(given: str, runs: list[StoredRun]) -> StoredRun:
    names = names_of(runs)
    if given in names:
        return runs[names.index(given)]
    methods = method_names([run.results.settings for run in runs])
    if methods.count(given) == 1:
        return runs[methods.index(given)]
    try:
        found, _ = find_runs([given])
    except SpecloopError as error:
        raise SpecloopError(f"--reference must be a run's folder or one of {', '.join(names)}: {error}") from error
    if len(found) > 1:
        raise SpecloopError(f"--reference must be one run, and {given} holds {len(found)}")
    return next((run for run in runs if run.folder.samefile(found[0].folder)), found[0])


def _entry(
    name: str,
    method: str,
    label: str,
    run: StoredRun,
    reference: StoredRun,
    keys: Sequence[str],
    metrics: Sequence[str],
) -> Entry:
    results, settings = run.results, run.results.settings
    figures = {
        "acceptance_length": _own(results, "acceptance_length"),
        "length_difference": Estimate() if run is reference else compare_length(run, reference),
        "speedup": _own(results, "speedup"),
        "speedup_ratio": Estimate() if run is reference else compare_speed(run, reference),
        "tokens_per_second": _own(results, "tokens_per_second") if results.has_true_speeds else Estimate(),
        "log_likelihood_difference": _own(results, "log_likelihood_difference"),
        **{key: _own(results, key) for name in metrics for key in (name, f"{name}_difference")},
        **{key: _own(results, key) for key in other_tools.LABELS},
    }
    own = {key: settings[key] for key in keys if key in settings}
    withheld = in_brief(results.against_speedup)
    return Entry(
        name,
        method,
        label,
        run,
        run is reference,
        results.standing,
        own,
        figures,
        withheld,
        results.findings,
        results.null_reasons,
    )


def _own(results: Results, key: str) -> Estimate:
    return Estimate(results.metrics.get(key), *(results.intervals.get(key) or ()))


def flag_of(runs: Sequence[StoredRun]) -> str:
    """Why these runs' method cannot be called the best. Empty if it is lossless, and nothing flatters it."""
    standings = {run.results.standing for run in runs}
    if any(lossless(run.results).word == "Partly shown" for run in runs):
        standings.add("partly shown")
    worst_first = ("NOT LOSSLESS", "failed turns", "lossy", "unproven", "not checked", "partly shown")
    worst = next((flag for flag in worst_first if flag in standings), "")
    flattered = in_brief(finding for run in runs for finding in run.results.findings if finding.code in FLATTERING)
    return ", ".join(filter(None, [worst, flattered]))


def why_speedup_is_moot(runs: Sequence[StoredRun]) -> str:
    """The first reason that any of these runs has. Empty if none has one."""
    return next(filter(None, (run.results.why_speedup_is_moot for run in runs)), "")


def are_like_for_like(runs: Sequence[StoredRun]) -> bool:
    """Whether plain decoding had the same work in each run, so that the highest speed-up is the highest speed."""
    first = runs[0]
    return all(
        prompts_of(run).keys() == prompts_of(first).keys() and set(_changed_conditions(run, first)) <= _OF_THE_METHOD
        for run in runs[1:]
    )


def caveats(
    runs: Sequence[StoredRun], names: Sequence[str], reference: StoredRun, meant: Sequence[str] = ()
) -> list[str]:
    """Each once, after the names of the runs that it applies to. Differences in the keys `meant` are none."""
    affected = defaultdict(list)
    for name, run in zip(names, runs, strict=True):
        if name.isdigit():  # a sweep's job, whose number says nothing
            name = f"{name} ({drafter_name(run.results.settings)})"
        for caveat in (*_of_run(run), *_against(run, reference, meant)):
            affected[caveat].append(name)
    return [f"{'Runs' if len(of) > 1 else 'Run'} {', '.join(of)}: {caveat}" for caveat, of in affected.items()]


def _of_run(run: StoredRun) -> Iterator[str]:
    results = run.results
    codes = {finding.code for finding in results.findings}
    if results.fidelity == "lossy" and "lossy" not in codes:
        yield "a lossy verifier, which gains length by changing the output."
    if results.fidelity == "unproven" and "unproven" not in codes:
        yield "an unproven verifier, and a biased rule looks faster."
    if results.faults:
        yield "NOT LOSSLESS, since outputs fail the check, or differ by more than rounding explains."
    if results.check is not None:
        yield from gaps(results.check)
    if results.counts.failed_turns and "failed_turn" not in codes:
        yield "turns that ended with an error."
    for finding in results.findings:
        yield f"no speed-up. {finding.message}" if finding.invalidates else finding.message


def _against(run: StoredRun, reference: StoredRun, meant: Sequence[str]) -> Iterator[str]:
    ours, theirs = prompts_of(run).keys(), prompts_of(reference).keys()
    if not ours & theirs:
        yield "other prompts than the reference's, or other tokens for them, so no difference is given."
    elif ours != theirs:
        yield (
            f"other prompts than the reference's ({len(ours)} against {len(theirs)}). The difference in length is over "
            f"the {len(ours & theirs)} that they share, and speeds are not compared."
        )
    elif len(run.rows) != len(reference.rows):
        yield f"other turns of the same prompts ({len(run.rows)} against the reference's {len(reference.rows)})."
    own, _ = unexplained([run, reference], differing([run.results.settings, reference.results.settings]))
    if changed := [name for name in own if name in run.results.digests and name in reference.results.digests]:
        yield f"other {' and '.join(changed)} than the reference's, under the same settings."
    for condition, changes in _changed_conditions(run, reference, meant).items():
        yield f"{condition} than the reference's ({changes}), {_CONDITIONS[condition][1]}."


def _changed_conditions(run: StoredRun, reference: StoredRun, meant: Sequence[str] = ()) -> dict[str, str]:
    """For each of `_CONDITIONS` that differs, its keys and their two values."""
    a, b = {key: value for key, value in _facts(run).items() if key not in meant}, _facts(reference)
    changed = {}
    for condition, (prefixes, _) in _CONDITIONS.items():
        keys = [key for key in a if key.startswith(tuple(prefixes.split())) and key in b and a[key] != b[key]]
        if keys:
            changed[condition] = "; ".join(f"{key} {printable(a[key])}, not {printable(b[key])}" for key in keys)
    return changed


def _facts(run: StoredRun) -> dict[str, Any]:
    facts = {**_UNLESS_RECORDED, **run.results.settings, **dict(flattened(run.results.environment, "environment."))}
    facts["eval.mode"] = run.results.mode
    facts["train.online"] = released.setting(facts, "train.online")
    if facts.get("sampling.temperature") == 0:  # these then have no effect
        return {key: value for key, value in facts.items() if key not in _UNUSED_WHEN_GREEDY}
    return facts
