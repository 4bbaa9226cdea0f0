"""torch's operators on the device: where results lie, what may be mixed, what makes the host wait, what is captured."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .cuda_only import CUDA_ONLY
from .memory import is_pinned, on_device, pin, poison, storage_of
from .state import replace_each, tensors_in, thread

_MIXED = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WITHOUT_WORK = {"set_", "_has_compatible_shallow_copy_type", "is_same_size", "is_set_to", "view_as", "expand_as"}
# In inference mode these arrive whole, and so without the tags of the operators that they call.
_COMPOSITE_READS = {"item", "is_nonzero", "nonzero_numpy", "argwhere"}


class _Traits(NamedTuple):
    name: str
    launches_nothing: bool
    is_empty: bool
    reads: bool  # its result, or the shape of it, comes to the host
    written: list  # the place and name of each argument that it writes


@cache
def _traits(op):
    name, tags = op.overloadpacket.__name__, op.tags
    may_copy = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    reshapes = torch.Tag.inplace_view in tags and name != "resize_"
    reads = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    arguments = enumerate(op._schema.arguments)
    return _Traits(
        name,
        launches_nothing=(op.is_view and not may_copy) or reshapes or name in _WITHOUT_WORK,
        is_empty="empty" in name,
        reads=reads or name in _COMPOSITE_READS or op is torch.ops.aten.where.default,
        written=[(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write],
    )


class Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # the wrapper that hides a mode from torch.compile would slow every op

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # the subclass goes first, and its ops come back here
        kwargs, traits = kwargs or {}, _traits(op)
        with torch._C.DisableTorchFunction():
            if traits.launches_nothing or not self._gpu.is_on:
                return op(*args, **kwargs)
            inputs = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_meta]
            has_device_inputs = any(map(on_device, inputs))
            to_device = thread.to_device
            if to_device is None:
                to_device = has_device_inputs if inputs else thread.has_device_inputs
            if traits.name == "copy_" and len(inputs) == 2 and on_device(args[0]) != on_device(args[1]):
                self._transfer(*args, **kwargs)
                return args[0]
            if traits.name in ("to", "_to_copy") and to_device != has_device_inputs and inputs:
                return self._move(op, args, kwargs, to_device)
            if to_device:
                return self._run_on_device(op, traits, args, kwargs, inputs)
            if not op.is_view:
                for tensor in inputs:
                    self._gpu.copies.require_arrived(tensor)
            return op(*args, **kwargs)

    def _move(self, op, args, kwargs, to_device):
        result = op(*args, **kwargs)
        if result.is_meta:
            return result
        if to_device:
            self._gpu.allocate(storage_of(result))
        elif thread.non_blocking:
            pin(result)
        self._transfer(result, args[0], thread.non_blocking)
        return result

    def _transfer(self, destination, source, non_blocking=False):
        """A copy between the host and the device."""
        gpu, uploads = self._gpu, on_device(destination)
        host = source if uploads else destination
        if not destination.numel():
            return
        if gpu.tape is not None:
            gpu.tape.add("upload" if uploads else "download", (source,), {})
        if thread.capture is not None and non_blocking:
            if not is_pinned(host):
                raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture unless pinned")
            thread.capture.add(Tensor.copy_, (destination, source), {})
            return
        moment = gpu.enqueue([source, destination], [destination])
        if not non_blocking:
            gpu.wait("a copy to the device" if uploads else "a copy to the host")
        elif not is_pinned(host) and not uploads:
            gpu.wait("a copy to pageable memory", debugged=False)
        destination.copy_(source)
        gpu.counts.ops += 1
        if uploads:
            gpu.counts.uploaded_bytes += destination.nbytes
        else:
            gpu.counts.downloaded_bytes += destination.nbytes
        if non_blocking and is_pinned(host):
            (gpu.copies.add_upload if uploads else gpu.copies.add_download)(moment, host)

    def _run_on_device(self, op, traits, args, kwargs, inputs):
        gpu, graph = self._gpu, thread.capture
        if traits.name in _INDEXING:
            self._check_indexing(*args[:3])
        elif traits.name == "_foreach_copy_":
            for destination, source in zip(*args[:2], strict=True):
                self.__torch_dispatch__(torch.ops.aten.copy_.default, (), (destination, source, *args[2:]), kwargs)
            return None
        elif not traits.is_empty and not traits.name.endswith("_like") and not traits.name.startswith("new_"):
            if any(tensor.ndim and not on_device(tensor) for tensor in inputs):
                raise RuntimeError(f"{_MIXED} ({op})")
            if _waits(traits, args, kwargs):
                gpu.enqueue(inputs, ())
                gpu.wait(traits.name)
        written = tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written])
        if not all(tensor.is_meta or on_device(tensor) for tensor in written) and any(map(on_device, inputs)):
            raise RuntimeError(f"{_MIXED} ({op})")

        function = CUDA_ONLY[traits.name](gpu, op, *args, **kwargs) if traits.name in CUDA_ONLY else op
        result = function(*args, **kwargs) if graph is None else _without_running(op, function, args, kwargs, written)
        made = self._allocate(tensors_in(result), inputs, traits)
        for tensor in written:
            self._follow_resize(tensor)
        if traits.is_empty or not (made or written):
            return result
        if graph is not None:
            graph.add(function, args, kwargs, result if made else ())
        else:
            gpu.counts.ops += 1
            gpu.enqueue(inputs, made + written)
        if gpu.tape is not None:
            gpu.tape.add(op, args, kwargs)
        return result

    def _allocate(self, results, inputs, traits):
        """The results that are no views of an input, now on the device."""
        known, made = [storage_of(tensor) for tensor in inputs], []
        for tensor in results:
            storage = storage_of(tensor)
            if tensor.is_meta or storage is None or any(storage is each for each in known):
                continue
            self._gpu.allocate(storage)
            if traits.is_empty and tensor.dtype != torch.bool:
                poison(storage)
            if self._gpu.tape is not None:
                self._gpu.tape.note_new(storage)
            known.append(storage)
            made.append(tensor)
        return made

    def _follow_resize(self, tensor):
        storage = storage_of(tensor)
        if on_device(tensor) and storage.nbytes() != storage.allocation.size:
            self._gpu.allocate(storage)

    def _check_indexing(self, tensor, indices, values=None):
        indices = tensors_in(indices)
        if not on_device(tensor):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        host_value = values is not None and not on_device(values)
        if host_value and values.ndim:
            raise RuntimeError(f"{_MIXED} (index_put)")
        masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
        if host_value and len(masks) == len(indices) == 1 and on_device(masks[0]):
            return  # torch calls masked_fill_
        if masks:
            self._gpu.wait("indexing by a mask")
        elif host_value or not all(map(on_device, indices)):
            self._gpu.wait("indexing with a value or an index from the host")


def _waits(traits, args, kwargs):
    if traits.name == "repeat_interleave":
        counts = args[1] if len(args) > 1 else args[0]
        return isinstance(counts, Tensor) and kwargs.get("output_size") is None
    if traits.name == "one_hot":
        return len(args) == 1 or args[1] == -1
    return traits.reads


def _without_running(op, function, args, kwargs, written):
    """What an op returns in a capture: tensors of the right layout, whose values mean nothing."""
    if written:
        returned = len(op._schema.returns)
        return None if returned == 0 else written[0] if returned == 1 else tuple(written)
    try:
        return function(*args, **kwargs)
    except (RuntimeError, IndexError):  # an index that no kernel has written yet, or a mistake that meta finds too
        meta_args, meta_kwargs = replace_each(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        shaped = op(*meta_args, **meta_kwargs)
        return replace_each(Tensor, lambda tensor: torch.zeros_like(tensor, device="cpu"), shaped)
