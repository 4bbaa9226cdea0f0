"""Keeping a target's decoder layers in host memory while nothing runs them.

The storages are emptied and refilled in place, so every tensor over them stays valid: the parameters, and the merged
matrices of the lowered pass. Their addresses change, so the layers stay for as long as a CUDA graph could hold those.
"""

import gc
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.hooks import RemovableHandle

from specloop.core.memory import free_memory
from specloop.errors import SpecloopError
from specloop.target.fingerprint import plain_tensors
from specloop.target.state import ModelState
from specloop.target.taps import Taps

_HOST = torch.device("cpu")
_HOST_SHARE = 0.75  # of its free memory

_shared_models: WeakSet[nn.Module] = WeakSet()  # a second target over a model shares it too


class LayerOffload:
    """`models` are the held model and its copies around the same tensors. `owns` says that nobody else holds those."""

    def __init__(self, models: Sequence[nn.Module], layer_count: int, device: torch.device, *, owns: bool) -> None:
        self._device = device
        self._models = models if device.type == "cuda" else ()
        self._layer_count = layer_count
        self._states: WeakSet[ModelState] = WeakSet()
        self._on_host: list[tuple[UntypedStorage, Tensor]] = []
        self._hooks: list[RemovableHandle] = []
        if not owns:
            self.share()

    @property
    def is_away(self) -> bool:
        """Whether the layers are in host memory now."""
        return bool(self._on_host)

    def share(self) -> None:
        """Other code gets the model, and may use its weights at any time."""
        self.restore()
        _shared_models.update(self._models)

    def serve(self, state: ModelState) -> ModelState:
        """Every pass and every CUDA graph needs a state, so the layers are on the device for as long as one lives."""
        self.restore()
        self._states.add(state)
        return state

    def obstacle(self, *, processes: int = 1) -> str | None:
        """Why the layers must stay on the GPU. As many `processes` may share the host's memory."""
        if not self._layers():
            return "they are not in one list"
        if self._models[0] in _shared_models:
            return "other code holds the model, which came from Target(model) or has been read as target.model"
        if self._states:
            gc.collect()
        if self._states:
            return "another engine holds a KV cache or CUDA graphs of the target; call its sleep() first"
        size = processes * sum(storage.nbytes() for storage in self._storages(()))
        if size > _HOST_SHARE * (free := free_memory(_HOST)):
            return f"they would take {size / 1e9:.1f} GB of the host's memory, which has {free / 1e9:.1f} GB free"
        return None

    @contextmanager
    def on_host(self, *, keep: Iterable[Tensor] = ()) -> Iterator[int]:
        """Yields the bytes freed. The caller has found no `obstacle`. A use of the target restores the layers early.

        `keep` are the tensors that will be used meanwhile, in case one is a layer's.
        """
        failure = None
        try:
            yield self._free(keep)
        except BaseException as error:
            failure = error
            raise
        finally:
            self.restore(failure)

    def restore(self, failure: BaseException | None = None) -> None:
        """Put the layers back, bit for bit. The frames of a `failure` may hold the memory that they need."""
        try:
            self._refill()
        except torch.OutOfMemoryError:
            while failure is not None:
                traceback.clear_frames(failure.__traceback__)
                failure = failure.__context__
            gc.collect()
            try:
                self._refill()
            except torch.OutOfMemoryError as error:
                raise SpecloopError(
                    f"{self._device} has no room to take the target's layers back from host memory; "
                    "free some of its memory, and the target's next use restores them"
                ) from error

    def _free(self, keep: Iterable[Tensor]) -> int:
        for layer in self._layers():
            self._hooks.append(layer.register_forward_pre_hook(lambda *_: self.restore()))
        for storage in self._storages(keep):
            self._on_host.append((storage, self._bytes(storage).cpu()))
            storage.resize_(0)
        torch.cuda.empty_cache()
        return sum(len(values) for _, values in self._on_host)

    def _refill(self) -> None:
        """It can be interrupted anywhere, and called again."""
        while self._on_host:
            storage, values = self._on_host[-1]
            storage.resize_(len(values))
            self._bytes(storage).copy_(values)
            self._on_host.pop()
        while self._hooks:
            self._hooks.pop().remove()

    def _bytes(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)

    def _layers(self) -> list[nn.Module]:
        return [layer for model in self._models for layer in Taps(model, self._layer_count).layers]

    def _storages(self, keep: Iterable[Tensor]) -> list[UntypedStorage]:
        """Those of the layers' matrices, but for any that a tensor outside the layers shares."""
        inside = set(nn.ModuleList(self._layers()).modules())
        matrices, others = [], list(keep)
        for module in nn.ModuleList(self._models).modules():
            if module in inside:
                matrices += [weight for weight in module.parameters(recurse=False) if weight.ndim > 1]
            else:
                others += chain(module.parameters(recurse=False), module.buffers(recurse=False))
        needed = _by_address(others)
        return [each for address, each in _by_address(matrices).items() if address not in needed and each.resizable()]


def _by_address(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    """The GPU's storages under these tensors. A quantised weight has one for its codes and one for its scales."""
    plain = plain_tensors({str(index): tensor for index, tensor in enumerate(tensors)})
    storages = (tensor.untyped_storage() for _, tensor in plain if tensor.is_cuda)
    return {storage.data_ptr(): storage for storage in storages if storage.nbytes()}
