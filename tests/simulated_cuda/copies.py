"""Non-blocking copies between the device and pinned memory, while the host does not know them to be finished."""

import threading
from typing import NamedTuple

import torch

from .memory import storage_of
from .state import DeviceFault, plain_cpu
from .streams import Moment


class _Copy(NamedTuple):
    moment: Moment
    host: torch.Tensor
    sent: torch.Tensor | None  # an upload's bytes. Comparing them also finds a write through NumPy.


class CopiesInFlight:
    def __init__(self):
        self._uploads, self._downloads = [], []
        self._lock = threading.RLock()

    def add_upload(self, moment, source):
        with self._lock, plain_cpu():
            self._uploads.append(_Copy(moment, source.detach(), _bytes_of(source).clone()))

    def add_download(self, moment, destination):
        with self._lock, plain_cpu():
            # The device may overwrite what it has already read.
            self._uploads = [copy for copy in self._uploads if not _overlap(copy.host, destination)]
            self._downloads.append(_Copy(moment, destination.detach(), None))

    def require_arrived(self, tensor):
        if not self._downloads:
            return
        with plain_cpu():
            if any(_overlap(copy.host, tensor) for copy in self._downloads):
                raise DeviceFault("the host uses the result of a non-blocking copy without having waited for it")

    def finish(self, progress):
        with self._lock, plain_cpu():
            self._downloads = [copy for copy in self._downloads if not progress.includes(copy.moment)]
            done = [copy for copy in self._uploads if progress.includes(copy.moment)]
            self._uploads = [copy for copy in self._uploads if not progress.includes(copy.moment)]
            if not all(torch.equal(_bytes_of(copy.host), copy.sent) for copy in done):
                raise DeviceFault("the host changed pinned memory while a non-blocking copy was reading it")


def _bytes_of(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _overlap(first, second):
    if storage_of(first) is not storage_of(second) or not first.numel() or not second.numel():
        return False
    return first.data_ptr() < _end(second) and second.data_ptr() < _end(first)


def _end(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize
