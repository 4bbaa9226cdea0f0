"""Which model a target runs: its weights and config by content, and any code in it that a hash cannot cover."""

import hashlib
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from specloop.compat.torch import forward_hooks, global_forward_hooks, is_traceable_wrapper_subclass
from specloop.errors import SpecloopError
from specloop.storage import digest
from specloop.target.packed import PackedWeight, block_type, unpacked

if TYPE_CHECKING:
    from specloop.target.target import Target

_CHUNK_ROWS = 4096
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# What these compute follows from the weights and the config. `transformers_modules` holds the remote code of models.
_KNOWN_PACKAGES = {
    *("torch", "transformers", "transformers_modules", "specloop", "accelerate", "kernels"),
    *("torchao", "bitsandbytes", "compressed_tensors", "gptqmodel"),
}


def weights_digest(tensors: Mapping[str, Tensor]) -> str:
    """Sums of the bits, by row and by column: any ordinary edit shows, at the cost of reading the weights twice."""
    total = hashlib.sha256()
    for name, tensor in plain_tensors(tensors):
        total.update(f"{name} {tensor.shape} {block_type(tensor) or tensor.dtype}".encode())
        for rows in _chunks_of_rows(tensor):
            wide = rows.view(_INTEGERS[tensor.element_size()]).long()  # once, or each sum would widen its own copy
            total.update(torch.cat([wide.sum(0), wide.sum(1)]).cpu().numpy().tobytes())
    return total.hexdigest()[:24]


def _chunks_of_rows(tensor: Tensor) -> Iterable[Tensor]:
    """A packed embedding is never unpacked whole: in fp32 it can outweigh half of a 4-bit model."""
    if isinstance(tensor, PackedWeight) and tensor.ndim == 2 and not tensor.transposed:
        return map(tensor.lookup, torch.arange(len(tensor), device=tensor.device).split(_CHUNK_ROWS))
    return torch.atleast_2d(unpacked(tensor).detach()).flatten(0, -2).contiguous().split(_CHUNK_ROWS)


def plain_tensors(tensors: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """A quantised weight counts as its codes and scales."""
    for name, tensor in tensors.items():
        if is_traceable_wrapper_subclass(tensor):
            parts, _ = tensor.__tensor_flatten__()
            yield from plain_tensors({f"{name}.{part}": getattr(tensor, part) for part in parts})
        elif isinstance(tensor, tuple):  # torch.ao's weight and bias
            yield from plain_tensors({f"{name}.{index}": part for index, part in enumerate(tensor)})
        elif isinstance(tensor, Tensor) and tensor.is_quantized:
            yield name, tensor.dequantize()
        elif isinstance(tensor, Tensor):
            yield name, tensor


def unknown_code(model: nn.Module) -> str | None:
    """A hook or an adapter can read any state at all, such as a flag that switches it off."""
    for name, module in model.named_modules():
        if not all(map(_is_known, forward_hooks(module))):
            return f"a forward hook on {name or 'the model'}"
        if not _is_known(module.forward):
            return f"the forward method of {name or 'the model'}, a {type(module).__name__}"
    return None if all(map(_is_known, global_forward_hooks())) else "a global forward hook"


def user_hooks(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, object]]:
    """A user's forward hooks and patched `forward` methods, each with its module. A library's are left out."""
    found: list[tuple[nn.Module, object]] = []
    for module in modules:
        hooks = list(forward_hooks(module))
        if "forward" in vars(module):
            hooks.append(module.forward)
        if hooks:
            found += [(module, hook) for hook in hooks if not _is_known(hook)]
    return found


def _is_known(function: Any) -> bool:
    while hasattr(function, "func"):  # a partial
        function = function.func
    # By its globals, since `functools.wraps` copies `__module__`.
    layers = (getattr(each, "__func__", each) for each in (function, inspect.unwrap(function)))
    modules = (getattr(each, "__globals__", {}).get("__name__", type(each).__module__) for each in layers)
    return all(module.partition(".")[0] in _KNOWN_PACKAGES for module in modules)


def require_unedited(target: "Target") -> None:
    """Its answers would be filed under weights that did not give them, for every later job to find."""
    if target.edited:
        raise stale_weights(target.name)


def stale_weights(name: str, culprits: str = "") -> SpecloopError:
    """The refusal to run a target whose model has changed. `culprits` names the user's parts that may have done it."""
    fault = f"the weights of {name} changed after its Target last read them"
    remedy = "call engine.refresh_weights(), or target.refresh_weights()"
    if not culprits:
        return SpecloopError(f"{fault}; {remedy}")
    return SpecloopError(
        f"{fault}, perhaps by {culprits}. A part may only read them: clone a tensor before you change or train it. "
        f"If you meant to change the model, {remedy}"
    )


def target_digest(target: "Target", *, as_packed: bool = False) -> str:
    """By content, so that a moved folder hits and an edited one misses.

    `as_packed` reads packed weights in place, which is far quicker, but depends on the CPU's instruction set.
    """
    tensors = target.held_model.state_dict(keep_vars=True)
    if as_packed:
        tensors = {name: _packed_words(each) for name, each in tensors.items()}
    config = target.held_model.config.to_dict()
    config = {key: value for key, value in config.items() if key[0] != "_" and key != "transformers_version"}
    if target.kv_dtype != target.dtype:
        config["specloop_kv_dtype"] = str(target.kv_dtype)
    return digest(config, target.eos_ids, target.device.type, weights_digest(tensors))


def _packed_words(weight: Tensor) -> Tensor:
    if not isinstance(weight, PackedWeight):
        return weight
    words = weight.panels.data.view(torch.int64)
    return words.view(-1, math.gcd(len(words), 4096))
