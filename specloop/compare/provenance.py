"""What shapes a run's figures and is not in its config: the prompts, files' contents, weights, machine and software."""

from collections import defaultdict
from collections.abc import Sequence

from specloop.evaluation.results import flattened
from specloop.reporting.stored import StoredRun, printable
from specloop.storage import digest

_UNRECORDED = "unrecorded"
_WITHOUT_EFFECT = ("environment.platform", "environment.cpu_count")  # the device and the threads are what counts
_OF_KERNELS = "target.device engine.backend engine.graphs engine.overlap"
_OF_TARGET = "target target. engine.backend parallel."
# The settings that each fact follows from. A final dot stands for a whole group.
_SOURCES = {
    "prompts": "data. target.name target.revision eval.count_repeats",
    "drafter weights": "drafter drafter. target. train.online",
    "target weights": "target target.",
    # Runs from Python record these.
    **{
        f"{part} {fact}": f"{part} {part}."
        for part in ("drafter", "tree", "verifier", "policy")
        for fact in ("code", "arguments")
    },
    "environment.device": "target.device",
    "environment.threads": "parallel.",
    "environment.parallel": "parallel.",
    **dict.fromkeys(("environment.backend", "environment.graphs", "environment.overlap"), _OF_KERNELS),
    **dict.fromkeys(("environment.target", "environment.dtype", "environment.quantization"), _OF_TARGET),
    **dict.fromkeys(("environment.matmul", "environment.execution", "environment.kv_dtype"), _OF_TARGET),
}


def provenance(run: StoredRun) -> dict[str, str]:
    """Each fact by its name, as text."""
    results = run.results
    asked = [(row.prompt_ids, row.repeat) for row in run.rows if row.turn == 0]  # later turns hold sampled answers
    references = [row.reference for row in run.rows if row.reference is not None]
    environment = flattened(results.environment, "environment.")
    return {
        "prompts": digest(results.prompts_fingerprint, asked, references)[:8],
        **{name: value[:8] for name, value in results.digests.items()},
        **{name: printable(value) for name, value in environment if name not in _WITHOUT_EFFECT},
    }


def unexplained(runs: Sequence[StoredRun], differing: Sequence[str]) -> list[dict[str, str]]:
    """For each run, the facts in which the runs differ though the settings behind them agree.

    `differing` are the settings in which the runs differ.
    """
    facts, settings = list(map(provenance, runs)), [run.results.settings for run in runs]
    names = []
    for name in dict.fromkeys(name for own in facts for name in own):
        sources = [key for key in differing if _follows_from(name, key)]
        values = defaultdict(set)
        for own, config in zip(facts, settings, strict=True):
            values[printable([config.get(key) for key in sources])].add(own.get(name))
        if any(len(found) > 1 for found in values.values()):
            names.append(name)
    return [{name: own.get(name, _UNRECORDED) for name in names} for own in facts]


def _follows_from(fact: str, key: str) -> bool:
    """A fact that `_SOURCES` lacks follows from no setting but the one whose files it covers."""
    sources = next((keys.split() for name, keys in _SOURCES.items() if fact.startswith(name)), [])
    groups = tuple(source for source in sources if source.endswith("."))
    return fact == f"{key} contents" or key in sources or key.startswith(groups)
