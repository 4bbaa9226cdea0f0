"""Noticing that a model has changed, at a cost that every call can pay.

| a change by                                              | shows in                                    |
| a new module, parameter or buffer; `p.data = `; `.to()`  | identities and addresses                    |
| peft's `disable_adapter`, `set_adapter`, `merge_adapter` | the adapters' switches                      |
| a forward hook or a patched `forward`                    | the list of them, at each call              |
| a write in place, such as `load_state_dict`              | version counters                            |
| a fused optimiser, which moves no version counter        | torch's hook on every optimiser's step      |
| a write through `.data` or NumPy                         | a sample of the values                      |

A write through `.data` that misses the sample shows only in `fingerprint.weights_digest`, which reads every value.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from operator import is_
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from specloop.compat.torch import buffer_table, child_table, parameter_table, version_of
from specloop.target.adapters import adapter_switches
from specloop.target.fingerprint import plain_tensors, user_hooks
from specloop.target.packed import PackedWeight
from specloop.target.survey import has_changing_rope

_GLANCE = 16  # values of each tensor
# A trainer switches these at every round, and decoding reads none of them.
_TRAINING_SWITCHES = {"training", "gradient_checkpointing", "use_cache"}

_snapshots: WeakSet["Snapshot"] = WeakSet()


class Snapshot:
    """A model as it was when a target last read it."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = modules = list(model.modules())
        self._hooks = user_hooks(modules)
        self._attributes = self._current_attributes()
        tables = [child_table(module) for module in modules]
        tables += [parameter_table(module) for module in modules]
        tables += [buffer_table(module) for module in modules if not has_changing_rope(module)]
        self._tables = [table for table in tables if table]
        self._members = list(self._current_members())
        self._switches = adapter_switches(model)
        self._settings = copy.deepcopy(self._current_settings())

        weights = [each for each in self._members if isinstance(each, Tensor) and not isinstance(each, PackedWeight)]
        self._weight_ids = set(map(id, weights))
        parts = plain_tensors({str(id(weight)): weight for weight in weights})
        self._tensors = [part for _, part in parts if part.layout == torch.strided and not part.is_meta]
        self._addresses = self._current_addresses()
        self._versioned = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._versions = self._current_versions()

        self._glance = _Sample([tensor for tensor in self._tensors if tensor.is_cpu], _row_start)
        self._cross = _Sample(self._tensors, _row_and_column)
        self._written = False
        self._discarded = False
        _hook_optimizers()
        _snapshots.add(self)

    def discard(self) -> None:
        """From now on the model counts as rearranged, even if it is put back as it was."""
        self._discarded = True

    def note_write(self) -> None:
        """The values have changed, though no check here may show it."""
        self._written = True

    def note_step(self, optimizer: Optimizer) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if any(id(weight) in self._weight_ids and weight.grad is not None for weight in weights):
            self.note_write()

    def allows_update_in_place(self) -> bool:
        """Whether new values in its tensors are all that a refresh must follow. A user's hook may read any state."""
        if self._is_rearranged() or self._hooks or user_hooks(self._modules):
            return False
        return self._current_attributes() == self._attributes

    def _is_rearranged(self) -> bool:
        """Whether more than the values of the model's tensors has changed."""
        if self._discarded:
            return True
        members = list(self._current_members())
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            return True
        return self._current_settings() != self._settings or self._current_addresses() != self._addresses

    def differs_at_a_glance(self) -> bool:
        """The check between two steps. It reads nothing from a GPU."""
        if self._written or self._is_rearranged():
            return True
        return self._current_versions() != self._versions or self._glance.differs()

    def differs(self) -> bool:
        """Also compares the hooks, and one row and one column of each matrix: an edit of any row or column shows."""
        return self.differs_at_a_glance() or user_hooks(self._modules) != self._hooks or self._cross.differs()

    def _current_attributes(self) -> list[dict[str, object]]:
        """The numbers, flags and names in each module and config, such as an attention's `scaling`."""
        configs = {id(module.config): module.config for module in self._modules if "config" in vars(module)}
        return [_scalars(holder) for holder in chain(self._modules, configs.values())]

    def _current_members(self) -> Iterable[object]:
        return chain.from_iterable(map(dict.values, self._tables))

    def _current_settings(self) -> list[object]:
        return [getattr(layer, name) for layer, name in self._switches]

    def _current_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._tensors))

    def _current_versions(self) -> list[int]:
        return list(map(version_of, self._versioned))


class _Sample:
    """Views into tensors, and the bits that they held. Bits, because NaN differs from itself."""

    def __init__(self, tensors: Sequence[Tensor], views_of: Callable[[Tensor], list[Tensor]]) -> None:
        groups: dict[object, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if tensor.numel():
                groups[tensor.device, tensor.dtype] += views_of(torch.atleast_1d(tensor.detach().squeeze()))
        self._groups = list(groups.values())
        self._bits = self._current_bits()

    def differs(self) -> bool:
        return not all(map(torch.equal, self._current_bits(), self._bits))

    def _current_bits(self) -> list[Tensor]:
        return [torch.cat(views).view(torch.uint8) for views in self._groups]


def _scalars(holder: object) -> dict[str, object]:
    attributes = getattr(holder, "__dict__", {})
    names = [name for name in attributes if not name.startswith("_") and name not in _TRAINING_SWITCHES]
    return {name: attributes[name] for name in names if isinstance(attributes[name], int | float | str)}


def _line(tensor: Tensor, axis: int) -> Tensor:
    """The values along one axis, through the middle of the others. Row 0 is often padding, which never trains."""
    index: list[int | slice] = [size // 2 for size in tensor.shape]
    index[axis] = slice(None)
    return tensor[tuple(index)]


def _row_start(tensor: Tensor) -> list[Tensor]:
    return [_line(tensor, -1)[:_GLANCE]]


def _row_and_column(tensor: Tensor) -> list[Tensor]:
    return [_line(tensor, axis) for axis in range(tensor.ndim)]


@cache
def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    for snapshot in list(_snapshots):
        snapshot.note_step(optimizer)
