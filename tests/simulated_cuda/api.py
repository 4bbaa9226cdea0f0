"""The functions and classes of `torch.cuda`, and what else in torch asks for a CUDA device by name."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch.utils import checkpoint

from .graphs import PoolHandle, capturing
from .memory import on_device, storage_of
from .state import CPU, CUDA, is_cuda, tensors_in, thread
from .streams import on_stream

_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}


def install_api(gpu, stack):
    def patch(owner, **values):
        stack.enter_context(mock.patch.multiple(owner, create=True, **values))

    patch(torch.cuda, **_card(gpu), **_memory(gpu.memory), **_streams(gpu), **_random_state())
    patch(torch._C, _cuda_clearCublasWorkspaces=_nothing, _cuda_endAllocateToPool=_nothing, _cuda_releasePool=_nothing)
    patch(torch, Generator=_Generator)
    # It is called from within an op, where a tensor shows its true device, and again from outside one.
    checks = {"default": lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype, "is_cuda": on_device(tensor)}}
    stack.enter_context(mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, checks))
    _autocast_on_the_cpu(patch)
    _keep_places(gpu, patch)
    _follow_resizes(gpu, patch)


def _nothing(*args, **kwargs):
    return None


def _follow_resizes(gpu, patch):
    resize = torch.UntypedStorage.resize_

    def resize_(storage, size):
        if hasattr(storage, "allocation"):
            gpu.memory.allocate(storage, size=size)
        return resize(storage, size)

    patch(torch.UntypedStorage, resize_=resize_)


def _card(gpu):
    return dict(
        is_available=lambda: True,
        is_initialized=lambda: True,
        init=_nothing,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=_nothing,
        device=lambda device: nullcontext(),
        get_device_properties=lambda device=None: gpu.properties,
        get_device_name=lambda device=None: gpu.properties.name,
        get_device_capability=lambda device=None: gpu.capability,
        is_bf16_supported=lambda including_emulation=True: including_emulation or gpu.capability >= (8, 0),
    )


def _memory(memory):
    def reset_peak(device=None):
        memory.peak = memory.used

    return dict(
        mem_get_info=lambda device=None: (memory.total - memory.reserved, memory.total),
        memory_allocated=lambda device=None: memory.used,
        memory_reserved=lambda device=None: memory.reserved,
        max_memory_allocated=lambda device=None: memory.peak,
        max_memory_reserved=lambda device=None: max(memory.peak, memory.reserved),
        reset_peak_memory_stats=reset_peak,
        empty_cache=_nothing,
    )


def _streams(gpu):
    def set_sync_debug_mode(mode):
        gpu.sync_debug_mode = _DEBUG_MODES.get(mode, mode)

    def set_stream(stream):
        thread.stream = stream

    return dict(
        Stream=gpu.Stream,
        Event=gpu.Event,
        stream=on_stream,
        set_stream=set_stream,
        current_stream=lambda device=None: gpu.current_stream(),
        default_stream=lambda device=None: gpu.default_stream,
        synchronize=lambda device=None: gpu.synchronize(),
        get_sync_debug_mode=lambda: gpu.sync_debug_mode,
        set_sync_debug_mode=set_sync_debug_mode,
        CUDAGraph=gpu.Graph,
        graph=capturing,
        graph_pool_handle=PoolHandle,
        is_current_stream_capturing=lambda: thread.capture is not None,
    )


def _random_state():
    """The device draws from the host's generator. Its own only keeps a state for those who save and restore one."""
    generator = torch.Generator()
    return dict(
        default_generators=(generator,),
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        get_rng_state_all=lambda: [generator.get_state()],
        set_rng_state_all=lambda states: generator.set_state(states[0]),
    )


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """`torch.Generator`, which gives a CPU's generator that says that it is the device's."""

    device = CUDA

    def __new__(cls, device="cpu"):
        return super().__new__(cls) if is_cuda(device) else torch._C.Generator(device)

    def __init__(self, device):
        pass


def _autocast_on_the_cpu(patch):
    begin, is_enabled, dtype_of = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype

    def begin_on_the_cpu(self, device_type, dtype=None, *args, **kwargs):
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or (dtype_of("cpu") if is_enabled("cpu") else torch.float16)
        begin(self, device_type, dtype, *args, **kwargs)

    patch(torch.autocast, __init__=begin_on_the_cpu)
    patch(
        torch,
        is_autocast_enabled=lambda device_type="cuda": is_enabled("cpu" if device_type == "cuda" else device_type),
        get_autocast_dtype=lambda device_type: dtype_of("cpu" if device_type == "cuda" else device_type),
    )


def _keep_places(gpu, patch):
    """These learn or set a tensor's device below the modes."""
    group, make_wrapper = torch._C._group_tensors_by_device_and_dtype, torch.Tensor._make_wrapper_subclass
    tag_of, restore = torch.serialization.location_tag, torch.serialization.default_restore_location

    def group_by_device(*args, **kwargs):
        groups = group(*args, **kwargs)
        return {
            (CUDA if on_device(tensors_in(lists)[0]) else device, dtype): (lists, indices)
            for (device, dtype), (lists, indices) in groups.items()
        }

    def make_wrapper_on_device(*args, **kwargs):
        if not is_cuda(kwargs.get("device")):
            return make_wrapper(*args, **kwargs)
        wrapper = make_wrapper(*args, **kwargs | {"device": CPU})
        gpu.memory.allocate(storage_of(wrapper), size=0)
        return wrapper

    def restore_location(storage, location):
        if not is_cuda(location):
            return restore(storage, location)
        gpu.allocate(storage)
        return storage

    patch(torch._C, _group_tensors_by_device_and_dtype=group_by_device)
    patch(torch.Tensor, _make_wrapper_subclass=staticmethod(make_wrapper_on_device))
    patch(
        torch.serialization,
        location_tag=lambda storage: "cuda:0" if hasattr(storage, "allocation") else tag_of(storage),
        default_restore_location=restore_location,
    )
