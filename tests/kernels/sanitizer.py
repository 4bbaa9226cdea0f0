"""Finds, in Triton's interpreter, the memory faults that only a GPU would show.

    with sanitized() as launches:
        op(..., backend="triton")

The interpreter runs programs one after another, each as a single thread, so a kernel that races still gives the right
answer there. Here every access is recorded, and a launch raises `MemoryFault` for:

    bounds   an address that is no element of any tensor argument; the gaps of a strided view do not count as elements
    race     an address that two programs touch, unless both only load it or both use atomics
    barrier  an address that one program touches twice in that way, with no `tl.debug_barrier()` between
    overlap  one store that gives an address two different values

A masked load without `other` also yields poison, where the interpreter yields 0 and a GPU promises nothing.
"""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from triton.runtime import interpreter

from specloop_kernels import runtime

LOAD, STORE, ATOMIC = range(3)
KIND_NAMES = "load", "store", "atomic"
# The programs of these kernels share terms, and all store them, so that none waits for another. That is no race as long
# as all store the same bits and none loads before its own store, which is checked instead.
REDUNDANT_STORES = {"_scan_kernel"}
PLUMBING = str(Path(triton.__file__).parent), runtime.__file__, __file__


class MemoryFault(AssertionError):
    pass


class Region:
    """The elements of one tensor."""

    def __init__(self, tensor):
        size = tensor.itemsize
        steps = sorted((stride * size, count) for stride, count in zip(tensor.stride(), tensor.shape, strict=True))
        self.first, self.length = tensor.data_ptr(), size
        self.gaps = []  # (period, the bytes of each period that the inner dimensions span), outermost first
        for stride, count in steps:
            if count == 1:
                continue
            if stride > self.length:
                self.gaps.insert(0, (stride, self.length))
            elif 0 < stride < self.length:  # dimensions that interleave: only the whole extent is checked
                self.gaps.clear()
            self.length += stride * (count - 1)

    def holds(self, addresses):
        offsets = addresses - self.first
        inside = (offsets >= 0) & (offsets < self.length)
        for period, spanned in self.gaps:
            offsets = offsets % period
            inside &= offsets < spanned
        return inside

    def meets(self, low, high):
        return low < self.first + self.length and high >= self.first


class Access(NamedTuple):
    kind: int
    program: tuple[int, int, int]
    phase: int  # changes at each barrier, and from one program to the next
    addresses: np.ndarray
    bits: np.ndarray  # what a store wrote at each address; zeros for other kinds
    regions: list[Region]
    lines: list[tuple[str, int]]

    def __str__(self):
        place = " from ".join(f"{Path(file).name}:{line}" for file, line in self.lines)
        return f"{KIND_NAMES[self.kind]} by program {self.program} at {place}"


@dataclass
class Launch:
    kernel: str
    regions: list[Region]
    accesses: list[Access] = field(default_factory=list)
    phase: int = 0
    fault: str | None = None  # the interpreter wraps an exception, so the message is kept here

    def record(self, kind, pointers, mask=None, values=None):
        program = interpreter.interpreter_builder.grid_idx
        if self.accesses and self.accesses[-1].program != program:
            self.phase += 1
        addresses = active(pointers.data, mask).view(np.int64)
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        regions = [region for region in self.regions if region.meets(low, high)]
        bits = np.broadcast_to(np.uint8(0), addresses.shape)
        if values is not None:
            bits = active(np.broadcast_to(values.data, pointers.data.shape), mask).view(f"u{values.data.itemsize}")
        access = Access(kind, program, self.phase, addresses, bits, regions, kernel_lines())
        strays = addresses
        for region in regions:
            strays = strays[~region.holds(strays)]
        if strays.size:
            self.stop(f"bounds: {access} has {strays.size} addresses outside the arguments")
        if kind == STORE and overlaps(addresses, bits):
            self.stop(f"overlap: {access} gives an address two values")
        self.accesses.append(access)

    def stop(self, fault):
        self.fault = fault
        raise MemoryFault(fault)

    def conflicts(self):
        """One race, and one missing barrier, if there are any."""
        written = {region for access in self.accesses if access.kind != LOAD for region in access.regions}
        accesses = [access for access in self.accesses if not written.isdisjoint(access.regions)]
        if len(accesses) < 2:
            return
        addresses = np.concatenate([access.addresses for access in accesses])
        index = np.repeat(np.arange(len(accesses)), [access.addresses.size for access in accesses])
        order = addresses.argsort(kind="stable")  # so each address's accesses stay in the order that they ran
        addresses, index = addresses[order], index[order]
        programs = {access.program: number for number, access in enumerate(accesses)}
        table = np.array([(access.kind, programs[access.program], access.phase) for access in accesses])
        kind, program, phase = table[index].T

        new_address = np.diff(addresses, prepend=-1) != 0
        by_address = np.flatnonzero(new_address)
        races = contested(by_address, program, kind)
        if self.kernel in REDUNDANT_STORES:
            bits = np.concatenate([access.bits for access in accesses])[order]
            first_bits = bits[by_address][new_address.cumsum() - 1]
            programs_first = new_address | (np.diff(program, prepend=-1) != 0)
            unsafe = np.where(kind == STORE, bits != first_bits, programs_first | (kind == ATOMIC))
            races &= np.logical_or.reduceat(unsafe, by_address)
        by_phase = np.flatnonzero(new_address | (np.diff(phase, prepend=-1) != 0))
        unordered = contested(by_phase, index, kind)

        findings = ("race", races, by_address, program), ("barrier", unordered, by_phase, index)
        for name, faulty, begins, party in findings:
            if faulty.any():
                run = faulty.argmax()
                pairs = combinations(range(*np.append(begins, len(index))[run : run + 2]), 2)
                one, other = next((i, j) for i, j in pairs if party[i] != party[j] and clash(kind[i], kind[j]))
                yield f"{name}: {accesses[index[one]]}, and {accesses[index[other]]}"


def clash(kind, other):
    return (kind != other) | (kind == STORE)


def contested(begins, party, kind):
    """For each run of accesses that starts at one of `begins`, whether two different parties clash in it."""
    several = np.minimum.reduceat(party, begins) != np.maximum.reduceat(party, begins)
    return several & clash(np.minimum.reduceat(kind, begins), np.maximum.reduceat(kind, begins))


def overlaps(addresses, bits):
    if (addresses[1:] > addresses[:-1]).all():
        return False
    order = addresses.argsort()
    addresses, bits = addresses[order], bits[order]
    return ((addresses[1:] == addresses[:-1]) & (bits[1:] != bits[:-1])).any()


def active(data, mask):
    return data.ravel() if mask is None else data[np.broadcast_to(mask.data, data.shape).astype(bool, copy=False)]


def kernel_lines():
    """The calls that led here from the kernel, innermost first."""
    lines, frame = [], sys._getframe()
    while frame.f_code is not RUN_GRID.__code__:
        if not frame.f_code.co_filename.startswith(PLUMBING):
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return lines


def poison(pointers):
    """NaN, true, or an integer that is far out of range as an index."""
    element = pointers.get_element_ty()
    dtype = np.dtype(interpreter._get_np_dtype(element))
    if element.is_bf16():  # held as its bits
        value = 0x7FC0
    elif element.is_floating():
        value = np.nan
    else:
        value = 1 if dtype.kind == "b" else np.iinfo(dtype).max // 5
    return interpreter.TensorHandle(np.full(pointers.data.shape, value, dtype), element)


def tensors_in(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from tensors_in(argument)
        elif isinstance(argument, torch.Tensor) and argument.numel():
            yield argument


Builder = interpreter.InterpreterBuilder
RUN_GRID = interpreter.GridExecutor.__call__
PLAIN = dict(vars(Builder))


@contextmanager
def sanitized(*, keep=False):
    """Check every interpreted launch. With `keep`, the list that this yields gathers them, with all their accesses."""
    kept, launch = [], None

    def run_grid(executor, *args, **kwargs):
        nonlocal launch
        launch = Launch(executor.fn.__name__, [Region(tensor) for tensor in tensors_in((*args, *kwargs.values()))])
        try:
            RUN_GRID(executor, *args, **kwargs)
        except Exception:
            if launch.fault is None:
                raise
        if faults := [launch.fault] if launch.fault else list(launch.conflicts()):
            raise MemoryFault("\n".join(f"{launch.kernel}: {fault}" for fault in faults))
        if keep:
            kept.append(launch)

    def load(builder, pointers, mask, other, *options):
        launch.record(LOAD, pointers, mask)
        other = poison(pointers) if other is None else other
        return PLAIN["create_masked_load"](builder, pointers, mask, other, *options)

    def store(builder, pointers, values, mask, *options):
        launch.record(STORE, pointers, mask, values)
        return PLAIN["create_masked_store"](builder, pointers, values, mask, *options)

    def update(builder, operation, pointers, values, mask, *options):
        launch.record(ATOMIC, pointers, mask)
        return PLAIN["create_atomic_rmw"](builder, operation, pointers, values, mask, *options)

    def swap(builder, pointers, *operands):
        launch.record(ATOMIC, pointers)
        return PLAIN["create_atomic_cas"](builder, pointers, *operands)

    def barrier(builder):
        launch.phase += 1

    hooks = dict(create_masked_load=load, create_masked_store=store, create_barrier=barrier)
    with (
        mock.patch.multiple(Builder, **hooks, create_atomic_rmw=update, create_atomic_cas=swap),
        mock.patch.object(interpreter.GridExecutor, "__call__", run_grid),
    ):
        yield kept
