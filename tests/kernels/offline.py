"""Compile, without a GPU, exactly what the ops would launch on one.

    python -m tests.kernels.offline 90 [--all]

prints a JSON line for each compiled variant. It replaces Triton's driver, so it needs a process of its own.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from specloop_kernels import runtime
from tests.kernels.calls import every_op

TYPICAL = {"nodes": 8, "vocab": 151_936, "context": 4096, "dtype": torch.bfloat16}
# Triton specialises on integers that are 1 or multiples of 16, so the odd sizes compile to different code.
OTHERS = [
    {"nodes": 256, "vocab": 262_144, "context": 131_072, "dtype": torch.float32},
    {"nodes": 65, "vocab": 50_257, "context": 1001, "dtype": torch.float16},
    {"nodes": 33, "vocab": 50_257, "context": 1001, "dtype": torch.float64},
    {"nodes": 1, "vocab": 1, "context": 1, "dtype": torch.float32},
]


class Driver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_calls(arch, calls):
    """The distinct kernels that `calls` launch, specialised by Triton's own launch path."""
    compiled = {}

    def warm_up(kernel, grid, *args, **constants):
        binary = kernel.run(*args, grid=grid, warmup=True, **constants)
        compiled[binary.hash] = binary

    triton.runtime.driver.set_active(Driver(arch))
    with mock.patch.multiple(runtime, is_interpreted=lambda device: False, _run_compiled=warm_up):
        for call in calls:
            call(backend="triton")
    return list(compiled.values())


def resources(binary):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path], text=True)
    found = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    spilled = found["STACK"] + found["LOCAL"]
    return {"kernel": binary.name, "registers": found["REG"], "spilled": spilled, "shared": binary.metadata.shared}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("arch", type=int)
    parser.add_argument("--all", action="store_true", help="every dtype and the extreme sizes")
    options = parser.parse_args()
    for size in [TYPICAL, *OTHERS] if options.all else [TYPICAL]:
        for binary in compile_calls(options.arch, every_op("cpu", batch=1, **size).values()):
            print(json.dumps(resources(binary) | {"dtype": str(size["dtype"]), "nodes": size["nodes"]}))
