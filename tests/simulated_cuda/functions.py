"""torch's Python functions on the device: `device=` arguments, moves, pinning, and reads that skip the dispatcher."""

from types import FunctionType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .memory import is_pinned, on_device, pin, storage_of
from .state import CPU, CUDA, during, is_cuda, tensors_in, thread

_ON_DEVICE = {Tensor.device: CUDA, Tensor.is_cuda: True, Tensor.is_cpu: False}
_WITHOUT_OPS = {"size", "stride", "dim", "numel", "data_ptr", "__len__", "is_contiguous", "_parse_to", "device"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_READS = {"tolist", "numpy", "__array__", "__repr__", "__format__", "__reduce_ex__"}


class Functions(TorchFunctionMode):
    """Below this mode every tensor is a CPU tensor, so it tells `Operators` through `thread` where results go."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in _WITHOUT_OPS or not self._gpu.is_on:
            return function(*args, **kwargs)
        if name == "__get__":
            if function.__self__ in _ON_DEVICE and on_device(args[0]):
                return _ON_DEVICE[function.__self__]
            return function(*args)
        if any(kind is not Tensor for kind in types) and torch._C._is_torch_function_enabled():
            return NotImplemented  # the subclass goes first, and its calls come back here
        if _hands_itself_over(function):
            with self:
                return _past_its_check(function)(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            if name in _READS:
                return self._read(function, name, args, kwargs)
            if name == "__deepcopy__" and on_device(args[0]) and type(args[0]) is Tensor:
                self._copy_storage(*args)
            if name in _METHODS and function is getattr(Tensor, name):
                return _METHODS[name](*args, **kwargs)
        if "device" in kwargs or "pin_memory" in kwargs or name in _FROM_DATA or default_device.CURRENT_DEVICE:
            return _make(function, name, args, dict(kwargs))
        before, thread.has_device_inputs = thread.has_device_inputs, any(map(on_device, tensors_in(args)))
        try:
            return function(*args, **kwargs)
        finally:
            thread.has_device_inputs = before

    def _copy_storage(self, tensor, memo):
        """Ahead of `deepcopy`, which would make the new storage where no mode sees it."""
        storage, copies = storage_of(tensor), memo.setdefault("torch", {})
        if storage._cdata not in copies:
            whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            copies[storage._cdata] = storage_of(whole.clone())

    def _read(self, function, name, args, kwargs):
        if not on_device(args[0]):
            self._gpu.copies.require_arrived(args[0])
        elif name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it first.")
        elif name == "__reduce_ex__":
            self._gpu.wait("pickling")
        else:
            args = (_cpu(args[0]), *args[1:])
        return function(*args, **kwargs)


def _hands_itself_over(function):
    """Whether it is a function outside torch that calls `handle_torch_function`. Its body must still see the device."""
    if not isinstance(function, FunctionType) or function.__module__.partition(".")[0] == "torch":
        return False
    return "has_torch_function" in function.__code__.co_names


def _past_its_check(function):
    """A copy that runs its body, although a mode is on."""
    scope = function.__globals__ | {"has_torch_function": lambda tensors: False}
    body = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def _make(function, name, args, kwargs):
    """A call that may be told where its result goes."""
    device, pinned = kwargs.get("device"), kwargs.pop("pin_memory", False)
    if device is None and function in default_device._device_constructors():
        device = _default_device()
    to_device = is_cuda(device) if device is not None else any(map(on_device, tensors_in(args[:1])))
    if is_cuda(device):
        _require_first(device)
        kwargs["device"] = CPU
    if pinned and to_device:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if to_device and kwargs.get("generator") is not None and not is_cuda(kwargs["generator"].device):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in _FROM_DATA:
        with during(has_device_inputs=False):
            result = function(*args, **kwargs)
        if not result.is_meta and on_device(result) != to_device:
            result = _move(result.detach(), to_device).requires_grad_(result.requires_grad)
    else:
        has_device_inputs = any(map(on_device, tensors_in(args)))
        with during(to_device=None if device is None else to_device, has_device_inputs=has_device_inputs):
            result = function(*args, **kwargs)
    return pin(result) if pinned else result


def _default_device():
    """That of `with torch.device(...)`, whose mode puts itself below all others."""
    for mode in torch.overrides._get_current_function_mode_stack():
        if isinstance(mode, default_device.DeviceContext):
            return mode.device
    return None


def _require_first(device):
    if torch.device(f"cuda:{device}" if isinstance(device, int) else device).index not in (None, 0):
        raise RuntimeError("CUDA error: invalid device ordinal")


def _move(tensor, to_device, dtype=None, non_blocking=False, copy=False, memory_format=None):
    moves = on_device(tensor) != to_device
    if moves and is_traceable_wrapper_subclass(tensor):  # a quantised weight, which lies where its parts do
        names, context = tensor.__tensor_flatten__()
        parts = {name: _move(getattr(tensor, name), to_device) for name in names}
        tensor = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
        if to_device:
            storage_of(tensor).allocation = storage_of(parts[names[0]]).allocation
        return tensor
    with during(to_device=to_device, non_blocking=non_blocking):
        return tensor.to(CPU, dtype, copy=copy or moves, memory_format=memory_format or torch.preserve_format)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (CUDA if on_device(args[0]) else args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if device is None or device.type == "meta":
        return tensor.to(*args, **kwargs, copy=copy)
    if is_cuda(device):
        _require_first(device)
    return _move(tensor, is_cuda(device), dtype, non_blocking, copy, memory_format)


def _cuda(tensor, device=None, non_blocking=False, memory_format=None):
    _require_first(CUDA if device is None else device)
    return _move(tensor, True, non_blocking=non_blocking, memory_format=memory_format)


def _cpu(tensor, memory_format=None):
    return _move(tensor, False, memory_format=memory_format)


def _pin_memory(tensor, device=None):
    if on_device(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor if is_pinned(tensor) else pin(tensor.clone())


def _record_stream(tensor, stream):
    """Nothing: freed memory is never handed out again here."""
    if not on_device(tensor):
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")


_METHODS = {
    "to": _to,
    "cuda": _cuda,
    "cpu": _cpu,
    "type_as": lambda tensor, other: _to(tensor, other),
    "pin_memory": _pin_memory,
    "is_pinned": lambda tensor, device=None: is_pinned(tensor),
    "get_device": lambda tensor: 0 if on_device(tensor) else -1,
    "record_stream": _record_stream,
}
