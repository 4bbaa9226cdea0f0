"""The native routed matmul and a router's arithmetic, against their twins in float64."""

from functools import partial

import pytest
import torch
from torch import nn

from specloop_kernels import native
from specloop_kernels.layers.routed import routed_matmul
from specloop_kernels.native.blocks import Blocks, round_activations
from specloop_kernels.native.experts import StackedPanels, activate_all, unpacked_linear

pytestmark = pytest.mark.skipif(not native.available(), reason="this machine has no native kernels")
close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4, check_dtype=False)


@pytest.fixture(autouse=True)
def seeded_on_three_threads():
    before = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16, "q8_0", "q4_0"])
@pytest.mark.parametrize("inputs_per_token", [1, 3])
def test_routes_equal_the_twin_and_depend_on_no_other_token(kind, inputs_per_token):
    weights, bias, x = torch.randn(7, 70, 45), torch.randn(7, 70), torch.randn(500, inputs_per_token, 45)
    routes, shares = torch.randint(-1, 8, (500, 3)), torch.rand(500, 3)  # -1 and 7 name no expert
    routes[:, 0] = 2  # one expert has enough rows to be shared among the threads
    if isinstance(kind, str):
        stacked, seen = StackedPanels(Blocks.round(each, kind) for each in weights), round_activations(x)
        weights = torch.stack([each.rows(torch.arange(70)) for each in stacked.experts])
    else:
        weights = weights.to(kind)
        stacked, seen = StackedPanels(weights), x
    expected = routed_matmul(seen.double(), weights.double(), routes, bias=bias.double(), backend="torch")
    close(stacked.multiply(x, routes, bias=bias)[0], expected)
    together, read = stacked.multiply(x, routes, bias=bias, shares=shares)
    close(together, (expected * shares[..., None]).sum(1, keepdim=True))
    assert read == 7
    for rows in (slice(0, 1), slice(3, 8), slice(480, 500)):
        alone, read = stacked.multiply(x[rows], routes[rows], bias=bias, shares=shares[rows])
        assert torch.equal(alone, together[rows])
        assert read == len(set(routes[rows].flatten().tolist()) - {-1, 7})


def test_nan_reaches_only_the_tokens_that_meet_it():
    weights, x = torch.randn(3, 8, 8), torch.randn(3, 1, 8)
    weights[1], x[2] = torch.nan, torch.nan
    result, _ = StackedPanels(weights).multiply(x, torch.tensor([[0, 2], [0, 1], [0, 2]]), shares=torch.ones(3, 2))
    assert result.isnan().flatten(1).sum(1).tolist() == [0, 8, 8]


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="one shape"):
        StackedPanels([torch.ones(4, 8), torch.ones(5, 8)])
    with pytest.raises(ValueError, match="x must have shape"):
        StackedPanels(torch.ones(2, 4, 8)).multiply(torch.ones(1, 3, 8), torch.zeros(1, 2, dtype=torch.int64))


def test_a_routers_matmul_equals_torchs_and_depends_on_no_other_row():
    x, weight, bias = torch.randn(200, 77), torch.randn(13, 77), torch.randn(13)
    together = unpacked_linear(x, weight, bias)
    close(together, nn.functional.linear(x.double(), weight.double(), bias.double()))
    assert torch.equal(unpacked_linear(x[5:6], weight, bias), together[5:6])


@pytest.mark.parametrize("kind", ["sigmoid", "silu", "gelu"])
def test_activations_equal_torchs_wherever_the_element_lies(kind):
    x = torch.cat([8 * torch.randn(99), torch.tensor([-200, 200, torch.nan])])
    together = activate_all(x, kind)
    close(together, getattr(nn.functional, kind)(x.double()), atol=1e-6, equal_nan=True)
    assert torch.equal(torch.cat([activate_all(each, kind) for each in x[:99].split(1)]), together[:99])
