"""The matmul over integer blocks. The `gguf` package is the oracle for the blocks' values and for their rounding."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specloop_kernels import native
from specloop_kernels.native.blocks import BLOCK_TYPES, ROUNDED_TYPES, Blocks, integer_matmul, round_activations
from specloop_kernels.native.panels import Panels
from specloop_kernels.native.program import Program

pytestmark = pytest.mark.skipif(not native.available(), reason="no C compiler")

# Where a block keeps its fp16 numbers, which random bytes would make NaN.
HALVES = {"q4_1": (0, 2), "q5_1": (0, 2), "q4_k": (0, 2), "q5_k": (0, 2), "q6_k": (208,)}


def gguf_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


def random_blocks(name, outputs, count, seed=0):
    """Every code and scale occurs, the extreme ones too. Returns the blocks and their values."""
    rng, size = np.random.default_rng(seed), BLOCK_TYPES[name]
    data = rng.integers(256, size=(outputs, count, size.bytes), dtype=np.uint8)
    for place in HALVES.get(name, (0,)):
        data[..., place : place + 2] = rng.normal(0, 0.01, (outputs, count, 1)).astype(np.float16).view(np.uint8)
    data = data.reshape(outputs, -1)
    values = torch.from_numpy(gguf.dequantize(data, gguf_type(name)))
    return Blocks(torch.from_numpy(data), name, count * size.inputs), values


def multiply(x, *weights, **options):
    program = Program()
    matrices = [(Panels(weight), None) for weight in weights]
    program.finish(program.multiply(program.input(1, x.shape[1]), matrices, **options))
    return program(x[:, None])[0][:, 0]


def assert_is_twin(found, x, values):
    expected = integer_matmul(x, values.double())
    size = round_activations(x).abs().double() @ values.abs().double().T
    assert ((found - expected).abs() <= 2e-6 * size + 1e-30).all()


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_panels_keep_the_stored_values(name):
    blocks, values = random_blocks(name, 37, 3)
    panels = Panels(blocks)
    assert panels.block_type == name and torch.equal(panels.rows(torch.arange(37)), values)
    assert panels.data.nbytes <= 1.03 * blocks.data.nbytes * 64 / 37


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_selected_rows_keep_their_type_and_values(name):
    blocks, values = random_blocks(name, 150, 3)
    ids = torch.randperm(150, generator=torch.Generator().manual_seed(0))[:45]
    selected = Panels(blocks).select(ids)
    assert selected.block_type == name and torch.equal(selected.rows(torch.arange(45)), values[ids])
    assert selected.data.nbytes == Panels(Blocks(blocks.data[ids], name, blocks.inputs)).data.nbytes
    with pytest.raises(IndexError, match="from 0 to 149"):
        Panels(blocks).select(torch.tensor([150]))


@pytest.mark.parametrize("name", ROUNDED_TYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_gives_llama_cpps_bytes(name, dtype):
    weight = torch.randn(70, 96, generator=torch.Generator().manual_seed(0)).to(dtype)
    weight[0], weight[1, :32], weight[2, :32] = 0, torch.arange(32) * 8.0 - 127, torch.arange(32) - 15.5
    weight[3, :32] = torch.tensor([127, *(np.arange(31) - 15.5)])  # ties
    expected = gguf.quantize(weight.float().numpy(), gguf_type(name))
    assert np.array_equal(Blocks.round(weight, name).data.numpy(), expected)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_every_count_of_rows_equals_the_twin_and_each_row_alone(name):
    blocks, values = random_blocks(name, 45, 2)
    x = torch.randn(500, blocks.inputs, generator=torch.Generator().manual_seed(1))
    x[1], x[2], x[3] = 0, 3, -3  # codes of 127 throughout would saturate a careless sum
    together = multiply(x, blocks)
    assert_is_twin(together, x, values)
    for rows in [*range(1, 15), 25]:
        assert torch.equal(multiply(x[-rows:], blocks), together[-rows:])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(ROUNDED_TYPES), st.integers(1, 70), st.integers(1, 130), st.integers(1, 30))
def test_odd_sizes(name, outputs, inputs, rows):
    generator = torch.Generator().manual_seed(inputs)
    weight, x = torch.randn(outputs, inputs, generator=generator), torch.randn(rows, inputs, generator=generator)
    padded = torch.nn.functional.pad(weight, (0, -inputs % 32)).numpy()
    values = torch.from_numpy(gguf.dequantize(gguf.quantize(padded, gguf_type(name)), gguf_type(name)))[:, :inputs]
    blocks = Blocks.round(weight, name)
    assert torch.equal(Panels(blocks).rows(torch.arange(outputs)), values)
    assert_is_twin(multiply(x, blocks), x, values)


@pytest.mark.parametrize("rows", [1, 20])
def test_one_op_takes_matrices_of_several_types(rows):
    (first, _), (second, _) = random_blocks("q4_k", 40, 1), random_blocks("q6_k", 40, 1)
    floats, x = torch.randn(7, 256), torch.randn(rows, 256)
    apart = [multiply(x, weight) for weight in (first, floats, second)]
    assert torch.equal(multiply(x, first, floats, second), torch.cat(apart, 1))
    gated = multiply(x, first, second, activation="silu", gated=True)
    torch.testing.assert_close(gated, torch.nn.functional.silu(apart[0]) * apart[2])


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(name, poison):
    blocks, values = random_blocks(name, 9, 2)
    x = torch.randn(3, blocks.inputs)
    clean = multiply(x, blocks)
    x[1, 40] = poison
    found = multiply(x, blocks)
    assert found[1].isnan().all() and integer_matmul(x, values)[1].isnan().all()
    assert torch.equal(found[::2], clean[::2])


@pytest.mark.parametrize("name", ROUNDED_TYPES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_output_alone(name, poison):
    weight = torch.randn(5, 64)
    weight[3, 33] = poison
    assert multiply(torch.randn(2, 64), Blocks.round(weight, name)).isnan().tolist() == [[0, 0, 0, 1, 0]] * 2


def test_bad_blocks_are_refused():
    data = torch.zeros(2, 18, dtype=torch.uint8)
    for arguments, message in [((data, "q2_k", 32), "q8_0, q4_0"), ((data, "q4_0", 33), "36 bytes, got 18")]:
        with pytest.raises(ValueError, match=message):
            Blocks(*arguments)
    with pytest.raises(ValueError, match="choose one of q8_0, q4_0"):
        Blocks.round(torch.zeros(2, 256), "q4_k")
