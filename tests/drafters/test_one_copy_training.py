"""A loaded head trains by any route, though it holds its weights in the target's type until then."""

import pytest
import torch

import specloop
from tests.models import tiny_model


@pytest.mark.parametrize("route", ["train", "load_state_dict"])
def test_a_loaded_head_widens_when_it_is_reached_directly(route):
    engine = specloop.Engine(
        specloop.Target(tiny_model(dtype=torch.bfloat16)), drafter=specloop.Eagle3(load_format="dummy")
    )
    before, head = engine.generate([[1, 2, 3]], max_new_tokens=6, trace=True), engine.drafter.head
    edited = {name: values + 1e-4 * (name == "fc.weight") for name, values in head.state_dict().items()}
    if route == "train":
        head.train()
        assert engine.generate([[1, 2, 3]], max_new_tokens=6, trace=True) == before
    else:
        head.load_state_dict(edited)
        assert torch.equal(head.fc.weight, edited["fc.weight"])
    assert head.fc.weight.dtype == torch.float32
