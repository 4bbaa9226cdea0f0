"""Boolean masks on a GPU whose values the host knows too.

`values[mask]` waits for the GPU, to learn how many rows it selects. With the mask's host copy, nothing has to wait.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from specloop.compat.torch import version_of

_host_copies: Any = WeakIdKeyDictionary()  # by mask: its version when it was uploaded, and its values then


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Host values on `device`, without waiting for it. Pinned `values` must not be written to afterwards."""
    if device.type != "cuda":
        return values.to(device)
    return values.pin_memory().to(device, non_blocking=True)


def integers(values: Sequence[int], like: Tensor) -> Tensor:
    """Host values as int64, on the device of the int64 tensor `like`."""
    if values and like.is_cpu:  # several times quicker than `new_tensor`
        return torch.frombuffer(array("q", values), dtype=torch.int64)
    return like.new_tensor(values)


@torch.inference_mode(False)  # an inference tensor has no version
def upload_mask(mask: Tensor, device: torch.device) -> Tensor:
    """A host mask on `device`, which `on_host` can read without waiting."""
    if device.type == "cpu":
        return mask
    uploaded = upload(mask, device)
    _host_copies[uploaded] = version_of(uploaded), mask.clone()
    return uploaded


def on_host(mask: Tensor) -> Tensor:
    """`mask.cpu()`, to read only. It waits unless `upload_mask` made the mask, and nothing has written to it since."""
    if mask in _host_copies:
        version, values = _host_copies[mask]
        if version == version_of(mask):
            return values
    return mask.cpu()


def select(values: Tensor, mask: Tensor) -> Tensor:
    """`values[mask]`, for a mask on either device."""
    if values.device.type == "cpu":
        return values[mask]
    return values[upload(on_host(mask).nonzero(), values.device).unbind(1)]
