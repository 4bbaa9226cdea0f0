"""The check at load on models so deep that rounding alone passes its fixed bound."""

from functools import cache
from unittest import mock

import pytest
import torch

from specloop import SpecloopError
from specloop.target import CachedAttention, Target, matmul, runner, survey
from specloop.target.lowering import rewrites
from tests.models import tiny_model
from tests.parallel.ranks import launch

LAYERS = 16
ROUTED = dict(num_experts=32, num_experts_per_tok=2)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """The graph that a GPU gets, whose ops round to 16 bits."""
    monkeypatch.setattr(runner, "_is_gpu", lambda device: True)
    monkeypatch.setattr(matmul, "works_here", lambda name: False)


@cache
def deep_model(family="llama"):
    """Large weights make each layer amplify the errors of those before it."""
    options = ROUTED if family == "qwen3_moe" else {}
    return tiny_model(family, dtype=torch.bfloat16, num_hidden_layers=LAYERS, initializer_range=0.6, **options)


@torch.inference_mode()
def tree_error(target):
    found, expected = target._probe_pass()[0].double(), target._probe_reference().double()
    return float((found - expected).norm() / expected.norm())


@pytest.mark.sample(1)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_rounding_past_the_fixed_bound_keeps_the_fused_pass(family):
    target = Target(deep_model(family))
    assert target.runner.kind == "fused" and not target.runner.slowdown
    assert survey.COARSE_ROUNDING < tree_error(target) < target.rounding_bound


def test_a_shallow_model_keeps_the_fixed_bound():
    assert Target(tiny_model(dtype=torch.bfloat16)).rounding_bound == survey.COARSE_ROUNDING


def wrong_scale(attention, attend, *tensors, **options):
    return attend(attention, *tensors, **options | {"scaling": 2 * options["scaling"]})


def one_wrong_token(attention, attend, *tensors, **options):
    output = attend(attention, *tensors, **options).clone()
    output[:, 4:5] = (
        output[:, 3:4] if output.shape[1] == 5 else output[:, 4:5]
    )  # the tree's last node gets its cousin's
    return output


def nan_output(attention, attend, *tensors, **options):
    return attend(attention, *tensors, **options) * torch.nan


FAULTS = [(one_wrong_token, "llama", 9), (wrong_scale, "llama", 0), (nan_output, "llama", LAYERS - 1)]


@pytest.mark.sample(1)
@pytest.mark.parametrize(("fault", "family", "layer"), [*FAULTS, (one_wrong_token, "qwen3_moe", 3)])
def test_a_fault_in_one_layers_fused_attention_is_still_found(monkeypatch, fault, family, layer):
    attend = CachedAttention.__call__

    def faulty(attention, *tensors, **options):
        if options.get("call") == layer:  # which only the fused pass names
            return fault(attention, attend, *tensors, **options)
        return attend(attention, *tensors, **options)

    monkeypatch.setattr(CachedAttention, "__call__", faulty)
    target = Target(deep_model(family))
    assert target.runner.kind == "modules"
    assert "other values" in target.execution or "failed the check at load" in target.execution


@pytest.mark.slow
def test_a_small_fault_in_every_norm_is_still_found(monkeypatch):
    norm = rewrites.Norm
    monkeypatch.setattr(rewrites, "Norm", lambda weight, *rest: norm(1.02 * weight, *rest))
    assert Target(deep_model()).runner.kind == "modules"


@pytest.mark.slow
def test_a_fault_that_no_slower_way_avoids_is_still_refused(monkeypatch):
    attend = CachedAttention.__call__
    monkeypatch.setattr(CachedAttention, "__call__", lambda self, *a, **k: one_wrong_token(self, attend, *a, **k))
    with pytest.raises(SpecloopError, match="differ from its own eager logits"):
        Target(deep_model())


@pytest.mark.slow
def test_each_stage_checks_its_own_layers_and_all_take_one_verdict(tmp_path):
    deep_model().save_pretrained(tmp_path)
    attend = CachedAttention.__call__

    def faulty(attention, *tensors, **options):
        if options["module"].layer_idx == 2:
            return one_wrong_token(attention, attend, *tensors, **options)
        return attend(attention, *tensors, **options)

    def verdicts(parallel):
        target = parallel.load_target(tmp_path, dtype="bfloat16")
        honest = target._layers_agree()
        with mock.patch.object(CachedAttention, "__call__", faulty):
            return honest, target._layers_agree()

    assert launch(verdicts, pipeline=2) == [(True, False)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_on_a_gpu_each_layer_differs_by_rounding_alone(family, dtype):
    sizes = dict(hidden_size=1024, intermediate_size=2048, head_dim=128, num_hidden_layers=48, initializer_range=0.04)
    model = tiny_model(family, dtype=dtype, **sizes, **(ROUTED if family == "qwen3_moe" else {})).cuda()
    if family == "qwen3_moe":
        model.config._experts_implementation = "grouped_mm"
    target = Target(model)
    assert target.runner.kind == "fused" and not target.runner.slowdown
    assert target._layers_agree()
