"""Takes the values of the kernels' ops from their torch twins, because Triton's interpreter is too slow for a model.

An op is any public function of `specloop_kernels` with a `backend` keyword. It first runs as it does on a GPU, with
its launches checked and counted but skipped. Its twin then fills what it returned.
"""

import importlib
import inspect
import pkgutil
from functools import cache, partial
from types import FunctionType

import torch

import specloop_kernels

from .launches import run_as_kernel
from .memory import on_device
from .state import during, tensors_in, thread


def install_twins(gpu, stack):
    """Callers import the ops by name, so each op's code is replaced, and the function stays the same object."""
    for op in _ops():
        original = FunctionType(op.__code__, op.__globals__, op.__name__, op.__defaults__)
        original.__kwdefaults__ = op.__kwdefaults__
        stack.callback(_restore, op, original)
        op.__code__, op.__wrapped__ = _forward.__code__, original
        op.__kwdefaults__ = {"simulated_op": partial(_run, gpu, original)}


def _forward(*args, simulated_op, **kwargs):
    return simulated_op(*args, **kwargs)


def _restore(op, original):
    op.__code__, op.__kwdefaults__ = original.__code__, original.__kwdefaults__
    del op.__wrapped__


@cache
def _ops():
    found = set()
    for info in pkgutil.walk_packages(specloop_kernels.__path__, "specloop_kernels."):
        for name, value in vars(importlib.import_module(info.name)).items():
            if not inspect.isfunction(value) or name.startswith("_") or value.__module__ != info.name:
                continue
            op = inspect.unwrap(value)
            if "backend" in inspect.getfullargspec(op).kwonlyargs:
                found.add(op)
    return found


def _run(gpu, op, /, *args, **kwargs):
    inputs = tensors_in((args, kwargs))
    is_nested = thread.skipped_launches is not None or not torch._C._is_torch_function_mode_enabled()
    if is_nested or not any(map(on_device, inputs)):
        return op(*args, **kwargs)
    skipped = []
    with during(skipped_launches=skipped):
        results = op(*args, **kwargs)
    if skipped and any(tensor.grad_fn for tensor in tensors_in(results)):
        return op(*args, **kwargs | {"backend": "torch"})  # as ops on the device, so that autograd follows the twin
    if skipped:
        twin = partial(_on_entries_in_use, op) if op.__name__ in _ENTRIES_IN_USE else op
        run_as_kernel(gpu, twin, args, kwargs | {"backend": "torch"}, results)
    return results


def _on_entries_in_use(op, /, *args, **kwargs):
    """Attention's twins score the whole pool, which may be most of the device. This gives them the entries in use."""
    call = _signature(op).bind(*args, **kwargs)
    pool, offsets = call.arguments["pool"], call.arguments["offsets"]
    lengths, fewest = _ENTRIES_IN_USE[op.__name__](**call.arguments)
    ranges = [torch.arange(at, at + length) for at, length in zip(offsets.tolist(), lengths.tolist(), strict=True)]
    entries = torch.cat([torch.arange(fewest), *ranges]).unique()
    entries = entries[entries < pool.shape[1]]
    call.arguments.update(pool=pool[:, entries], offsets=torch.searchsorted(entries, offsets.contiguous()))
    result = op(*call.args, **call.kwargs)
    pool[:, entries] = call.arguments["pool"]
    return result


def _tree_entries(queries, starts, depths, **_):
    has_new_node = (depths[:, -queries.shape[1] :] >= 0).any(1)
    return (starts + depths.shape[1]) * has_new_node, depths.shape[1]


def _prefill_entries(queries, starts, bounds, **_):
    return (starts + bounds.diff()) * (bounds.diff() > 0), len(queries)


# Each gives the length of each request's range, and the fewest entries that the op accepts as a pool.
_ENTRIES_IN_USE = {"pooled_tree_attention": _tree_entries, "prefill_attention": _prefill_entries}
_signature = cache(inspect.signature)
