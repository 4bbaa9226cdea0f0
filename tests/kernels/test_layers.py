"""Norms, rotations and activations against torch in float64 and transformers' own rotations."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers.models.cohere import modeling_cohere
from transformers.models.gpt_neox import modeling_gpt_neox
from transformers.models.llama import modeling_llama

from specloop_kernels.layers.rowwise import ACTIVATIONS, Norm, activate, normalise, rotate
from tests.kernels.test_processes import needs_triton, python

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def strided(shape, dtype, device, scale=1.0):
    """A slice of a wider tensor with its heads outermost, as a merged matmul and a transpose leave it."""
    tokens, heads, width = shape
    return (torch.randn(heads, tokens, 3 * width) * scale).to(device, dtype).transpose(0, 1)[:, :, width : 2 * width]


def reference_norm(x, norm):
    y = (F.layer_norm if norm.centred else F.rms_norm)(x.double(), x.shape[2:], eps=norm.eps)
    return y * (1 if norm.weight is None else norm.weight) + (0 if norm.bias is None else norm.bias)


def assert_rounded_once(result, expected, dtype, atol=3e-6):
    """Within one unit in the last place: Triton's interpreter truncates to bf16 where a GPU rounds."""
    assert result.dtype == dtype
    assert result.is_contiguous()
    torch.testing.assert_close(result.double(), expected, rtol=max(torch.finfo(dtype).eps, 2e-6), atol=atol)


@each_dtype
@pytest.mark.parametrize(
    ("shape", "weights", "biases", "centred", "added"),
    [
        ((3, 1, 576), 1, 0, False, False),
        ((5, 3, 20), 3, 1, True, True),
        ((2, 4, 7), 1, 4, False, True),
        ((1, 1, 20_000), 0, 0, True, False),
        ((1, 2, 1), 2, 0, False, False),
    ],
)
def test_normalise(shape, weights, biases, centred, added, dtype, backend, device):
    x, residual = strided(shape, dtype, device, 30), torch.randn(shape).to(device, dtype) if added else None
    norm = Norm(*(torch.randn(n, shape[2]).to(device) if n else None for n in (weights, biases)), 0.5, centred)
    expected = reference_norm(x, norm) + (residual if added else 0)
    assert_rounded_once(normalise(x, norm, residual=residual, backend=backend), expected, dtype)


def test_layer_norm_survives_a_large_mean(backend, device):
    x, norm = torch.randn(2, 1, 100).to(device) + 1000, Norm(None, None, 1e-5, True)
    assert_rounded_once(normalise(x, norm, backend=backend), reference_norm(x, norm), x.dtype, atol=1e-3)


def rotation(style, angles, width):
    """transformers' rotation of [T, H, D] by `angles` [T, R / 2], and the same as pairs and turns."""
    half = angles.shape[1]
    column = torch.arange(width)
    if style == "interleaved":
        family, angles = modeling_cohere, angles.repeat_interleave(2, 1)
        partner, leads = column ^ 1, column % 2 == 0
    else:
        family, angles = modeling_llama if 2 * half == width else modeling_gpt_neox, angles.repeat(1, 2)
        partner, leads = (column + half) % (2 * half), column < half
    padded = F.pad(angles, (0, width - 2 * half))
    turns = torch.stack([padded.cos(), padded.sin() * (1 - 2 * leads)], dim=1)

    def apply(x):
        return family.apply_rotary_pos_emb(x, x, angles.cos(), angles.sin(), unsqueeze_dim=1)[0]

    return apply, torch.stack([column, partner]).int(), turns.float()


@each_dtype
@pytest.mark.parametrize("centred", [None, False, True])
@pytest.mark.parametrize(("style", "width", "half"), [("half", 96, 48), ("half", 21, 4), ("interleaved", 64, 32)])
def test_rotate_as_transformers(style, width, half, centred, dtype, backend, device):
    x = strided((5, 3, width), dtype, device)
    apply, pairs, turns = rotation(style, torch.rand(5, half, dtype=torch.float64) * 7, width)
    weight, bias = torch.randn(3, width).to(device), torch.randn(1, width).to(device)
    norm = None if centred is None else Norm(weight, bias if centred else None, 1e-6, centred)
    result = rotate(x, pairs.to(device), turns.to(device), norm=norm, backend=backend)
    assert_rounded_once(result.cpu(), apply((reference_norm(x, norm) if norm else x.double()).cpu()), dtype)


@each_dtype
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activate(kind, dtype, backend, device):
    function = partial(F.gelu, approximate="tanh") if kind == "gelu_tanh" else getattr(F, kind)
    x, up = strided((3, 2, 1100), dtype, device, 3), torch.randn(3, 2, 1100).to(device, dtype)
    x[0, 0, :4] = torch.tensor([0, 200, -200, 1e4])
    assert_rounded_once(activate(x, kind, backend=backend), function(x.double()), dtype)
    assert_rounded_once(activate(x, kind, up=up, backend=backend), function(x.double()) * up, dtype)


def test_tanh_keeps_its_precision_near_zero(backend, device):
    x = torch.logspace(-20, 1, 500).to(device)[None, None]
    assert_rounded_once(activate(x, "tanh", backend=backend), x.double().tanh(), x.dtype, atol=0)


@pytest.mark.usefixtures("small_blocks")
def test_rows_wider_than_a_block(backend, device):
    x, other = strided((2, 3, 42), torch.float32, device), strided((2, 3, 42), torch.float32, device)
    norm = Norm(torch.randn(3, 42).to(device), torch.randn(3, 42).to(device), 1e-5, True)
    apply, pairs, turns = rotation("half", torch.rand(2, 21, dtype=torch.float64), 42)
    normed, before = reference_norm(x, norm), x.clone()
    assert_rounded_once(normalise(x, norm, residual=other, backend=backend), normed + other, x.dtype)
    assert_rounded_once(activate(x, "silu", up=other, backend=backend), F.silu(x.double()) * other, x.dtype)
    rotated = rotate(x, pairs.to(device), turns.to(device), norm=norm, backend=backend)
    assert_rounded_once(rotated.cpu(), apply(normed.cpu()), x.dtype)
    assert torch.equal(x, before)


def test_nan_spreads_no_further_than_it_must(backend, device):
    x = torch.randn(2, 2, 8).to(device)
    x[1, 0, 3] = torch.nan
    for kind in ACTIVATIONS:
        assert torch.equal(activate(x, kind, backend=backend).isnan(), x.isnan())
    spoilt = normalise(x, Norm(None, None, 1e-5, False), backend=backend).isnan()
    assert torch.equal(spoilt, x.isnan().any(2, keepdim=True).expand_as(x))


X, PAIRS, TURNS = torch.zeros(2, 3, 4), torch.zeros(2, 4, dtype=torch.int32), torch.zeros(2, 2, 4)
ERRORS = {
    "x must have unit stride": lambda: activate(X.mT, "silu"),
    "width of at least 1": lambda: activate(X[:, :, :0], "silu"),
    "unknown activation 'swish'": lambda: activate(X, "swish"),
    r"up must have shape \[2, 3, 4\]": lambda: activate(X, "silu", up=X[:1]),
    "must be a Norm": lambda: normalise(X, None),
    r"weight must have shape \[3, 4\]": lambda: normalise(X, Norm(torch.ones(2, 4), None, 0.1, False)),
    "bias must be torch.float32": lambda: rotate(X, PAIRS, TURNS, norm=Norm(None, X[0].half(), 0.1, True)),
    "turns must be contiguous": lambda: rotate(X, PAIRS, TURNS.transpose(0, 1)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()


COMPILE = """
import sys, torch
from tests.kernels.calls import layer_calls
from tests.kernels.offline import compile_calls, resources

def compiled(counts, *sizes):
    names = "dtype", "hidden", "heads", "size", "inner"
    calls = [layer_calls("cpu", tokens=count, **dict(zip(names, sizes))) for count in counts]
    return compile_calls(int(sys.argv[1]), [call for each in calls for call in each.values()])

llama = torch.bfloat16, 4096, 32, 128, 14336
for sizes in llama, (torch.float16, 18432, 9, 96, 1001), (torch.float32, 7169, 1, 5120, 8):
    binaries = compiled([1, 5, 16], *sizes)
    assert len(binaries) == len(compiled([5], *sizes)) == 6, "the count of tokens compiled something new"
    assert not [used for used in map(resources, binaries) if used["spilled"] or used["shared"] > 48 * 1024]
"""


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 120])
def test_real_widths_compile_once_without_spills(arch):
    python("-c", COMPILE, str(arch))
