"""Quantising to e4m3, against a search of all its values in float64."""

import pytest
import torch

from specloop_kernels.layers.fp8 import CODES, quantise
from specloop_kernels.layers.rowwise import Norm

VALUES = torch.arange(127, dtype=torch.uint8).view(CODES).double()  # 0 to 448, in rising order


def nearest(x):
    """Of two that are equally near, the even code."""
    distances = (x.abs()[..., None] - VALUES).abs() + 1e-12 * (torch.arange(127) % 2)
    return VALUES[distances.argmin(-1)] * x.sign()


def on_host(result):
    return result.codes.cpu().double(), result.scales.cpu().double()


def test_every_bf16_value_takes_its_nearest_code(device, backend):
    """With a peak of 448 the scale is 1, so this has every tie, carry and subnormal."""
    values = torch.arange(0x3980, 0x43E1, dtype=torch.int16).view(torch.bfloat16)
    x = torch.stack([values, -values])[:, None]
    codes, scales = on_host(quantise(x.to(device), backend=backend))
    assert values[-1] == 448 and scales.tolist() == [[1], [1]]
    assert torch.equal(codes, nearest(x[:, 0].double()))


@pytest.mark.parametrize("width", [1, 48, 1000])
def test_each_token_has_its_own_scale(device, backend, width):
    wide = (torch.randn(5, 1, width + 3) * 10.0 ** torch.arange(-6, 9, 3)[:, None, None]).bfloat16()
    x = wide[:, :, 3:]
    codes, scales = on_host(quantise(wide.to(device)[:, :, 3:], backend=backend))
    assert torch.equal(scales, (x.double().abs().amax(2) / 448).bfloat16().double())
    assert torch.equal(codes, nearest(x[:, 0].double() / scales))


def test_zeros_stay_zeros_and_a_failed_token_stays_failed(device, backend):
    x = torch.ones(4, 1, 20, dtype=torch.bfloat16)
    x[0], x[1, 0, 7], x[2, 0, 19] = 0, torch.nan, -torch.inf
    codes, scales = on_host(quantise(x.to(device), backend=backend))
    assert scales.isfinite().flatten().tolist() == [True, False, False, True]
    assert not codes[0].any() and (codes[3] == 448).all()


@pytest.mark.parametrize("prologue", ["residual", "rms", "layer_norm", "silu", "gelu"])
def test_the_op_before_it_is_part_of_the_launch(device, backend, prologue):
    x, other = torch.randn(6, 1, 2 * 72).bfloat16().to(device).chunk(2, dim=2)
    weight, bias = torch.randn(2, 1, 72, device=device)
    total, functions = x + other, torch.nn.functional
    options, exact = {
        "residual": (dict(residual=other), total.float()),
        "rms": (
            dict(residual=other, norm=Norm(weight, None, 0.1, False)),
            functions.rms_norm(total.float(), [72], weight[0], 0.1),
        ),
        "layer_norm": (
            dict(norm=Norm(weight, bias, 0.1, True)),
            functions.layer_norm(x.float(), [72], weight[0], bias[0], 0.1),
        ),
        "silu": (dict(kind="silu", up=other), functions.silu(x.float()) * other),
        "gelu": (dict(kind="gelu"), functions.gelu(x.float())),
    }[prologue]
    result = quantise(x, **options, backend=backend)
    assert torch.equal(result.total, total) if "residual" in options else result.total is None
    (codes, scales), exact = on_host(result), exact[:, 0].bfloat16().cpu().double()
    torch.testing.assert_close(scales, exact.abs().amax(1, keepdim=True) / 448, rtol=2**-7, atol=0)
    assert (codes != nearest(exact / scales)).double().mean() < 0.01  # the last bit of a float32 can tip a rounding
    torch.testing.assert_close(codes * scales, exact, rtol=2**-4 + 2**-7, atol=1e-4)


def test_errors_name_their_cause():
    x = torch.zeros(2, 1, 16, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="unknown activation None"):
        quantise(x, up=x)
    with pytest.raises(ValueError, match="least_peak must be positive"):
        quantise(x, least_peak=0)
    with pytest.raises(ValueError, match=r"residual must have shape \[2, 1, 16\]"):
        quantise(x, residual=x[:1])
