"""Why a difference between runs may not mean what it seems to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from specloop.compare.pairing import prompts_of
from specloop.reporting.stored import StoredRun, flattened
from specloop.reporting.text import printable

_UNUSED_WHEN_GREEDY = ("sampling.seed", "sampling.top_k", "sampling.top_p", "sampling.min_p")

# The keys that make up each condition, and what follows if it differs.
_CONDITIONS = {
    "another target": ("environment.target environment.dtype target.load_format", "so the text differs"),
    "other sampling": ("sampling.", "so the text differs"),
    "other limits": ("data.max_new_tokens", "and acceptance changes along an answer"),
    "another machine or software": (
        "environment.device environment.cpu_count environment.threads environment.backend environment.versions. "
        "environment.matmul environment.execution environment.graphs environment.overlap",
        "so speeds are not like for like",
    ),
    "another load": (
        "engine.batch_size engine.max_num_tokens eval.arrival_rate parallel.",
        "so the baselines differ",
    ),
    "another policy": ("policy engine.max_concurrency", "and length counts the steps that drafted less or nothing"),
    "another mode": ("eval.mode", "and a replay has no measured speed"),
}


def caveats(runs: Sequence[StoredRun], names: Sequence[str], reference: StoredRun) -> list[str]:
    """Each once, after the names of the runs that it applies to."""
    affected = defaultdict(list)
    for name, run in zip(names, runs, strict=True):
        for caveat in (*_of_run(run), *_against(run, reference)):
            affected[caveat].append(name)
    return [f"{'Runs' if len(of) > 1 else 'Run'} {', '.join(of)}: {caveat}" for caveat, of in affected.items()]


def _of_run(run: StoredRun) -> Iterator[str]:
    results = run.results
    if results.fidelity == "lossy":
        yield "a lossy verifier, which gains length by changing the output."
    if results.fidelity == "unproven":
        yield "an unproven verifier, and a biased rule looks faster."
    if results.faults:
        yield "NOT LOSSLESS, since outputs leave plain decoding by more than rounding explains."
    if results.counts.failed_turns:
        yield "turns that ended with an error."
    if results.interpreted:
        yield "kernels in Triton's interpreter, so the speeds mean nothing."


def _against(run: StoredRun, reference: StoredRun) -> Iterator[str]:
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
    a, b = _facts(run), _facts(reference)
    for condition, (prefixes, consequence) in _CONDITIONS.items():
        keys = [key for key in a if key.startswith(tuple(prefixes.split())) and key in b and a[key] != b[key]]
        if keys:
            changes = "; ".join(f"{key} {printable(a[key], 40)}, not {printable(b[key], 40)}" for key in keys)
            yield f"{condition} than the reference's ({changes}), {consequence}."


def _facts(run: StoredRun) -> dict[str, Any]:
    facts = {**run.results.settings, **dict(flattened(run.results.environment, "environment."))}
    facts["eval.mode"] = run.results.mode
    if facts.get("sampling.temperature") == 0:  # these then have no effect
        return {key: value for key, value in facts.items() if key not in _UNUSED_WHEN_GREEDY}
    return facts
