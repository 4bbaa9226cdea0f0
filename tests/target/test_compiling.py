import pytest
import torch

import specloop
from specloop import SpecloopError
from tests.models import random_prompts, reference, static, tiny_model, tokens_of
from tests.target.test_lowering import check_mixed_blocks, checkpoint_like

PROMPTS = random_prompts([9, 1, 14])


@pytest.mark.slow
def test_compiled_layers_share_unbroken_graphs_and_equal_transformers():
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    target = specloop.Target(checkpoint_like("mistral"), compile=True)
    check_mixed_blocks(target)
    engine = static(specloop.Engine(target, drafter=specloop.NGram(), batch_size=2))
    assert tokens_of(engine.generate(PROMPTS, max_new_tokens=8)) == [reference(target.model, p, 8) for p in PROMPTS]
    assert target.execution == "compiled" and not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 2  # one token, and any number


@pytest.mark.gpu
def test_a_compiled_target_decodes_on_a_gpu():
    model = tiny_model(dtype=torch.float32).cuda()
    engine = specloop.Engine(specloop.Target(model, compile=True), drafter=specloop.NGram(), batch_size=2)
    assert tokens_of(engine.generate(PROMPTS, max_new_tokens=24)) == [reference(model, p, 24) for p in PROMPTS]


@pytest.mark.parametrize(
    ("options", "message"),
    [(dict(compile="yes"), "target.compile"), (dict(compile=True, matmul="onednn"), "cannot be 'onednn'")],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(SpecloopError, match=message):
        specloop.Target(tiny_model(), **options)
