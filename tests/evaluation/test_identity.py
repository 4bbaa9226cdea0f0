"""A cache entry belongs to exactly the model that made it."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from specloop import Drafter, DraftTree, Engine, NGram, SpecloopError, Target
from specloop.evaluation import Rollout
from tests.models import random_prompts, reference, tiny_model, tokens_of

PROMPTS = random_prompts([5, 9])


@pytest.fixture
def answers(tmp_path):
    return lambda target: Rollout(target, PROMPTS, max_new_tokens=8, cache_dir=tmp_path)


def expected(model):
    return [reference(model, prompt, 8) for prompt in PROMPTS]


def through_data(model):
    model.lm_head.weight.data += torch.randn_like(model.lm_head.weight)


def through_numpy(model):
    model.model.layers[0].mlp.up_proj.weight.detach().numpy()[:] *= -1


def by_a_new_parameter(model):
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)


def by_a_new_module(model):
    model.lm_head = torch.nn.Sequential(model.lm_head)


@pytest.mark.parametrize("edit", [through_data, through_numpy, by_a_new_parameter, by_a_new_module])
def test_weights_edited_after_the_target_was_made_are_refused(answers, edit):
    target = Target(model := tiny_model(dtype=torch.float32))
    edit(model)
    with pytest.raises(SpecloopError, match="refresh_weights"):
        answers(target)


class Adapter(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return -self.inner(x)


CHANGES = {
    "a hook": lambda model, _: model.model.layers[0].mlp.register_forward_hook(lambda _m, _i, out: 0 * out),
    "a pre-hook": lambda model, _: model.model.norm.register_forward_pre_hook(lambda _m, given: -given[0]),
    "an adapter": lambda model, _: setattr(model.model.layers[0], "mlp", Adapter(model.model.layers[0].mlp)),
    "a patched method": lambda model, _: setattr(model.model.layers[1].mlp, "forward", lambda x: 3 * x),
    "a patched class": lambda _, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda _self, x: 3 * x),
    "a patched function": lambda _, patch: patch.setattr(modeling_llama, "rotate_half", lambda x: x),
    "an attribute": lambda model, _: setattr(model.model.layers[0].self_attn, "scaling", 3.0),
    "an unsaved buffer": lambda model, _: model.model.rotary_emb.inv_freq.mul_(0.1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_with_the_same_weights_gets_its_own_answers(answers, monkeypatch, change):
    stock, model = expected(tiny_model()), tiny_model()
    assert tokens_of(answers(Target(tiny_model())).outputs) == stock
    with monkeypatch.context() as patch:
        CHANGES[change](model, patch)
        rollout = answers(target := Target(model))
        assert tokens_of(rollout.replay(Engine(target, drafter=NGram()))) == expected(model) != stock
    assert any("No rollout is cached" in note for note in rollout.notes) == (list(CHANGES).index(change) < 5)
    assert tokens_of(answers(Target(tiny_model())).outputs) == stock


def test_a_hook_that_is_switched_on_later_finds_no_earlier_answers(answers, tmp_path):
    model, factor = tiny_model(), [1]
    model.model.norm.register_forward_hook(lambda _module, _inputs, output: factor[0] * output)
    target = Target(model)
    for factor[0] in (1, -1):
        assert tokens_of(answers(target).outputs) == expected(model)


def test_an_empty_drafter_drafts(answers):
    class Store(Drafter):
        taps = (1,)

        def __len__(self):
            return 0

        def propose(self, sequences, budget):
            return DraftTree.from_chain(sequences.roots, sequences.roots[:, None])

    engine = Engine(target := Target(tiny_model()), drafter=Store())
    for outputs in (engine.generate(PROMPTS, max_new_tokens=8), answers(target).replay(engine)):
        assert all(sum(output.proposed_per_step) for output in outputs)
