"""The routed matmul against a loop over the routes in float64."""

import pytest
import torch

from specloop_kernels.backend import HAS_TRITON
from specloop_kernels.layers import routed
from specloop_kernels.layers.routed import routed_matmul
from tests.kernels.test_processes import python

TOLERANCES = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-5, torch.float64: 1e-12}


def by_loop(x, weights, experts, bias):
    out = torch.zeros(*experts.shape, weights.shape[1], dtype=torch.float64)
    for token, choices in enumerate(experts.tolist()):
        for route, expert in enumerate(choices):
            if 0 <= expert < len(weights):
                out[token, route] = weights[expert].double() @ x[token, route % x.shape[1]].double()
                out[token, route] += 0 if bias is None else bias[expert].double()
    return out


def check(device, backend, experts, *, count, dtype=torch.float32, shared=True, transposed=False, sizes=(21, 37)):
    outputs, inputs = sizes
    x = torch.randn(len(experts), 1 if shared else experts.shape[1], inputs).to(dtype)
    weights = (torch.randn(count, inputs, outputs).mT if transposed else torch.randn(count, outputs, inputs)).to(dtype)
    bias = torch.randn(count, outputs).to(dtype) if transposed else None
    moved = [None if each is None else each.to(device) for each in (x, weights, experts, bias)]
    found = routed_matmul(*moved[:3], bias=moved[3], backend=backend)
    assert found.dtype == dtype
    tolerance = TOLERANCES[dtype]
    expected = by_loop(x, weights, experts, bias)
    torch.testing.assert_close(found.cpu().double(), expected, rtol=tolerance, atol=tolerance * inputs**0.5)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("shared", "transposed"), [(True, False), (False, True)])
def test_it_equals_a_loop(device, backend, dtype, shared, transposed):
    check(device, backend, torch.randint(5, (7, 3)), count=5, dtype=dtype, shared=shared, transposed=transposed)


ROUTINGS = {
    "one route": lambda: torch.tensor([[2]]),
    "all to the last expert": lambda: torch.full((35, 1), 2),
    "the most partial tiles": lambda: (torch.arange(68) % 4)[:, None],
    "more tiles than neighbours": lambda: torch.randint(3, (70, 2)),
    "some to no expert": lambda: torch.tensor([[-1, 0], [3, 2], [2**40, 1], [-(2**40), 3]]),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("routing", ROUTINGS)
def test_any_routing_fills_every_row(device, backend, routing):
    check(device, backend, ROUTINGS[routing](), count=3, sizes=(17, 20))


def test_an_expert_that_nobody_chose_and_a_failed_token_spoil_nothing(device, backend):
    x, weights = torch.randn(4, 1, 16, device=device), torch.randn(3, 8, 16, device=device)
    experts = torch.tensor([[0], [2], [0], [2]], device=device)
    expected = routed_matmul(x, weights, experts, backend=backend)
    weights[1] = x[0] = expected[0] = torch.nan
    found = routed_matmul(x, weights, experts, backend=backend)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
@pytest.mark.parametrize("tokens", [3, 40])
def test_a_gpus_tiles_give_the_same(monkeypatch, tokens):
    with monkeypatch.context() as on_gpu:
        on_gpu.setattr(routed.runtime, "is_interpreted", lambda device: False)
        tiles = routed._tiles(torch.empty(0, dtype=torch.bfloat16), torch.empty(2, 0, 0), 2 * tokens)
    monkeypatch.setattr(routed, "_tiles", lambda *_: tiles)
    assert tiles["ROWS"] == (16 if tokens == 3 else 64)
    check("cpu", "triton", torch.randint(2, (tokens, 2)), count=2, dtype=torch.bfloat16, sizes=(130, 136))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("tokens", "transposed"), [(1, False), (9, True), (700, False), (700, True)])
def test_many_experts_on_a_gpu(dtype, tokens, transposed):
    experts = torch.rand(tokens, 60).topk(4).indices
    check("cuda", "triton", experts, count=60, dtype=dtype, transposed=transposed, sizes=(328, 520))


REAL_SHAPES = """
import torch
from tests.kernels.calls import routed_call
from tests.kernels.offline import compile_calls, fits, resources

shape = dict(dtype=torch.bfloat16, experts=128, routes=8, outputs=1536, inputs=2880)
calls = [routed_call("cpu", tokens=tokens, **shape) for tokens in (1, 16, 17, 777, 1024)]
for arch in (80, 89):
    binaries = compile_calls(arch, calls)
    assert len(binaries) == 3 and all(fits({"arch": arch} | resources(each)) for each in binaries)
    assert all("mma" in each.asm["ptx"] and "cp.async" in each.asm["ptx"] for each in binaries[1:])
"""


@pytest.mark.slow
@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
def test_a_real_shape_compiles_to_two_pipelined_matmuls_at_any_count_of_tokens():
    python("-c", REAL_SHAPES)


def test_errors_name_their_cause():
    x, weights, experts = torch.zeros(2, 2, 4), torch.zeros(3, 5, 4), torch.zeros(2, 3, dtype=torch.int64)
    with pytest.raises(ValueError, match="one row for each token or for each route"):
        routed_matmul(x, weights, experts)
    with pytest.raises(ValueError, match=r"bias must have shape \[3, 5\]"):
        routed_matmul(x[:, :1], weights, experts, bias=torch.zeros(5))
    with pytest.raises(ValueError, match="must not be empty"):
        routed_matmul(x[:, :1], weights[:0], experts)
