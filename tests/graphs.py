"""A CPU stand-in for CUDA graphs. Like them, it replays recorded ops and kernel launches on the recorded tensors."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from specloop_kernels import runtime
from tests.host_reads import HostRead, no_host_reads


def launch(*args, interpret=runtime._run_interpreted, **constants):
    """The interpreter's own reads and copies are no part of a step."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        interpret(*args, **constants)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []
        self._launches = mock.patch.object(runtime, "_run_interpreted", self._launch)

    def __enter__(self):
        self._launches.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._launches.stop()
        return super().__exit__(*error)

    def _launch(self, *args, **constants):
        self.ops.append((launch, args, constants, launch(*args, **constants)))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.ops.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        for function, args, kwargs, recorded in self.ops:
            for old, new in zip(tensors(recorded), tensors(function(*args, **kwargs)), strict=True):
                if address(old) != address(new):
                    old.copy_(new)

    def signature(self):
        """Each op with its shapes and host values, and the address of each tensor that was there before the tape."""
        made, signature = set(), []
        for function, args, kwargs, result in self.ops:
            described = [
                (leaf.shape, leaf.dtype, None if address(leaf) in made or not leaf.ndim else leaf.data_ptr())
                if isinstance(leaf, torch.Tensor)
                else repr(leaf)  # NaN would differ from itself
                if isinstance(leaf, float)
                else leaf
                for leaf in tree_leaves((args, kwargs))
            ]
            signature.append((function, described))
            made |= set(map(address, tensors(result))) - set(map(address, tensors((args, kwargs))))
        return signature


class TapeCapture:
    def __init__(self, device):
        pass

    def record(self, work):
        try:
            with no_host_reads(), Tape() as tape:
                outputs = work()
        except HostRead as read:
            raise RuntimeError(f"a host read: {read}") from None
        if any("lift_fresh" in str(function) and args[0].ndim for function, args, _, _ in tape.ops):
            raise RuntimeError("a copy from the host")
        return tape.replay, outputs


def tensors(nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def graphed(engine):
    """All of the GPU's ways on a CPU: padded shapes, no reads, graphs and overlap."""
    engine.static = engine.graphs = engine.overlap = True
    engine._buffers.capture = TapeCapture
    return engine
