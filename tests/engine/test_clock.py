"""What is timed and what is not, on an invented clock."""

from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from specloop import Engine, NGram
from specloop.engine import stopwatch
from specloop.engine.step import Stepper
from specloop_kernels import runtime
from tests.engine.parts import Scripted, prompts, target
from tests.models import static


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(stopwatch, "time", clock)
    return clock


def fill(out):
    pass


def test_compiling_a_kernel_is_start_up(clock, monkeypatch):
    """Triton's own launcher and cache of variants, over a driver and a compiler that only move the clock."""
    compiler = pytest.importorskip("triton.compiler")
    from triton.backends.compiler import GPUTarget

    def taking(seconds, result=None):
        return lambda *_, **__: (setattr(clock, "now", clock.now + seconds), result)[1]

    compiled = SimpleNamespace(run=taking(1), launch_metadata=taking(0), function=None, packed_metadata=None)
    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 0)
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    monkeypatch.setattr(import_module("triton.runtime.jit"), "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(compiler, "compile", taking(99, compiled))
    monkeypatch.setattr(runtime, "time", clock)
    monkeypatch.setattr(runtime, "compile_seconds", 0.0)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    watch, kernel = stopwatch.Stopwatch(torch.device("cpu")), runtime.jit(fill)
    with watch.phase("prompt"):
        runtime._run_compiled(kernel, (1,), torch.zeros(1))
        with watch.paused():
            runtime._run_compiled(kernel, (1,), torch.zeros(1).half())
        runtime._run_compiled(kernel, (2,), torch.zeros(1))
    seconds = watch.stop()
    assert (seconds["prompt"], seconds["other"], watch.paused_seconds) == (1, 0, 200)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_policy_is_told_each_steps_own_time(clock, monkeypatch, overlap):
    step, policy = Stepper.step, Scripted([2, 0, 0])

    def costly(self, sequences, shape, rows, chunks=(), **options):
        clock.now += 30 if chunks else 5 if shape else 1
        return step(self, sequences, shape, rows, chunks, **options)

    monkeypatch.setattr(Stepper, "step", costly)
    engine = static(Engine(target(), drafter=NGram(), policy=policy, batch_size=2, overlap=overlap))
    engine.generate(prompts(), max_new_tokens=12)
    timed = {(report.shape is not None, report.seconds) for report in policy.reports if report.seconds is not None}
    assert timed == {(True, 5), (False, 1)}
