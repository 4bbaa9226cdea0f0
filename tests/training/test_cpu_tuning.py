import platform
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from specloop.training.cpu_tuning import attending_by_matmuls

PAGE_FAULTS = """
import resource, torch
from specloop.training.cpu_tuning import reusing_memory

def page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(2**24)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with reusing_memory(torch.device("cpu")):
    print(min(page_faults() for _ in range(12)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
@pytest.mark.slow
def test_a_freed_tensor_s_pages_are_used_again():
    """In a new process, since what earlier tests did to the allocator can keep it from reusing pages."""
    assert int(subprocess.check_output([sys.executable, "-c", PAGE_FAULTS])) < 16  # 64 MB are 32 huge pages


@pytest.mark.parametrize(("length", "mixed", "flash"), [(9, True, False), (9, False, True), (2048, True, True)])
def test_only_short_mixed_texts_keep_their_attention_scores(length, mixed, flash):
    query = torch.randn(1, 2, 9, 8, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    with attending_by_matmuls(torch.zeros(1, length), mixed=mixed):
        found = scaled_dot_product_attention(query, query, query)
    assert ("Flash" in found.grad_fn.name()) == flash
    exact = query.detach().double()
    torch.testing.assert_close(found.double(), (exact @ exact.mT / 8**0.5).softmax(-1) @ exact, rtol=0.03, atol=0.03)
    assert not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    assert "Flash" in scaled_dot_product_attention(query, query, query).grad_fn.name()
