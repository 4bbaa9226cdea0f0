"""Compile, without a GPU, exactly what the ops would launch on one.

    python -m tests.kernels.offline 80 90 [--all | --sizes typical odd] [--attention [largest]] [--recurrent]

prints a JSON line for each compiled variant. It replaces Triton's driver, so it needs a process of its own.
"""

import argparse
import json
import re
import subprocess
import tempfile
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from specloop_kernels import runtime
from specloop_kernels.attention import plan
from tests.kernels.calls import every_op, pooled_attention_call, prefill_call, recurrent_calls

# The most bytes that one program may have, by compute capability.
SHARED_MEMORY = {arch: 1024 * size for arch, size in {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()}
TENSOR_MEMORY = 512  # columns, on sm_100
# Triton specialises on integers that are 1 or multiples of 16, so the odd sizes compile to different code.
SIZES = {
    "typical": {"nodes": 8, "vocab": 151_936, "context": 4096, "dtype": torch.bfloat16},
    "huge": {"nodes": 256, "vocab": 262_144, "context": 131_072, "dtype": torch.float32},
    "odd": {"nodes": 65, "vocab": 50_257, "context": 1001, "dtype": torch.float16},
    "float64": {"nodes": 33, "vocab": 50_257, "context": 1001, "dtype": torch.float64},
    "one": {"nodes": 1, "vocab": 1, "context": 1, "dtype": torch.float32},
}
SMOLLM2 = {"heads": 9, "groups": 3, "sizes": (64, 64)}
GEMMA2 = {"heads": 16, "groups": 8, "sizes": (256, 256), "softcap": 50.0, "window": 4096}
DEEPSEEK = {"heads": 128, "groups": 128, "sizes": (192, 128)}
GPT_OSS = {"heads": 64, "groups": 8, "sizes": (64, 64), "window": 128, "sinks": torch.zeros(64, dtype=torch.bfloat16)}
# The defaults are Llama 8B at batch 1. Between them, the node counts give every size of tile.
ATTENTION = {
    **{f"Llama 8B, {nodes} nodes": {"nodes": nodes} for nodes in (1, 5, 16, 256)},
    "Llama 8B, batch 64": {"nodes": 32, "batch": 64},
    "Llama 8B, batch 512": {"nodes": 1, "batch": 512},
    "Llama 4": {"nodes": 32, "heads": 40, "chunk": 8192},
    "a head": {"nodes": 16, "first": 1, "window": 2048, "causal": True},
    **{f"SmolLM2, {nodes} nodes": SMOLLM2 | {"nodes": nodes} for nodes in (5, 64)},
    **{f"Gemma 2, {nodes} nodes": GEMMA2 | {"nodes": nodes} for nodes in (5, 16, 64)},
    **{f"DeepSeek, {nodes} nodes": DEEPSEEK | {"nodes": nodes} for nodes in (4, 64)},
    "DeepSeek, unsplit": DEEPSEEK | {"nodes": 256},
    "gpt-oss": GPT_OSS | {"nodes": 16},
    "Phi-3": {"nodes": 8, "groups": 32, "sizes": (96, 96), "dtype": torch.float16},
    "Llama 8B, fp32": {"nodes": 8, "dtype": torch.float32},
}
# Prefill's tiles follow from the model alone.
PREFILL = {
    "Llama 8B, prefill": {},
    "Llama 4, prefill": {"heads": 40, "chunk": 8192},
    "a head, prefill": {"first": 1, "window": 2048},
    "SmolLM2, prefill": SMOLLM2,
    "Gemma 2, prefill": GEMMA2,
    "DeepSeek, prefill": DEEPSEEK,
    "gpt-oss, prefill": GPT_OSS,
    "Phi-3, prefill": {"groups": 32, "sizes": (96, 96), "dtype": torch.float16},
    "Llama 8B, fp32, prefill": {"dtype": torch.float32},
}
RECURRENT = {
    "Qwen3.5": {"heads": 32, "groups": 16, "sizes": (128, 128), "channels": 8192},
    "Nemotron-H": {"heads": 128, "groups": 8, "sizes": (128, 64), "channels": 10240},
    "Falcon-H1": {"heads": 24, "groups": 1, "sizes": (256, 128), "channels": 3584},
}
# Those that need the most registers and shared memory.
LARGEST = ("Llama 4", "Gemma 2, 64 nodes", "Llama 4, prefill", "Gemma 2, prefill")


class Driver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch  # Triton keeps one target for each device

    def get_current_stream(self, device):
        return 0


def compile_calls(arch, calls):
    """The distinct kernels that `calls` launch, specialised by Triton's own launch path."""
    compiled = {}

    def warm_up(kernel, grid, *args, **constants):
        binary = kernel.run(*args, grid=grid, warmup=True, **constants)
        compiled[binary.hash] = binary

    triton.runtime.driver.set_active(Driver(arch))
    properties = SimpleNamespace(
        multi_processor_count=132, major=arch // 10, minor=arch % 10, shared_memory_per_block_optin=SHARED_MEMORY[arch]
    )
    plan.hardware.cache_clear()
    with (
        mock.patch.multiple(runtime, is_interpreted=lambda device: False, _run_compiled=warm_up),
        mock.patch.object(torch.cuda, "get_device_properties", lambda device: properties),
    ):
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
    memory = {"shared": binary.metadata.shared, "tensor_memory": binary.metadata.tmem_size or 0}
    return {"kernel": binary.name, "registers": found["REG"], "spilled": spilled, **memory}


def fits(variant):
    within = variant["shared"] <= SHARED_MEMORY[variant["arch"]] and variant["tensor_memory"] <= TENSOR_MEMORY
    return within and not variant["spilled"]


def op_variants(arch, sizes):
    for size in sizes:
        for binary in compile_calls(arch, every_op("cpu", batch=1, **SIZES[size]).values()):
            yield {"arch": arch, "size": size} | resources(binary)


def attention_variants(arch, names):
    for name in names:
        shape = {"batch": 1, "nodes": 16, "context": 64, "dtype": torch.bfloat16} | (ATTENTION | PREFILL)[name]
        call = (prefill_call if name in PREFILL else pooled_attention_call)("cpu", **shape)
        for binary in compile_calls(arch, [call]):
            uses = {"mma": "mma" in binary.asm["ptx"], "pipelined": "cp.async" in binary.asm["ptx"]}
            yield {"arch": arch, "shape": name} | resources(binary) | uses


def recurrent_variants(arch, names):
    for name in names:
        calls = recurrent_calls("cpu", batch=1, nodes=64, dtype=torch.bfloat16, **RECURRENT[name])
        unused = "mamba2" if name == "Qwen3.5" else "delta"
        for binary in compile_calls(arch, [call for op, call in calls.items() if not op.endswith(unused)]):
            yield {"arch": arch, "shape": name} | resources(binary)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("archs", type=int, nargs="+", choices=SHARED_MEMORY)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, help="every op at these sizes; typical by default")
    parser.add_argument("--all", dest="sizes", action="store_const", const=SIZES, help="every op at every size")
    parser.add_argument("--attention", nargs="?", const="all", choices=["all", "largest"], help="real models' shapes")
    parser.add_argument("--recurrent", action="store_const", const=RECURRENT, default=[], help="real hybrids' shapes")
    options = parser.parse_args()
    sizes = options.sizes or ([] if options.attention or options.recurrent else ["typical"])
    shapes = {None: [], "largest": LARGEST, "all": ATTENTION | PREFILL}[options.attention]
    for arch in options.archs:
        shaped = chain(attention_variants(arch, shapes), recurrent_variants(arch, options.recurrent))
        for variant in chain(op_variants(arch, sizes), shaped):
            print(json.dumps(variant | {"fits": fits(variant)}), flush=True)
