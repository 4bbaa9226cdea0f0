"""A loaded head's weights, held only in the form that decoding reads, and the way back to trainable ones."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn

from specloop.compat.torch import parameter_table
from specloop.target.packed import PackedWeight, pack_weights, unpacked


class Compaction:
    """Casts the head's trained weights to `dtype`, in place, and packs the linear layers among `to_pack`.

    A weight that `dtype` rounds, as bf16 does an fp16 checkpoint's, also keeps its exact values in host memory.
    """

    @torch.inference_mode(False)
    def __init__(self, head: nn.Module, dtype: torch.dtype, *, to_pack: list[nn.Module]) -> None:
        self._trained_dtypes = {name: weight.dtype for name, weight in _named(head) if weight.requires_grad}
        self._exact: dict[str, Tensor] = {}
        for name, weight in _named(head):
            if name in self._trained_dtypes and not _holds(dtype, weight):
                narrowest = next(kind for kind in (torch.bfloat16, torch.float16, weight.dtype) if _holds(kind, weight))
                self._exact[name] = weight.detach().to("cpu", narrowest)
        for weight in head.parameters():
            if weight.requires_grad:
                weight.data = weight.detach().to(dtype)
        pack_weights(nn.ModuleList(to_pack))

    def __deepcopy__(self, _memo: object) -> Self:
        """The copy of a head for decoding must not copy the exact values."""
        return self

    def trainable_values(self, name: str, weight: Tensor) -> Tensor:
        """A weight's values from before compaction, unless the weight has been changed since."""
        if name not in self._trained_dtypes:
            return weight
        values = unpacked(weight).detach()
        if name in self._exact and torch.equal((exact := self._exact[name].to(values.device)).to(values.dtype), values):
            values = exact
        return values.to(self._trained_dtypes[name])

    @torch.inference_mode(False)
    def unpack(self, head: nn.Module) -> None:
        """Put ordinary parameters in place of the packed ones, which cannot be written to."""
        plain: dict[int, nn.Parameter] = {}  # tied weights stay tied
        for name, weight in list(_named(head)):
            if isinstance(weight, PackedWeight):
                if id(weight) not in plain:
                    plain[id(weight)] = nn.Parameter(unpacked(weight), requires_grad=name in self._trained_dtypes)
                owner, _, key = name.rpartition(".")
                parameter_table(head.get_submodule(owner))[key] = plain[id(weight)]

    @torch.inference_mode(False)
    def undo(self, head: nn.Module) -> None:
        """The parameters stay the same objects, in case an optimiser has them. None stays a view of a merged matrix."""
        self.unpack(head)
        for name, weight in head.named_parameters():
            if name in self._trained_dtypes:
                weight.data = self.trainable_values(name, weight).clone()


def _named(head: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return head.named_parameters(remove_duplicate=False)


def _holds(dtype: torch.dtype, weight: Tensor) -> bool:
    return weight.dtype == dtype or torch.equal(weight.detach().to(dtype).to(weight.dtype), weight)
