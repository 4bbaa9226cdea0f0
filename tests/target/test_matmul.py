import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import specloop
from specloop.target import matmul
from specloop.target.packed import pack_weights
from tests.models import tiny_model


def checkpoint_like(layer):
    torch.manual_seed(0)
    for parameter in layer.parameters():
        parameter.data = (0.1 * torch.randn_like(parameter)).bfloat16().float()
    return layer


def served(layer, setting):
    matmuls = matmul.Matmuls.choose(setting, torch.device("cpu"), torch.float32)
    if matmuls.native:
        pack_weights(layer)
    matmuls.serve_modules([layer])
    return matmuls.count(layer)


@pytest.mark.parametrize("name", matmul.PACKERS)
@pytest.mark.parametrize("layer", [nn.Linear(70, 33), nn.Linear(576, 192, bias=False), Conv1D(33, 70)], ids=str)
@torch.inference_mode()
def test_packed_matmuls_equal_the_stock_one(name, layer):
    if not matmul.works_here(name):
        pytest.skip(f"this machine has no {name}")
    packed = checkpoint_like(copy.deepcopy(layer))
    exact = copy.deepcopy(packed).double()
    assert served(packed, name) == {name: 1}
    for rows in (1, 2, 8, 15, 200):
        x = torch.randn(1, rows, 2 * getattr(layer, "in_features", 70))[..., ::2]
        torch.testing.assert_close(packed(x).double(), exact(x.double()), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "spoil", [lambda w: w.mul_(1.0001), lambda w: w[3].mul_(2**-20), lambda w: w[0, 0].fill_(2**17)]
)
def test_weights_that_16_bits_would_change_stay_in_32(spoil):
    layer = checkpoint_like(nn.Linear(64, 8))
    spoil(layer.weight.data)
    assert "fbgemm" not in served(layer, "fbgemm")


def test_without_the_private_ops_the_stock_matmul_serves(monkeypatch):
    monkeypatch.setattr(matmul, "works_here", lambda name: False)
    assert served(nn.Linear(4, 4), "auto") == {"torch": 1}
    with pytest.raises(specloop.SpecloopError, match="onednn suits no layer"):
        specloop.Target(tiny_model(dtype=torch.float32), matmul="onednn")
