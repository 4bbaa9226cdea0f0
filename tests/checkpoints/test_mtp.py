"""The modules inside DeepSeek-V3 and GLM-4-MoE checkpoints, against transformers' own reader and MTP model."""

import json
import re
from itertools import product

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from specloop import MTP, Chain, Engine, SpecloopError, Target
from specloop.drafters.mtp.checkpoint import has_mtp
from tests.checkpoints.setting import DROP, config_of, edited, serve_as_hub, tensors_of
from tests.drafters.test_learned import record_drafts
from tests.models import random_prompts, reference, tiny_model, tiny_target

LAYERS, MODULES = 2, 3
YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=32, mscale_all_dim=1.0)
OPTIONS = {
    "deepseek_v3": dict(rope_parameters=YARN),
    "glm4_moe": dict(use_qk_norm=True, attention_bias=True, partial_rotary_factor=0.75),
}


def load_mtp(folder, target, **options):
    drafter = MTP(checkpoint=folder, **options)
    drafter.default_depth(target)  # reads the checkpoint
    drafter.widen()
    return drafter.head


def write_checkpoint(family, folder):
    """A deeper model's files give the blocks in the published naming; the rest of each module is added here."""
    model = tiny_model(family, vocab_size=6, num_hidden_layers=LAYERS + MODULES, **OPTIONS[family])
    model.save_pretrained(folder)
    tensors = tensors_of(folder)
    for layer in range(LAYERS, LAYERS + MODULES):
        own = {f"{norm}.weight": torch.ones(32) for norm in ("enorm", "hnorm", "shared_head.norm")}
        own |= {"eh_proj.weight": torch.randn(32, 64) / 8, "shared_head.head.weight": tensors["lm_head.weight"]}
        own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors |= {f"model.layers.{layer}.{name}": tensor.double().clone() for name, tensor in own.items()}
    for tensor in tensors.values():
        if tensor.ndim == 1:  # norms and biases
            tensor += 0.3 * torch.randn(tensor.shape)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = config_of(folder) | dict(num_hidden_layers=LAYERS, num_nextn_predict_layers=MODULES)
    config.pop("num_mtp_layers", None)
    (folder / "config.json").write_text(json.dumps(config))


def target_from(folder):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
    )
    # transformers finds the modules by this pattern, which names the layers of the full-size models.
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{LAYERS + index}.*" for index in range(MODULES)]
    return Target(model)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    found = {}
    for family in OPTIONS:
        write_checkpoint(family, folder := tmp_path_factory.mktemp(family))
        found[family] = folder, target_from(folder)
    return found


def transformers_logits(oracle, model, text, path, reused):
    """The logits after `path`, where `text` is committed."""
    tokens, positions = torch.tensor([text]), torch.arange(1, len(text))[None]
    states = model(tokens[:, :-1], output_hidden_states=True).hidden_states[-1]
    cache = MtpCache(config=model.config.get_mtp_config())
    if not reused:
        drafted, logits, _ = oracle(tokens[:, 1:], states, torch.ones_like(positions), positions, cache)
        assert drafted[0, : len(path)].tolist() == path
        return logits[0, len(path)]
    states = oracle.forward_layer(0, states, positions, cache, input_ids=tokens[:, 1:])
    for position, token in enumerate(path, start=len(text)):
        row = torch.tensor([[position]])
        states = oracle.forward_layer(0, states[:, -1:], row, cache, input_ids=torch.tensor([[token]]))
    return model.lm_head(states[0, -1])


@pytest.mark.parametrize("modules", [None, 1])
@pytest.mark.parametrize("family", OPTIONS)
@torch.no_grad()
def test_draft_logits_equal_those_of_transformers(monkeypatch, published, family, modules):
    (_, target), drafter, seen = published[family], MTP(modules=modules), record_drafts(monkeypatch)
    prompts = random_prompts([1, 7], vocab=6)
    engine = Engine(target, drafter=drafter, tree=Chain(depth=MODULES), batch_size=2, max_num_tokens=4)
    outputs = engine.generate(prompts, max_new_tokens=9)
    assert [output.token_ids for output in outputs] == [reference(target.model, prompt, 9) for prompt in prompts]
    assert not drafter.needs_training and drafter.head.borrowed == {"embed_tokens", "lm_head"}
    assert {len(path) for _, path, _ in seen} == {0, 1, 2}
    oracle = MtpModel.from_pretrained(target.model).eval()
    if modules == 1 and not hasattr(oracle, "forward_layer"):
        pytest.skip("this release of transformers cannot run one module again")
    for text, path, logits in seen:
        expected = transformers_logits(oracle, target.model, text, path, reused=modules == 1)
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", OPTIONS)
def test_an_export_has_the_published_names_and_values(published, tmp_path, family):
    (folder, target), drafter = published[family], MTP()
    drafter.attach(target, Chain(depth=1))
    drafter.save(tmp_path, dtype=torch.float64)
    own = re.compile(r"model\.layers\.[234]\.(?!embed_tokens|shared_head\.head)")
    expected = {name: tensor for name, tensor in tensors_of(folder).items() if own.match(name)}
    torch.testing.assert_close(tensors_of(tmp_path), expected, rtol=0, atol=0)
    again = load_mtp(str(tmp_path), target)
    torch.testing.assert_close(again.tensors(), drafter.head.tensors(), rtol=0, atol=0)
    assert again.config.rope_parameters == target.model.config.rope_parameters
    drafter.save(tmp_path, overwrite=True)
    assert tensors_of(tmp_path)["model.layers.2.mlp.gate.e_score_correction_bias"].dtype == torch.float32


def test_only_the_shards_of_the_wanted_modules_are_fetched(monkeypatch, published, tmp_path):
    folder, target = published["glm4_moe"]
    copy, tensors = edited(folder, tmp_path), tensors_of(folder)
    shards = {name: f"{name.split('.')[2] if 'layers' in name else 'rest'}.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in shards if shards[name] == shard}, copy / shard)
    (copy / "model.safetensors").unlink()
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    asked, whole = serve_as_hub(monkeypatch, copy, "lab/moe", "c0ffee"), load_mtp(str(folder), target, modules=2)
    monkeypatch.setattr(target, "name", "lab/moe")
    monkeypatch.setattr(target, "revision", "c0ffee")
    drafter = MTP(modules=2)
    drafter.attach(target, Chain(depth=2))
    torch.testing.assert_close(drafter.head.tensors(), whole.tensors(), rtol=0, atol=0)
    assert {name for name, _ in asked} & set(shards.values()) == {"2.safetensors", "3.safetensors"}
    assert {revision for _, revision in asked} == {"c0ffee"}
    (copy / "3.safetensors").unlink()
    with pytest.raises(SpecloopError, match=r"has no 3\.safetensors"):
        load_mtp(str(copy), target)


def test_fp8_blocks_are_scaled(published, tmp_path):
    folder, target = published["deepseek_v3"]
    name, scales = "model.layers.2.mlp.experts.1.up_proj.weight", torch.tensor([[0.5, 2, 3], [5, 0.25, 7]])
    weight = tensors_of(folder)[name].to(torch.float8_e4m3fn)  # 16 by 32: the last blocks are partial
    config = {"quantization_config": dict(quant_method="fp8", weight_block_size=[10, 12])}
    head = load_mtp(str(edited(folder, tmp_path, config, {name: weight, f"{name}_scale_inv": scales})), target)
    expected = weight.double()
    for row, column in product(range(16), range(32)):
        expected[row, column] *= scales[row // 10, column // 12]
    assert torch.equal(head.tensors()["layers.0.mtp_block.mlp.experts.gate_up_proj"][1, 16:], expected)
    for tensors, cause in [
        ({name: weight}, "float8_e4m3fn, with no scales"),
        ({name: weight, f"{name}_scale_inv": scales[:1]}, r"scale_inv has shape \[1, 3\]"),
        ({f"{name}_scale_inv": scales}, "is no FP8 matrix"),
    ]:
        with pytest.raises(SpecloopError, match=cause):
            load_mtp(str(edited(folder, tmp_path, config, tensors)), target)


def test_has_mtp_goes_by_the_files_that_were_loaded(published, tmp_path):
    folder, target = published["deepseek_v3"]
    assert has_mtp(target)
    assert not has_mtp(tiny_target("deepseek_v3"))
    assert not has_mtp(Target.from_pretrained(folder, device="cpu", load_format="dummy"))
    target.model.save_pretrained(tmp_path)  # which still announces the modules
    assert not has_mtp(target_from(tmp_path))
    assert not has_mtp(target_from(edited(folder, tmp_path, {"num_nextn_predict_layers": 0})))


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({}, {"model.layers.3.mlp.experts.2.down_proj.weight": DROP}, "missing.*3.mlp.experts.2.down_proj"),
        ({}, {"model.layers.2.mlp.gate.e_score_correction_bias": DROP}, "missing.*e_score_correction_bias"),
        ({}, {"model.layers.2.mlp.experts.4.up_proj.weight": torch.ones(16, 32)}, "unused.*experts.4"),
        ({}, {"model.layers.3.embed_tokens.weight": torch.ones(6, 32)}, "not a copy of the first module's"),
        ({"num_nextn_predict_layers": 2}, {}, "unused tensors: model.layers.4"),
        ({"num_nextn_predict_layers": 4}, {}, "missing tensors: model.layers.5"),
        ({"num_hidden_layers": 3}, {}, "layer count is 3, and this target's is 2"),
        ({"model_type": "mimo"}, {}, "model_type must be one of deepseek_v3, glm4_moe, llama"),
    ],
)
def test_refusals(published, tmp_path, config, tensors, cause):
    folder, target = published["deepseek_v3"]
    with pytest.raises(SpecloopError, match=cause):
        load_mtp(str(edited(folder, tmp_path, config, tensors)), target)


def test_more_modules_than_stored_are_refused(published):
    with pytest.raises(SpecloopError, match="modules is 4, and it has 3"):
        Engine(published["glm4_moe"][1], drafter=MTP(modules=4))
