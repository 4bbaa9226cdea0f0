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


@needs_triton
@pytest.mark.parametrize(
    "args", ["90", *(pytest.param(f"{arch} --all", marks=pytest.mark.slow) for arch in (80, 90, 100))]
)
def test_every_kernel_compiles_without_spills(args):
    variants = [json.loads(line) for line in python("-m", "tests.kernels.offline", *args.split()).splitlines()]
    assert {variant["kernel"] for variant in variants} == kernels_in_package(), "add the new op to calls.every_op"
    assert [variant for variant in variants if variant["spilled"] or variant["shared"] > shared_limit(variant)] == []


def shared_limit(variant, arch=80):
    """The most that one program may have: 99 KB on the small GPUs since sm_80, and 227 KB on sm_90 and sm_100."""
    return 1024 * (48 if variant["kernel"] != "_attention_kernel" else 99 if arch == 80 else 227)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90, 100])
def test_attention_compiles_well_at_real_shapes(arch):
    lines = python("-m", "tests.kernels.offline", str(arch), "--attention").splitlines()
    variants = [json.loads(line) for line in lines]
    assert [each for each in variants if each["spilled"] or each["shared"] > shared_limit(each, arch)] == []
    halves = [each for each in variants if each["kernel"] == "_attention_kernel" and "fp32" not in each["shape"]]
    assert len(halves) >= 16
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


LENGTHS = """
import torch
from tests.kernels.calls import every_op
from tests.kernels.offline import compile_calls

ops = [every_op("cpu", batch=1, nodes=8, vocab=64, context=n, dtype=torch.float32) for n in (1001, 1024, 2050)]
follow_length = ("ngram", "compact", "apply_pen", "tree_attention")
calls = [call for each in ops for name, call in each.items() if name.startswith(follow_length)]
names = [binary.name for binary in compile_calls(90, calls)]
first = [binary.name for binary in compile_calls(90, calls[: len(calls) // 3])]
assert names == first and len(first) >= 5, (names, first)
"""


@needs_triton
def test_a_longer_text_compiles_nothing_new():
    python("-c", LENGTHS)
