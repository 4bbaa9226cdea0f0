"""The head of a report: what was run, on which data, and where."""

from collections.abc import Mapping
from typing import Any

from specloop.evaluation.results import GIVEN_IN_PYTHON, Results
from specloop.reporting.check_text import counted
from specloop.reporting.stored import StoredRun, printable

_UNSET: tuple[object, ...] = (None, "auto", [], {})
_NEUTRAL_SAMPLING = {
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "ignore_eos": False,
}
_VALUE_WIDTH = 80


def title(results: Results) -> str:
    settings = results.settings
    drafter = settings.get("drafter.fn") or settings.get("drafter") or "No drafter"
    method = settings.get("method") or str(drafter).rpartition(":")[2]  # a user's code is named as file.py:name
    return f"{method} on {results.environment.get('target')}"


def facts(run: StoredRun) -> dict[str, str]:
    """A line for each part that the run's config or environment names."""
    config, environment = run.results.config, run.results.environment
    lines = {"Data": _data(run)}
    for part in ("drafter", "tree", "verifier", "policy"):
        if _is_part(config.get(part)):
            lines[part.capitalize()] = _as_call(config[part])
    lines["Decoding"] = _decoding(run.results.settings)
    machine = [printable(environment[key]) for key in ("device", "dtype", "quantization") if environment.get(key)]
    lines["Machine"] = ", ".join(machine)
    return {label: line for label, line in lines.items() if line}


def _data(run: StoredRun) -> str:
    settings, counts = run.results.settings, run.results.counts
    prompts = sum(row.turn == 0 for row in run.rows)
    source = counted(prompts, "prompt")
    if settings.get("data.path") == GIVEN_IN_PYTHON:
        source += " given in Python"
    elif "data.path" in settings:
        source += f" from {printable(settings['data.path'] or 'the bundled set', _VALUE_WIDTH)}"
    if categories := settings.get("data.categories"):
        source += f" (categories={printable(categories, _VALUE_WIDTH)})"
    phrases = [source]
    if counts.turns != prompts:
        phrases.append(counted(counts.turns, "turn"))
    phrases.append(counted(counts.new_tokens, "new token"))
    return ", ".join(phrases)


def _decoding(settings: Mapping[str, Any]) -> str:
    phrases = []
    if (temperature := settings.get("sampling.temperature")) is not None:
        phrases.append(f"temperature {temperature}" if temperature else "greedy")
    for key, neutral in _NEUTRAL_SAMPLING.items():
        if (value := settings.get(f"sampling.{key}")) not in (None, neutral):
            phrases.append(f"{key} {printable(value)}")
    for key, form in (("engine.batch_size", "batch size {}"), ("data.max_new_tokens", "up to {} new tokens per turn")):
        if settings.get(key) not in _UNSET:
            phrases.append(form.format(settings[key]))
    return ", ".join(phrases)


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value.get("_target_"))


def _as_call(value: Any) -> str:
    """A part's config as `Chain(depth=4)`, without the arguments that are null, empty or auto."""
    if not _is_part(value):
        return printable(value, _VALUE_WIDTH)
    name = printable(str(value["_target_"]).removeprefix("specloop."), _VALUE_WIDTH)
    given = {key: each for key, each in value.items() if key != "_target_" and each not in _UNSET}
    arguments = ", ".join(f"{printable(key)}={_as_call(each)}" for key, each in given.items())
    return f"{name}({arguments})" if arguments else name
