"""A CPU stands in for a GPU that has no native grouped matmul."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specloop.target import experts
from specloop.target.experts import ExpertsSwitch
from tests.host_reads import no_host_reads
from tests.models import tiny_model

TOKENS = torch.tensor([[5, 9, 2]])


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(experts, "_grouped_mm_waits", lambda weight: True)


def routed_model(family="mixtral", implementation="grouped_mm"):
    model = tiny_model(family, dtype=torch.float32)
    model.config._experts_implementation = implementation
    return model


@torch.inference_mode()
def groups(model, *, prefill=False):
    """Whether a pass over TOKENS runs a grouped matmul."""
    with ExpertsSwitch(model).for_pass(TOKENS.numel(), prefill=prefill), Operators() as operators:
        model(TOKENS)
    return any("grouped_mm" in name for name in operators.names)


@pytest.mark.usefixtures("waits")
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
@torch.inference_mode()
def test_a_step_reads_nothing_on_the_host_and_equals_eager_experts(family):
    model, eager = routed_model(family), routed_model(family, "eager")
    assert not groups(model) and groups(model, prefill=True)
    states = torch.randn(1, 3, model.config.hidden_size)
    with ExpertsSwitch(model).for_pass(3, prefill=False), no_host_reads():
        result = model.model.layers[0].mlp(states)
    torch.testing.assert_close(result, eager.model.layers[0].mlp(states))
    assert model.config._experts_implementation == "grouped_mm"


@pytest.mark.usefixtures("waits")
@pytest.mark.parametrize("shortfall", [0, 1])
def test_copies_of_the_weights_are_bounded(monkeypatch, shortfall):
    model = routed_model()
    copied = model.model.layers[0].mlp.experts.gate_up_proj[[0, 1] * TOKENS.numel()]
    monkeypatch.setattr(experts, "_COPY_BYTES", copied.nbytes - shortfall)
    assert groups(model) == bool(shortfall)


def test_a_cpu_never_copies():
    assert groups(routed_model())


@pytest.mark.usefixtures("waits")
def test_a_choice_of_eager_stands():
    model = routed_model(implementation="eager")
    with ExpertsSwitch(model).for_pass(1, prefill=False):
        assert model.config._experts_implementation == "eager"
