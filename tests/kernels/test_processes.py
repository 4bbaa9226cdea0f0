"""Checks that need a fresh process: compiling for GPUs, import orders, and life without Triton."""

import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys
import textwrap

import pytest

import specloop_kernels
from specloop_kernels.backend import HAS_TRITON
from tests.kernels.inputs import ROOT

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")


def python(*args, **variables):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | variables
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), env.get("PYTHONPATH")]))
    result = subprocess.run([sys.executable, *args], env=env, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def kernels_in_package():
    """Every Triton function that no other one calls. Those that are called compile with their callers."""
    names = [module.name for module in pkgutil.walk_packages(specloop_kernels.__path__, "specloop_kernels.")]
    members = [member for name in names for member in vars(importlib.import_module(name)).values()]
    sources = {member.fn.__name__: member.src for member in members if type(member).__name__ == "JITFunction"}
    called = {
        callee for name, src in sources.items() for callee in re.findall(r"(?<![\w.])(\w+)\(", src) if callee != name
    }
    return set(sources) - called


def compiled(arguments):
    """The variants that `offline` builds. None may spill, or exceed its architecture's memory."""
    variants = [json.loads(line) for line in python("-m", "tests.kernels.offline", *arguments.split()).splitlines()]
    assert [variant for variant in variants if not variant["fits"]] == []
    return variants


# Each architecture gets the typical size, and the other sizes take turns.
SLOW_COMPILES = ["80 --sizes typical float64", "86 --sizes typical huge", "89 --sizes typical one"]
SLOW_COMPILES += ["90 --sizes huge odd", "100 --sizes typical", "120 --sizes typical odd"]


@needs_triton
@pytest.mark.parametrize("arguments", ["90", *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW_COMPILES)])
def test_every_kernel_compiles_without_spills(arguments):
    kernels = {variant["kernel"] for variant in compiled(arguments)}
    assert kernels == kernels_in_package(), "add the new op to calls.every_op"


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["86 --attention", "90 --attention", "80 89 100 120 --attention largest"])
def test_attention_compiles_well_at_real_shapes(arguments):
    """Every shape under each of the two plans, and the largest tiles on the other architectures."""
    halves = [each for each in compiled(arguments) if "merge" not in each["kernel"] and "fp32" not in each["shape"]]
    assert {each["kernel"] for each in halves} == {"_attention_kernel", "_prefill_kernel"}
    assert [each for each in halves if not (each["mma"] and each["pipelined"])] == []


INTERPRET = """
import torch
from tests.kernels.calls import every_op

def interpret():
    call = every_op("cpu")["verify_match"]
    torch.testing.assert_close(call(backend="triton"), call(backend="torch"))
"""


@needs_triton
@pytest.mark.parametrize(
    "imports",
    [
        "import triton.language, specloop_kernels",
        "import specloop_kernels, triton.language",
        pytest.param("from transformers import LlamaForCausalLM; import specloop_kernels", marks=pytest.mark.slow),
        pytest.param("import specloop_kernels; from transformers import LlamaForCausalLM", marks=pytest.mark.slow),
    ],
)
@pytest.mark.sample(1)
def test_interpreting_and_compiling_share_a_process(imports, tmp_path):
    script = """
    from tests.kernels.offline import compile_calls

    interpret()
    assert compile_calls(90, [every_op("cpu")["choose_tokens"]])
    interpret()
    """
    python("-c", imports + INTERPRET + textwrap.dedent(script), TRITON_CACHE_DIR=str(tmp_path))


@needs_triton
@pytest.mark.slow
def test_a_user_may_still_set_triton_interpret():
    python("-c", INTERPRET + "interpret()", TRITON_INTERPRET="1")


@needs_triton
def test_the_interpreter_leaves_triton_untouched():
    import triton
    import triton.language as tl

    from tests.kernels.calls import every_op

    def state():
        return [dict(vars(owner)) for owner in (tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction)]

    before = state()
    every_op("cpu")["verify_match"](backend="triton")
    for old, new in zip(before, state(), strict=True):
        assert [name for name in old if old[name] is not new[name]] == []


def test_without_triton():
    script = """
    import sys

    sys.modules["triton"] = None
    import pytest
    import specloop_kernels
    from tests.kernels.calls import every_op

    assert specloop_kernels.resolve_backend("auto", "cuda") == "torch"
    for call in every_op("cpu").values():
        call()
        with pytest.raises(ImportError, match="needs the triton package"):
            call(backend="triton")
    """
    python("-c", textwrap.dedent(script))


@needs_triton
@pytest.mark.slow
def test_scans_compile_at_real_shapes():
    assert {"_scan_kernel", "_convolution_kernel"} < {each["kernel"] for each in compiled("90 --recurrent")}


LENGTHS = """
import torch
from tests.kernels.calls import every_op, prefill_call, recurrent_calls
from tests.kernels.offline import compile_calls

ops = [every_op("cpu", batch=1, nodes=8, vocab=64, context=n, dtype=torch.float32) for n in (1001, 1024, 2050)]
follow_length = ("ngram", "compact", "apply_pen", "pooled_tree", "prefill")
calls = [call for each in ops for name, call in each.items() if name.startswith(follow_length)]
first = [binary.name for binary in compile_calls(90, calls[: len(calls) // 3])]
shape = dict(heads=4, groups=1, sizes=(32, 32), context=7, dtype=torch.float32)
calls += [prefill_call("cpu", batch=batch, nodes=tokens, **shape) for batch, tokens in [(1, 1), (16, 16), (3, 777)]]
for tokens in (1, 16, 777):
    chunks = recurrent_calls("cpu", batch=1, nodes=tokens, dtype=torch.float32)
    calls += [call for name, call in chunks.items() if name.startswith("prefill")]
names = [binary.name for binary in compile_calls(90, calls)]
assert names == first and len(first) >= 5, (names, first)
"""


@needs_triton
def test_a_longer_text_compiles_nothing_new():
    python("-c", LENGTHS)
