"""What is timed and what is not, on an invented clock."""

from contextlib import nullcontext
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


def test_compiling_a_kernel_is_start_up(clock, monkeypatch):
    class Kernel:
        def __init__(self):
            self.device_caches = {0: ({},)}

        def __getitem__(self, grid):
            clock.now += 1 if grid in self.device_caches[0][0] else 100
            self.device_caches[0][0][grid] = None
            return lambda *arguments: None

    monkeypatch.setattr(runtime, "time", clock)
    monkeypatch.setattr(runtime, "compile_seconds", 0.0)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    watch, kernel, tensor = stopwatch.Stopwatch(torch.device("cpu")), Kernel(), torch.zeros(1)
    with watch.phase("prompt"):
        runtime._run_compiled(kernel, (1,), tensor)
        with watch.paused():
            runtime._run_compiled(kernel, (2,), tensor)
        runtime._run_compiled(kernel, (1,), tensor)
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
