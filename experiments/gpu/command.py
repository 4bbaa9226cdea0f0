"""Measures the engine's speed goals on a Llama with dummy weights. It needs no download.

Without a GPU it runs the same code at a small size, and says what it could not measure.
"""

import argparse
import gc
import json
import time
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from experiments.common import describe_machine, print_table
from experiments.gpu.attention import measure_attention, measure_prefill
from experiments.gpu.bench import SIZES, Bench, Goal, Section
from experiments.gpu.decoding import DEPTH, measure_compiled, measure_decoding
from experiments.gpu.ops import measure_ops
from experiments.gpu.recurrent import measure_recurrent
from experiments.gpu.verification import measure_verification
from specloop_kernels.backend import HAS_TRITON

FORMAT = 1
# Those with goals come first, in case time runs out.
SECTIONS: dict[str, Callable[[Bench], Section]] = {
    "verification": measure_verification,
    "attention": measure_attention,
    "prefill": measure_prefill,
    "decoding": measure_decoding,
    "compiled": measure_compiled,
    "ops": measure_ops,
    "recurrent": measure_recurrent,
}


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    options = _parse(on_gpu=device.type == "cuda")
    deadline = time.monotonic() + 60 * options.minutes
    bench = Bench(SIZES[options.size], device, options.repeats, options.accepted)
    results: dict[str, Any] = {
        "format": FORMAT,
        "machine": f"{describe_machine(device)}, triton {version('triton')}",
        "size": {"name": options.size, **bench.size._asdict()},
        "repeats": options.repeats,
        "bandwidth_bytes_per_second": bench.bandwidth,
        "sections": {},
        "goals": [],
        "unfinished": {},
    }
    goals: list[Goal] = []
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name in options.sections:
        if time.monotonic() > deadline:
            results["unfinished"][name] = f"not begun within {options.minutes:g} minutes"
        elif isinstance(section := _measure(name, bench), str):
            results["unfinished"][name] = section
        else:
            rows = [map(_cell, row.values()) for row in section.rows]
            print_table(section.title, device, list(section.rows[0]), [list(row) for row in rows])
            results["sections"][name] = {"title": section.title, "rows": section.rows}
            results["goals"] += [goal._asdict() | {"met": goal.met} for goal in section.goals]
            goals += section.goals
        options.output.write_text(json.dumps(results, indent=1, ensure_ascii=False), encoding="utf-8")
    _print_goals(goals, bench, options.size)
    print(f"\nWrote {options.output}")
    if results["unfinished"]:
        raise SystemExit("\n".join(f"Section {name}: {why}" for name, why in results["unfinished"].items()))


def _parse(*, on_gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.gpu", description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="8b" if on_gpu else "small")
    usual = [name for name in SECTIONS if on_gpu or name != "compiled"]
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=usual, help="on a CPU, all but compiled")
    parser.add_argument("--repeats", type=int, default=20, help="replays of each kernel")
    parser.add_argument("--accepted", type=int, choices=range(DEPTH + 1), default=2, help="draft tokens in each step")
    parser.add_argument("--minutes", type=float, default=7, help="no section begins after this long")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu.json"))
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not HAS_TRITON:
        parser.error("Triton is not installed")
    return options


def _measure(name: str, bench: Bench) -> Section | str:
    """The section, or why it failed: time on a GPU is too scarce to let one failure lose the rest."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    try:
        return SECTIONS[name](bench)
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return "not measured" if value is None else value


def _print_goals(goals: list[Goal], bench: Bench, size: str) -> None:
    rows = [
        [
            goal.name,
            f"{'at most' if goal.at_most else 'at least'} {goal.bound:g}",
            _cell(goal.measured),
            {None: "–", True: "yes", False: "NO"}[goal.met],
        ]
        for goal in goals
    ]
    basis = (
        f"Bandwidth is {bench.bandwidth / 1e12:.2f} TB/s, as measured here" if bench.bandwidth else "There is no GPU"
    )
    title = f"Goals, which are set for size 8b on an H100; this is size {size}. {basis}"
    if rows:
        print_table(title, bench.device, ["goal", "wanted", "measured", "met"], rows)
