"""The process in which a part's sections run. `supervisor.run_part` starts it."""

import argparse
import gc
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from experiments.gpu.findings import Findings, record_sections
from experiments.gpu.sizes import SIZES
from experiments.gpu.supervisor import obey_supervisor

# Imported at first use, so that an import which fails loses only the sections that need it.
MEASURES = {
    "tests": "suites:run_gpu_tests",
    "decoding": "decoding:measure_decoding",
    "verification": "verification:measure_verification",
    "attention": "attention:measure_attention",
    "prefill": "attention:measure_prefill",
    "ops": "ops:measure_ops",
    "recurrent": "recurrent:measure_recurrent",
    "profile": "step_profile:measure_profile",
    "load": "checks:check_load",
    "batches": "decoding:measure_batches",
    "training": "training:measure_training",
    "lossless": "checks:count_false_alarms",
    "arrivals": "decoding:measure_arrivals",
    "long": "decoding:measure_long",
    "experts": "decoding:measure_experts",
    "fp8": "decoding:measure_fp8",
    "sanitizer": "suites:run_sanitizer",
    "large": "suites:run_large_tests",
    "job": "job:run_job",
    "compiled": "decoding:measure_compiled",
}


def main() -> None:
    obey_supervisor()
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", choices=SIZES, required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--repeats", type=int, required=True)
    parser.add_argument("--accepted", type=int, required=True)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("sections", nargs="+", choices=MEASURES)
    options = parser.parse_args()

    import torch  # after `obey_supervisor`, since this takes seconds

    from experiments.gpu.bench import Bench

    bench = Bench(SIZES[options.size], options.device, options.repeats, options.accepted, options.scratch)

    def measure(name: str) -> Findings:
        gc.collect()
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        return resolve_name(f"experiments.gpu.{MEASURES[name]}")(bench)

    record_sections({name: partial(measure, name) for name in options.sections}, options.scratch, bench.machine)


if __name__ == "__main__":
    main()
