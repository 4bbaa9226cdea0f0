"""The sanitizer catches a planted fault of each kind, passes its mended twin, and has seen every kernel."""

from __future__ import annotations

import re
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from specloop_kernels.runtime import jit, launch, tl
from tests.kernels import sanitizer
from tests.kernels.calls import every_op, layer_calls
from tests.kernels.gpu_plans import H100, gpu_plans
from tests.kernels.sanitizer import MemoryFault, sanitized
from tests.kernels.test_processes import kernels_in_package

# Each of these kernels is sound unless FAULTY.


@jit
def load_past_the_end(x, y, FAULTY: tl.constexpr):
    at = tl.arange(0, 32)
    tl.store(y, tl.sum(tl.load(x + at, mask=at < 16 + FAULTY, other=0), 0))


@jit
def store_before_the_start(x, y, FAULTY: tl.constexpr):
    tl.store(x - FAULTY, 1.0)


@jit
def atomic_past_the_end(x, y, FAULTY: tl.constexpr):
    tl.atomic_add(x + 15 + FAULTY, 1.0)


@jit
def store_between_the_rows_of_a_view(x, y, FAULTY: tl.constexpr):
    tl.store(y + 8 + 3 + FAULTY, 1.0)


@jit
def two_programs_store(x, y, FAULTY: tl.constexpr):
    tl.store(x + tl.program_id(1) * (4 - FAULTY) + tl.arange(0, 4), 1.0)


@jit
def load_what_an_earlier_program_stored(x, y, FAULTY: tl.constexpr):
    own = tl.program_id(1)
    tl.store(x + own + 8 - 7 * FAULTY, tl.load(x + own))


@jit
def store_what_an_earlier_program_loaded(x, y, FAULTY: tl.constexpr):
    own = tl.program_id(1)
    tl.store(x + own, tl.load(x + own + 8 - 7 * FAULTY))


@jit
def load_what_others_add_to(x, y, FAULTY: tl.constexpr):
    tl.atomic_add(x, 1.0)
    tl.debug_barrier()
    tl.store(y + tl.program_id(1), tl.load(x + 1 - FAULTY))


@jit
def reverse_in_place(x, y, FAULTY: tl.constexpr):
    at = tl.arange(0, 16)
    values = tl.load(x + 15 - at)
    if not FAULTY:
        tl.debug_barrier()
    tl.store(x + at, values)


@jit
def read_back(x, y, FAULTY: tl.constexpr):
    tl.store(x + tl.arange(0, 16), 1.0)
    if not FAULTY:
        tl.debug_barrier()
    tl.store(y, tl.load(x + 15))


@jit
def store_twice(x, y, FAULTY: tl.constexpr):
    tl.store(x + tl.arange(0, 16), 1.0)
    if not FAULTY:
        tl.debug_barrier()
    tl.store(x + 15, 2.0)


@jit
def scatter_to_one_address(x, y, FAULTY: tl.constexpr):
    at = tl.arange(0, 16)
    tl.store(x + at // 2, at // (2 - FAULTY))


@jit
def all_store_different_values(x, y, FAULTY: tl.constexpr):
    tl.store(x, tl.program_id(1) * FAULTY)


@jit
def load_before_its_own_store(x, y, FAULTY: tl.constexpr):
    if (tl.program_id(1) == 0) | (FAULTY == 0):
        tl.store(x, 1.0)
    tl.debug_barrier()
    tl.store(y + tl.program_id(1), tl.load(x))


# (the kernel, its programs, the report)
PLANTED = [
    (load_past_the_end, 1, "bounds: load"),
    (store_before_the_start, 1, "bounds: store"),
    (atomic_past_the_end, 1, "bounds: atomic"),
    (store_between_the_rows_of_a_view, 1, "bounds: store"),
    (two_programs_store, 2, "race: store .* and store"),
    (load_what_an_earlier_program_stored, 2, "race: store .* and load"),
    (store_what_an_earlier_program_loaded, 2, "race: load .* and store"),
    (load_what_others_add_to, 2, "race: atomic .* and load"),
    (reverse_in_place, 1, "barrier: load .* and store"),
    (read_back, 1, "barrier: store .* and load"),
    (store_twice, 1, "barrier: store .* and store"),
    (scatter_to_one_address, 1, "overlap: store"),
    (all_store_different_values, 2, "race: store .* and store"),
    (load_before_its_own_store, 2, "race: store .* and load"),
]


@pytest.mark.parametrize(("kernel", "programs", "report"), PLANTED, ids=[each[0].__name__ for each in PLANTED])
def test_a_planted_fault_is_reported(kernel, programs, report, monkeypatch):
    """Nothing here turns the sanitizer on: every test in this folder has it."""
    monkeypatch.setattr(sanitizer, "REDUNDANT_STORES", {"all_store_different_values", "load_before_its_own_store"})
    x, view = torch.zeros(48)[16:32], torch.zeros(4, 8)[:, :4]
    launch(kernel, (1, programs), x, view, FAULTY=0)
    with pytest.raises(MemoryFault, match=f"^{kernel.__name__}: {report}") as caught:
        launch(kernel, (1, programs), x, view, FAULTY=1)
    assert re.search(r"at test_sanitizer\.py:\d+", str(caught.value))


@jit
def copy_masked(x, y):
    at = tl.arange(0, 2)
    tl.store(y + at, tl.load(x + at, mask=at < 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64, torch.bool])
def test_a_masked_load_without_other_is_not_zero(dtype):
    x, y = torch.zeros(2, 2, dtype=dtype)
    launch(copy_masked, (1,), x, y)
    assert y[0] == 0
    assert y[1].isnan() if dtype.is_floating_point else y[1] != 0


@pytest.mark.parametrize("name", ["commit_tokens", "commit_convolution", "prefill_scan/delta", "commit_scan"])
def test_a_real_kernel_fails_without_its_barriers(name):
    with (
        mock.patch.object(sanitizer.Builder, "create_barrier", lambda builder: None),
        pytest.raises(MemoryFault, match="barrier"),
    ):
        every_op("cpu")[name](backend="triton")


@pytest.mark.parametrize(
    ("sizes", "processors"),
    [
        pytest.param({"nodes": 3}, 4, id="small"),
        pytest.param({"nodes": 17, "vocab": 4100, "context": 1100}, 16, id="several blocks", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_is_clean_with_a_gpus_blocks(sizes, processors):
    """The other tests have richer values, but mostly the interpreter's few, large blocks."""
    calls = every_op("cpu", **sizes) | layer_calls("cpu", tokens=17, dtype=torch.float32)  # for several programs
    checked = set()
    with gpu_plans(H100._replace(processors=processors)), sanitized(keep=True) as launches:
        for call in calls.values():
            call(backend="triton")
            checked |= {each.kernel for each in launches if len({access.program for access in each.accesses}) > 1}
            launches.clear()
    assert checked == kernels_in_package(), "calls.every_op must run each kernel with several programs"
