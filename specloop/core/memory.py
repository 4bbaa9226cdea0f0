"""How much a device can still hold."""

import ctypes
import mmap
import sys
from contextlib import suppress
from pathlib import Path

import torch

from specloop.errors import SpecloopError

_ALWAYS_FITS = 2**26  # bytes; below this, asking would cost more than allocating
_CONTROL_GROUP = Path("/sys/fs/cgroup/memory.max")


def free_memory(device: torch.device) -> int:
    """The device's free memory, in bytes.

    Linux overcommits host memory and then kills the process silently, so check before allocating.
    """
    if device.type == "meta":  # its tensors take no memory
        return sys.maxsize
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free, resident = _host_memory()
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        free = min(free, int(_CONTROL_GROUP.read_text()) - resident)
    return free


def _host_memory() -> tuple[int, int]:
    """The bytes that are available, and those that this process holds."""
    try:
        import psutil
    except ImportError:  # the GPU tests and benchmark run from a checkout that is not installed, on Linux
        return _proc_bytes("/proc/meminfo", "MemAvailable:"), _proc_bytes("/proc/self/status", "VmRSS:")
    return psutil.virtual_memory().available, psutil.Process().memory_info().rss


def _proc_bytes(path: str, label: str) -> int:
    words = Path(path).read_text().split()
    return 1024 * int(words[words.index(label) + 1])


def zero_lazily(values: torch.Tensor) -> None:
    """Zero a contiguous tensor. On Linux a CPU's whole pages are given back, and cost nothing until they are used."""
    data = values.view(-1).view(torch.uint8)
    head = -data.data_ptr() % mmap.PAGESIZE
    whole = (len(data) - head) // mmap.PAGESIZE * mmap.PAGESIZE
    if values.is_cpu and sys.platform == "linux" and whole > 0:
        start, size = ctypes.c_void_p(data.data_ptr() + head), ctypes.c_size_t(whole)
        if ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED) == 0:
            data[:head] = 0
            data[head + whole :] = 0
            return
    data.zero_()


def require_memory(size: int, device: torch.device, what: str, remedy: str, *, held: int = 0) -> None:
    """Refuse an allocation of `size` bytes that would not fit. `held` bytes would be freed to make room for it."""
    if size > _ALWAYS_FITS and size > (free := free_memory(device) + held):
        raise SpecloopError(f"{what} needs {size / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free; {remedy}")
