"""What to tell a user whose speed-up's interval includes 1: whether the machine was busy, and what would settle it."""

from collections import Counter

from specloop.data import load_prompts
from specloop.evaluation.intervals import units_to_settle
from specloop.evaluation.machine_load import describe
from specloop.evaluation.results import GIVEN_IN_PYTHON, Results

MOST_PROMPTS = 2000  # a difference that needs more is too small to matter


def advice(results: Results, speedup: float, interval: list[float]) -> str:
    load = results.machine_load
    machine = "The machine's load was not measured." if load is None else describe(load)
    prompts = _prompts(results)
    rounds = max(len(results.rounds or ()) or prompts, 2)
    needed = units_to_settle(speedup, interval, rounds, most=MOST_PROMPTS * rounds // prompts)
    if needed is None:
        settling = f"If {speedup:.2f}× holds, even {max(MOST_PROMPTS, prompts):,} prompts would not settle it."
    else:
        count = _rounded_up(needed * prompts / rounds)
        settling = f"If {speedup:.2f}× holds, about {count:,} prompts would settle it{_how(results, prompts, count)}."
    quieter = " A quiet machine may need fewer." if needed and load is not None and load.busy else ""
    return f"{machine} {settling}{quieter}"


def _prompts(results: Results) -> int:
    first_turns = results.by_turn.get("1")
    return max((first_turns or results).counts.turns, 1)


def _rounded_up(count: float) -> int:
    """The estimate is rough, and should look it."""
    step = 10 if count <= 100 else 50 if count <= 500 else 100
    return int(-(-count // step) * step)


def _how(results: Results, prompts: int, needed: int) -> str:
    settings = results.settings
    if settings.get("data.path", GIVEN_IN_PYTHON) == GIVEN_IN_PYTHON:
        return ""
    if settings["data.path"] is not None:
        if settings.get("data.limit") == prompts:
            return f": set data.limit={needed}, if your data has that many"
        return ": add prompts to the data of data.path"
    sizes = Counter(prompt.category for prompt in load_prompts())
    chosen = settings.get("data.categories") or list(sizes)
    bundled = sum(sizes[name] for name in ([chosen] if isinstance(chosen, str) else chosen))
    if needed <= bundled:
        return f": set data.limit={needed}"
    return f". The {bundled} bundled prompts are too few: set data.path to your own"
