"""Runs a module on the simulated device, as `python -m` does, and then prints the device's counters."""

import argparse
import runpy
import sys

from . import simulated_cuda

parser = argparse.ArgumentParser(prog="python -m tests.simulated_cuda", description=__doc__)
parser.add_argument("--memory", type=float, default=4.0, metavar="GIB", help="default: %(default)s")
parser.add_argument("--capability", type=float, default=9.0, help="default: %(default)s")
parser.add_argument("--kernels", choices=["twins", "interpreted"], default="twins")
parser.add_argument("module")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()

sys.argv = [options.module, *options.arguments]
with simulated_cuda(int(options.memory * 2**30), divmod(round(10 * options.capability), 10), options.kernels) as gpu:
    try:
        runpy.run_module(options.module, run_name="__main__", alter_sys=True)
    finally:
        counts = gpu.counts
        print(
            f"{gpu.properties.name}: {counts.captures} captures, {counts.replays} replays, {counts.variants} Triton "
            f"variants, {counts.launches} launches and {counts.ops} ops outside graphs, {counts.waits} waits, "
            f"{gpu.memory.peak / 2**20:.1f} MiB at the peak",
            file=sys.stderr,
        )
