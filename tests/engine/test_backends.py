"""The C kernels change no token, tree or count. They take float32, as real models give."""

import pytest
import torch

from specloop import DraftModel, DynamicTree, Eagle3, Engine, NGram, Rejection, Sampling, StaticTree, Target
from specloop.errors import SpecloopError
from specloop.evaluation.conditions import environment
from specloop_kernels import native
from specloop_kernels.native import library
from tests.models import perturbed, random_prompts, tiny_target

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


@pytest.mark.parametrize("parts", ["ngram", "eagle3"])
@pytest.mark.parametrize(("asked", "backend"), [("auto", "native"), ("native", "native"), ("torch", "torch")])
def test_c_kernels_run_only_on_the_native_backend(parts, asked, backend, monkeypatch):
    target = Target(tiny_target(vocab_size=7, dtype=torch.float32).model, matmul="torch")
    engine = Engine(target, **PARTS[parts](target.model), backend=asked)
    called, call = [], native.call
    monkeypatch.setattr(native, "call", lambda name, *arguments: called.append(name) or call(name, *arguments))
    engine.generate([[1, 2, 1, 2]], max_new_tokens=4, sampling=Sampling(temperature=1.0))
    assert environment(engine)["backend"] == backend
    assert bool(called) == (backend == "native")


def test_without_a_compiler_auto_is_torch_and_native_is_refused(monkeypatch):
    target = tiny_target()
    monkeypatch.setattr(library, "_library", lambda: "there is no C compiler")
    assert environment(Engine(target))["backend"] == "torch"
    with pytest.raises(SpecloopError, match=r"engine\.backend: .* there is no C compiler"):
        Engine(target, backend="native")
