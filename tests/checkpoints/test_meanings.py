"""A head loads as its makers meant, or is refused with the key that settles the doubt."""

import json

import pytest
import torch
from safetensors.torch import save_file

import specloop
from specloop import MTP, Chain, DFlash, DSpark, Eagle3, Engine, NGram, SpecloopError, Target
from specloop.drafters.mtp.checkpoint import has_mtp
from tests.checkpoints.setting import (
    DFLASH,
    DFLASH_SPECULATORS,
    DROP,
    EAGLE3,
    EAGLE3_SPECULATORS,
    FIXTURES,
    MODULES,
    attached,
    config_of,
    edited,
    stored_target,
    tensors_of,
    unrolled_logits,
)
from tests.checkpoints.test_qwen_mtp import write_checkpoint
from tests.models import tiny_model, tiny_target

DSPARK = "theirs/dspark.vanilla.speculators"
NO_ROPE = dict.fromkeys(["rope_parameters", "rope_theta", "rope_scaling"], DROP)


def as_anothers(folder, **changes):
    config = config_of(folder) | changes
    del config["specloop"]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("value", [False, True])
def test_norm_output_means_in_every_layout_what_it_does_in_speculators(tmp_path, value):
    """That reading is checked against the speculators package, in test_speculators.py."""
    specforge = attached(edited(EAGLE3, tmp_path, {"norm_output": value}, foreign=True), layout="specforge")
    attached(EAGLE3, layout="speculators").save(converted := tmp_path / "eagle3")
    expected = unrolled_logits(attached(edited(converted, tmp_path, {"norm_output": value}, foreign=True)))
    assert torch.equal(unrolled_logits(specforge), expected)
    assert torch.equal(expected, unrolled_logits(attached(EAGLE3))) != value

    specforge.save(saved := tmp_path / "eagle3.saved")
    assert config_of(saved).get("norm_output", False) is value
    assert torch.equal(unrolled_logits(attached(saved)), expected)
    as_anothers(saved)
    assert torch.equal(unrolled_logits(attached(saved)), expected)


def test_a_head_without_the_final_norm_is_saved_for_no_engine_to_misread(tmp_path):
    earlier = edited(EAGLE3, tmp_path, {"norm_output": False})
    attached(earlier).save(saved := tmp_path / "eagle3")
    assert config_of(saved)["architectures"] == ["Eagle3WithoutFinalNorm"] and "norm_output" not in config_of(saved)
    assert torch.equal(unrolled_logits(attached(saved)), unrolled_logits(attached(earlier)))
    with pytest.raises(SpecloopError, match="speculators layout cannot hold logits without the final norm"):
        attached(earlier, layout="speculators").save(tmp_path / "other")


@pytest.mark.parametrize(
    ("sample", "key"),
    [
        (DSPARK, "sample_from_anchor"),
        (EAGLE3_SPECULATORS, "norm_before_residual"),
        ("theirs/dflash.causal_window.speculators", "sliding_window_non_causal"),
    ],
)
def test_a_disputed_key_must_be_stated_and_an_override_states_it(tmp_path, sample, key):
    folder = edited(sample, tmp_path, {key: DROP})
    with pytest.raises(SpecloopError, match=rf"must state {key}.*drafter\.config_overrides\.{key}"):
        attached(folder)
    settled = attached(folder, config_overrides={key: config_of(sample)[key]})
    assert torch.equal(unrolled_logits(settled), unrolled_logits(attached(sample)))


@pytest.mark.parametrize("non_causal", [False, True])
def test_an_override_of_a_windows_causality_holds_in_every_layout(tmp_path, non_causal):
    layer_types = ["sliding_attention"] * config_of(DFLASH)["num_hidden_layers"]
    windows = {"layer_types": layer_types, "use_sliding_window": True, "sliding_window": 8, "is_causal": non_causal}
    specforge, speculators = edited(DFLASH, tmp_path, windows, foreign=True), tmp_path / "dflash"
    attached(specforge, layout="speculators").save(speculators, dtype=torch.float64)
    override = {"sliding_window_non_causal": non_causal}
    expected = unrolled_logits(attached(speculators, config_overrides=override))
    assert not torch.allclose(unrolled_logits(attached(specforge)), expected)
    torch.testing.assert_close(unrolled_logits(attached(specforge, config_overrides=override)), expected)


def test_an_override_that_would_do_nothing_is_refused():
    with pytest.raises(SpecloopError, match="config_overrides must be one of"):
        attached(EAGLE3, config_overrides={"norm_outptu": True})
    with pytest.raises(SpecloopError, match=r"needs drafter\.checkpoint"):
        Eagle3(config_overrides={"norm_output": True})


@pytest.mark.parametrize("sample", [EAGLE3, DFLASH, MODULES])
def test_a_heads_own_positions_change_no_draft(tmp_path, sample):
    def decoded(positions):
        drafter = attached(edited(sample, tmp_path, {"max_position_embeddings": positions}))
        engine = Engine(stored_target(), drafter=drafter, tree=Chain(depth=2))
        return engine.generate([list(range(12))], max_new_tokens=8, trace=True)[0]

    short = decoded(8)
    assert short.proposed_per_step[0] == 2 and short == decoded(64)


def test_dynamic_rope_still_ends_the_drafts(tmp_path):
    keys = NO_ROPE | {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 8}
    folder = edited(EAGLE3, tmp_path, keys)
    assert attached(folder).context_limit == 8
    with pytest.raises(SpecloopError, match="dynamic RoPE"):
        attached(folder, context_limit="target")


@pytest.mark.parametrize("sample", [DFLASH_SPECULATORS, EAGLE3_SPECULATORS, "ours/dspark.vanilla.speculators"])
def test_speculators_rotated_whole_heads_whatever_its_config_says(tmp_path, sample):
    def with_rope(*, foreign, **rope):
        rope = {"rope_parameters": {"rope_theta": 50.0, **rope}, "rope_theta": None, "rope_scaling": None}
        return edited(sample, tmp_path, {f"transformer_layer_config.{k}": v for k, v in rope.items()}, foreign=foreign)

    whole = unrolled_logits(attached(with_rope(foreign=True)))
    partial = unrolled_logits(attached(with_rope(foreign=False, partial_rotary_factor=0.5)))
    assert not torch.allclose(whole, partial, atol=1e-3)
    theirs = with_rope(foreign=True, partial_rotary_factor=0.5)
    assert torch.equal(unrolled_logits(attached(theirs)), whole)
    settled = attached(theirs, config_overrides={"apply_partial_rotary_factor": True})
    assert torch.equal(unrolled_logits(settled), partial)
    attached(theirs).save(saved := tmp_path / theirs.name)
    assert "partial_rotary_factor" not in json.dumps(config_of(saved)).replace('"partial_rotary_factor": null', "")


@pytest.mark.parametrize(("kind", "layout"), [(DFlash, "specforge"), (DFlash, "speculators"), (DSpark, "speculators")])
def test_the_embedding_scale_is_stated_or_refused(tmp_path, kind, layout):
    target = Target(tiny_model("gemma3_text"))
    Engine(target, drafter=(fresh := kind(load_format="dummy", layout=layout, taps=[0, 1])))
    fresh.save(folder := tmp_path / kind.head_class.family, dtype=torch.float64)
    config, tokens = config_of(folder), torch.tensor([[1, 2, 3]])
    assert config.get("dflash_config", config).pop("input_embedding_scale") == 1
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(attached(folder, target).head.embed(tokens), fresh.head.embed(tokens))  # an earlier export

    as_anothers(folder)
    scale = target.model.config.hidden_size**0.5
    with pytest.raises(SpecloopError, match=f"must state input_embedding_scale.*by {round(scale, 5)}"):
        attached(folder, target)
    scaled = attached(folder, target, config_overrides={"input_embedding_scale": scale})
    torch.testing.assert_close(scaled.head.embed(tokens), target.model.get_input_embeddings()(tokens))
    scaled.save(saved := tmp_path / "saved" / folder.name)
    assert attached(saved, target).head.embedding_scale == scale


@pytest.mark.parametrize(
    ("make", "depth"),
    [
        (lambda: DFlash(load_format="dummy", block_size=16), 15),
        (lambda: DFlash(load_format="dummy", block_size=3), 2),
        (lambda: DSpark(load_format="dummy", block_size=7), 7),
        (lambda: MTP(load_format="dummy", modules=2), 2),
        (lambda: specloop.Merged(NGram(), DFlash(load_format="dummy", block_size=8)), 7),
        (lambda: Eagle3(load_format="dummy"), 4),
    ],
)
def test_the_default_tree_is_as_deep_as_the_block(make, depth):
    (output,) = Engine(tiny_target(), drafter=make()).generate([[1, 2]], max_new_tokens=20)
    assert output.proposed_per_step[0] == depth


def test_the_command_line_drafts_a_whole_block_unless_it_is_given_a_depth(tmp_path):
    folder = edited(DFLASH, tmp_path, {"block_size": 16, "dflash_config.block_size": 16})
    job = ["target=pretrained", f"target.name={FIXTURES / 'target'}", "drafter=dflash", f"drafter.checkpoint={folder}"]
    assert specloop.build_engine(*job).tree.depth == 15
    assert specloop.build_engine(*job, "tree.depth=4").tree.depth == 4


@pytest.mark.parametrize("fp8", [False, True])
def test_a_widened_fp8_target_drafts_with_its_own_modules(tmp_path, fp8):
    pytest.importorskip("accelerate")
    tensors, config = tensors_of(write_checkpoint("qwen3_5_text", tmp_path)), config_of(tmp_path)
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    for name in [name for name in tensors if "mlp." in name and (fp8 or not name.startswith("mtp."))]:
        tensors[f"{name}_scale_inv"] = torch.ones([size // 16 for size in tensors[name].shape])
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    scheme["modules_to_not_convert"] = ["lm_head", "self_attn", "linear_attn"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    Engine(Target.from_pretrained(tmp_path, device="cpu"), drafter=(drafter := MTP()))
    assert not drafter.needs_training and not drafter.findings
    loaded = drafter.head.tensors()["layers.0.mtp_block.mlp.up_proj.weight"]
    assert torch.equal(loaded, tensors["mtp.layers.0.mlp.up_proj.weight"].float())


def test_modules_of_an_unknown_family_are_not_replaced_in_silence(tmp_path):
    tiny_model("qwen2", num_nextn_predict_layers=1).save_pretrained(tmp_path)
    target = Target.from_pretrained(tmp_path, device="cpu")
    assert not has_mtp(target)
    tensors = tensors_of(tmp_path) | {"model.mtp_layers.0.input_proj.weight": torch.ones(2, 2)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(SpecloopError, match="does not implement the modules of qwen2"):
        Engine(target, drafter=MTP())
