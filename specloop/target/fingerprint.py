"""Which model a target runs."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from specloop.errors import SpecloopError
from specloop.storage import digest
from specloop.target.packed import unpacked
from specloop.target.target import Target

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def weights_digest(tensors: Mapping[str, Tensor]) -> str:
    """Sums of the bits, by row and by column: any ordinary edit shows, at the cost of reading the weights twice."""
    total = hashlib.sha256()
    for name, tensor in tensors.items():
        bits = (
            torch.atleast_2d(unpacked(tensor).detach())
            .flatten(0, -2)
            .contiguous()
            .view(_INTEGERS[tensor.element_size()])
        )
        total.update(f"{name} {tensor.shape} {tensor.dtype}".encode())
        for rows in bits.split(4096):
            total.update(torch.cat([rows.sum(0), rows.sum(1)]).cpu().numpy().tobytes())
    return total.hexdigest()[:24]


def require_unedited(target: Target) -> None:
    """Its answers would be filed under weights that did not give them, for every later job to find."""
    if target._edited:
        raise SpecloopError(
            f"the weights of {target.name} changed after its Target was made; make a new Target, and a new rollout"
        )


def target_digest(target: Target) -> str:
    """By content, so that a moved folder hits and an edited one misses."""
    config = target.held_model.config.to_dict()
    config = {key: value for key, value in config.items() if key[0] != "_" and key != "transformers_version"}
    return digest(
        config, target.eos_ids, target.device.type, weights_digest(target.held_model.state_dict(keep_vars=True))
    )
