"""A description of the device's work. Where two runs have equal tapes, one CUDA graph could serve both."""

import weakref
from contextlib import contextmanager

import torch

from .memory import on_device, storage_of
from .state import plain_cpu, replace_each


class Tape:
    """entries  each op and launch, with its layouts, its host values, and the address of each older tensor."""

    def __init__(self):
        self.entries = []
        self._new = weakref.WeakSet()

    def note_new(self, storage):
        self._new.add(storage)

    def add(self, name, args, kwargs):
        with plain_cpu():
            described = replace_each(torch.Tensor, self._describe, (args, kwargs))
        self.entries.append(f"{name}{described}")  # as text, since NaN would differ from itself

    def _describe(self, tensor):
        if not on_device(tensor):
            return tensor.tolist()
        address = "new" if storage_of(tensor) in self._new else tensor.data_ptr()
        return tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), address


@contextmanager
def taping(gpu):
    """Yields the entries of a tape of all that the device is given meanwhile, outside replays."""
    gpu.tape = tape = Tape()
    try:
        yield tape.entries
    finally:
        gpu.tape = None
