"""A GPU's first half hour: the GPU tests, the benchmarks and the main job, on models with random weights.

It needs torch, triton, transformers and pytest, and no install or download. Each part has its own process and deadline.
"""

import argparse
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

from experiments.gpu.parts import MOST_MINUTES, PARTS, SECTIONS, USUAL_PARTS
from experiments.gpu.report import Device, Report
from experiments.gpu.sizes import SIZES
from experiments.gpu.supervisor import run_part

SIMULATOR = ["tests.simulated_cuda", "--memory=24"]  # GiB, which the large tests reserve and never touch


def main() -> None:
    options = _parse()
    report = Report(options.size or ("small" if options.simulated else "8b"), _device(options))
    path = options.output if options.output.suffix == ".json" else options.output / "gpu.json"
    log = path.with_suffix(".log")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        log.write_bytes(b"")
    except OSError as error:
        sys.exit(f"Cannot write to {path.parent}: {error}")
    worker = [
        *python_module("experiments.gpu.worker", report.device),
        *(f"--size={report.size}", f"--device={report.device}"),
        *(f"--repeats={options.repeats}", f"--accepted={options.accepted}"),
    ]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for part, sections in _chosen(options).items():
            minutes = options.minutes or PARTS[part].minutes
            print(f"# {part}: {', '.join(sections)}; at most {minutes:g} minutes\n", flush=True)
            for name, section in run_part(worker, sections, 60 * minutes, log):
                report.sections[name] = section
                report.save(path)
                if section.status != "running":
                    print(f"{report.describe(name)}\n", flush=True)
    finally:
        print(f"{report.summary()}\n\nWrote {path}, {path.with_suffix('.md').name} and {log.name}", flush=True)
    if any(section.went_wrong for section in report.sections.values()):
        sys.exit(1)


def python_module(module: str, device: Device) -> list[str]:
    """The command that runs `module` on this kind of device."""
    return [sys.executable, "-m", *SIMULATOR, module] if device == "simulated" else [sys.executable, "-m", module]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all but the last")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=[], help="single sections of the parts")
    parser.add_argument("--size", choices=SIZES, help="8b; 1b suits a card with less than 80 GB")
    parser.add_argument("--simulated", action="store_true", help="rehearse on the tests' simulated CUDA device")
    parser.add_argument("--repeats", type=int, default=20, help="replays of each kernel in each round")
    parser.add_argument("--accepted", type=int, choices=range(5), default=2, help="draft tokens in each step")
    parser.add_argument("--minutes", type=float, help=f"for each part, in place of its own; at most {MOST_MINUTES}")
    parser.add_argument("--output", type=Path, default=Path("runs"), help="a folder, or the JSON file in it")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.minutes is not None and not 0 < options.minutes <= MOST_MINUTES:
        parser.error(f"--minutes must be above 0, and at most {MOST_MINUTES}")
    if options.simulated and options.size not in (None, "small"):
        parser.error("the simulated device runs --size small alone")
    return options


def _device(options: argparse.Namespace) -> Device:
    if missing := [name for name in ("torch", "triton", "transformers") if find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {' and '.join(missing)}.")
    if options.simulated:
        return "simulated"
    import torch  # late, so that a mistyped option does not wait for it

    if torch.cuda.is_available():
        return "gpu"
    if options.size != "small":
        sys.exit(
            f"There is no GPU: torch {torch.__version__} sees no CUDA device, so nothing was measured. "
            "--simulated rehearses every part on a CPU."
        )
    return "cpu"


def _chosen(options: argparse.Namespace) -> dict[str, list[str]]:
    """The sections to run, by part."""
    whole = options.parts if options.parts or options.sections else USUAL_PARTS
    chosen = {name: list(PARTS[name].sections) for name in whole}
    for name, part in PARTS.items():
        if named := [section for section in part.sections if section in options.sections]:
            chosen.setdefault(name, named)
    return chosen
