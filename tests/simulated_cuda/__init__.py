"""A simulated CUDA device: CPU tensors that report `cuda:0`, held to CUDA's rules. See docs/maintainers/testing.md.

In a test, ask for the `simulated_gpu` fixture. A marker passes it settings, and is enough by itself:

    @pytest.mark.simulated_gpu(memory=2**26, capability=(8, 9))
    def test_steps_are_replayed(simulated_gpu):
        engine = Engine(tiny_target(device="cuda"))
        engine.generate(prompts)
        counts = simulated_gpu.reset_counts()
        engine.generate(prompts)
        assert counts.replays and not counts.captures and not counts.variants

Anywhere else, `with simulated_cuda(memory=2**26) as gpu: ...`, which also covers the threads that start inside it.
For a command, `python -m tests.simulated_cuda [--memory GIB] [--capability 8.9] MODULE [ARGUMENTS]`.

`gpu.counts` is a `Counts`. `gpu.memory` has `used`, `peak` and `total` in bytes, and `total` may be set at any time.
What CUDA refuses raises CUDA's error. What CUDA would silently get wrong raises `DeviceFault`, or gives NaN and -1.
Do not move a cached model, such as `tiny_target()`'s, to the device: `Module.cuda` works in place.
"""

from .device import Counts, Gpu
from .state import DeviceFault
from .switch import simulated_cuda
from .tape import taping

__all__ = ["Counts", "DeviceFault", "Gpu", "simulated_cuda", "taping"]
