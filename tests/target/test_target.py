import pytest
import torch
from transformers import AutoModelForCausalLM, MambaConfig, T5Config, T5ForConditionalGeneration

import specloop
from specloop import SpecloopError
from specloop.target import Block
from tests.models import FAMILIES, random_prompts, reference, tiny_model, tiny_target, tokens_of

TEXT, TOKENS, PARENTS = random_prompts([9])[0], [7, 8, 9, -1, 10, 11, 0], [-1, 0, 0, -1, 2, 1, 4]
PATHS = {0: [7], 1: [7, 8], 2: [7, 9], 4: [7, 9, 10], 5: [7, 8, 11], 6: [7, 9, 10, 0]}


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_each_node_has_the_logits_and_hidden_states_of_its_own_path(family):
    target = tiny_target(family)
    cache = target.new_cache(slots=1, positions=16)
    target.forward(cache, [Block.prompt(torch.tensor([TEXT]), row=0, start=0, score_last=False)])
    tree = specloop.DraftTree(torch.tensor([TOKENS]), torch.tensor([PARENTS]))
    (output,) = target.forward(cache, [Block(tree.tokens, torch.tensor([len(TEXT)]), *tree.ancestry())], taps=[2, 0, 1])
    for node, path in PATHS.items():
        own = target.model(torch.tensor([TEXT + path]), output_hidden_states=True)
        features = torch.cat([own.hidden_states[tap][0, -1] for tap in (2, 0, 1)])
        # transformers does its softmax and norms in fp32 even for a float64 model.
        torch.testing.assert_close(output.logits[0, node], own.logits[0, -1], atol=2e-5, rtol=1e-5)
        torch.testing.assert_close(output.features[0, node], features, atol=1e-4, rtol=1e-5)


def test_the_callers_model_is_untouched_and_its_weights_are_shared():
    model = tiny_model(dtype=torch.float32).train()
    before = reference(model, TEXT, 8)
    target = specloop.Target(model)
    assert tokens_of(specloop.Engine(target).generate([TEXT], max_new_tokens=8)) == [before]
    assert model.training and model.config._attn_implementation == "eager"
    assert reference(model, TEXT, 8) == before
    model(torch.tensor([TEXT])).logits.sum().backward()
    assert model.lm_head.weight.grad is not None
    assert target._model.model.embed_tokens.weight is model.model.embed_tokens.weight
    assert type(model.lm_head.weight) is torch.nn.Parameter and target.model is model


def test_a_window_that_the_model_ignores_is_ignored():
    model = tiny_model("llama", sliding_window=3)
    outputs = specloop.Engine(specloop.Target(model)).generate([TEXT], max_new_tokens=12)
    assert tokens_of(outputs) == [reference(model, TEXT, 12, use_cache=False)]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (
            lambda: AutoModelForCausalLM.from_config(MambaConfig(hidden_size=8, num_hidden_layers=1, vocab_size=9)),
            "not intercepted",
        ),
        (
            lambda: T5ForConditionalGeneration(T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=9)),
            "encoder-decoder",
        ),
        (lambda: tiny_model("bloom"), "bypasses"),
        (lambda: tiny_model().model, "no language-model head"),
        (lambda: "gpt2", "transformers causal model, got str"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(make, reason):
    with pytest.raises(SpecloopError, match=reason):
        specloop.Target(make())


def test_hidden_mixing_between_tokens_is_caught_at_load():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output + 0.1 * output.cumsum(1))
    with pytest.raises(SpecloopError, match="differ from its own eager logits"):
        specloop.Target(model)


LONGROPE = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[3.0] * 4, rope_theta=1e4)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("phi3", dict(rope_parameters=LONGROPE, original_max_position_embeddings=20), "longrope"),
        ("llama4_text", dict(floor_scale=21), "temperature tuning"),
    ],
)
def test_lengths_past_a_switch_point_are_refused(family, options, cause):
    model = tiny_model(family, **options)
    engine = specloop.Engine(specloop.Target(model), drafter=specloop.NGram(), batch_size=4)
    assert tokens_of(engine.generate([TEXT] * 4, max_new_tokens=11)) == [reference(model, TEXT, 11)] * 4
    with pytest.raises(SpecloopError, match=f"pass 20, where .*{cause}"):
        engine.generate([TEXT], max_new_tokens=12)


def test_a_tap_out_of_range_is_named():
    target = tiny_target()
    with pytest.raises(SpecloopError, match=r"tap 3 .* 0 to 2"):
        target.forward(
            target.new_cache(slots=1, positions=9), [Block.text(torch.tensor([TEXT]), torch.tensor([0]))], [3]
        )
