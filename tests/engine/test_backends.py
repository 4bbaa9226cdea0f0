"""The C kernels around the forward pass change no token, tree or count. They take float32, as real models give."""

import pytest
import torch

from specloop import DraftModel, DynamicTree, Eagle3, Engine, NGram, Rejection, Sampling, StaticTree
from specloop_kernels import native
from tests.models import perturbed, random_prompts, static, tiny_target

pytestmark = pytest.mark.skipif(not native.available(), reason="no C compiler")

PARTS = {
    "ngram": lambda model: {"drafter": NGram(), "tree": StaticTree()},
    "eagle3": lambda model: {
        "drafter": Eagle3(load_format="dummy", vocab_size=5),
        "tree": DynamicTree(nodes=6, depth=3, top_k=3, keep_above=0.02, expand_above=0.1),
    },
    "rejection": lambda model: {"drafter": DraftModel(perturbed(model)), "tree": StaticTree(), "verifier": Rejection()},
}


@pytest.mark.parametrize("top_p", [1, 0.8])
@pytest.mark.parametrize("parts", PARTS)
def test_c_decodes_as_torch_does(parts, top_p):
    target, prompts = tiny_target(vocab_size=7, dtype=torch.float32), random_prompts([2, 9, 4], vocab=7)
    sampling = [Sampling(), Sampling(temperature=0.8, top_p=top_p), Sampling(temperature=2.0)]
    found, expected = (
        Engine(target, **PARTS[parts](target.model), batch_size=2, backend=backend).generate(
            prompts, max_new_tokens=10, sampling=sampling, trace=True
        )
        for backend in ("auto", "torch")
    )
    assert found == expected and [each.trees for each in found] == [each.trees for each in expected]
    assert any(sum(each.accepted_per_step) for each in found)


def test_only_auto_with_free_shapes_asks_for_c():
    engines = Engine(tiny_target()), Engine(tiny_target(), backend="torch"), static(Engine(tiny_target()))
    sequences = [engine._buffers.make(engine, 1, 4, None).stepper.sequences for engine in engines]
    assert [(each.backend, each.kernels) for each in sequences] == [("torch", "native"), *[("torch", "torch")] * 2]
