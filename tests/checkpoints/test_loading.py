"""What loading accepts, and what it refuses."""

import os
import re

import pytest
import torch
from safetensors.torch import load_file

from specloop import Chain, Eagle3, Engine, SpecloopError
from specloop.core.vocabulary import DraftVocabulary
from specloop.drafters.eagle3.head import Eagle3Variant
from tests.checkpoints.setting import (
    DFLASH,
    DFLASH_SPECULATORS,
    DROP,
    EAGLE3,
    EAGLE3_SPECULATORS,
    FIXTURES,
    MODULES,
    SAMPLES,
    attached,
    edited,
    serve_as_hub,
    stored_target,
    tensors_of,
    unrolled_logits,
)
from tests.kernels.inputs import shared_cases
from tests.models import reference, tiny_target

IDS = "eagle_aux_hidden_state_layer_ids"
NESTED_IDS = f"eagle_config.{IDS}"
LAYERS = "transformer_layer_config"


def assert_same_logits(folder, original):
    assert torch.equal(unrolled_logits(attached(folder)), unrolled_logits(attached(original)))


@pytest.mark.parametrize("sample", SAMPLES)
def test_exports_of_format_1_still_open(sample):
    """Never regenerate these: they stand for the folders that users hold."""
    expected = load_file(FIXTURES / "format_1/logits.safetensors")[sample]
    torch.testing.assert_close(unrolled_logits(attached(sample))[:8], expected, rtol=1e-4, atol=2e-5)


def test_the_shared_d2t_cases():
    for case in shared_cases("d2t"):
        vocabulary = DraftVocabulary.of(torch.tensor(case["kept_ids"]), case["vocab_size"])
        assert vocabulary.d2t.tolist() == case["d2t"]
        assert vocabulary.t2d.tolist() == case["t2d"]
        stored = DraftVocabulary(torch.tensor(case["d2t"]), case["vocab_size"])
        assert stored.ids[case["draft_ids"]].tolist() == case["target_ids"]


def test_d2t_holds_offsets():
    assert DraftVocabulary.of(torch.tensor([9, 2, 5]), 10).d2t.tolist() == [2, 4, 7]
    assert DraftVocabulary(torch.zeros(3, dtype=torch.int32), 10).ids.tolist() == [0, 1, 2]
    assert attached(EAGLE3).head.vocabulary.ids.tolist() == [1, 2, 5, 6, 9, 13, 14, 19]


@pytest.mark.parametrize("sample", [*SAMPLES, "theirs/dflash.from_anchor.speculators"])
def test_each_deleted_tensor_is_named_or_redundant(sample, tmp_path):
    """An embedding in these samples is a copy of the target's."""
    for name in tensors_of(sample):
        folder = edited(sample, tmp_path, tensors={name: DROP})
        if name in ("t2d", "embed_tokens.weight"):
            assert_same_logits(folder, sample)
        else:
            with pytest.raises(SpecloopError, match=rf"{re.escape(str(folder))}.*{re.escape(name)}"):
                attached(folder)


def test_own_tables_are_kept_and_absent_ones_borrowed(tmp_path):
    original, model = "theirs/eagle3.two_qwen3_layers.speculators", stored_target().model
    tables = {"embed_tokens.weight": model.model.embed_tokens.weight, "lm_head.weight": model.lm_head.weight}
    drafter = attached(original)
    drafter.save(saved := tmp_path / "eagle3")
    for name, theirs in tables.items():
        assert torch.equal(drafter.head.get_parameter(name), tensors_of(original)[name].float())
        assert not torch.equal(drafter.head.get_parameter(name), theirs)
        for stored in (DROP, theirs.detach()):
            head = attached(edited(original, tmp_path, tensors={name: stored})).head
            assert head.get_parameter(name).data_ptr() == theirs.data_ptr()
        with pytest.raises(SpecloopError, match=f"missing tensors: {name}"):  # our export says which are its own
            attached(edited(saved, tmp_path, tensors={name: DROP}))


def test_the_original_eagle3_layout(monkeypatch, tmp_path):
    """As the first published heads are: pickled, on the hub, and with no taps, head size or RoPE settings."""
    plain = dict.fromkeys([IDS, "eagle_config", "rope_parameters", "rope_scaling", "rope_theta", "dtype"], DROP)
    plain |= {"architectures": ["LlamaForCausalLM"], "pad_token_id": 0, "bos_token_id": 128000, "bias": False}
    folder = edited(EAGLE3, tmp_path, plain | {"target_hidden_size": DROP}, foreign=True)
    tensors = tensors_of(folder) | {"midlayer.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    torch.save(
        {name: t.half() if t.is_floating_point() else t for name, t in tensors.items()}, folder / "pytorch_model.bin"
    )
    (folder / "model.safetensors").unlink()
    asked, drafter = (
        serve_as_hub(monkeypatch, folder, "lab/head", "c0ffee"),
        Eagle3(checkpoint="lab/head", revision="v1"),
    )
    drafter.attach(stored_target(), Chain(depth=3))
    unscaled = {"rope_parameters": {"rope_theta": 10000}, "rope_theta": DROP, "rope_scaling": DROP}
    torch.testing.assert_close(unrolled_logits(drafter), unrolled_logits(attached(edited(EAGLE3, tmp_path, unscaled))))
    assert asked[0] == ("config.json", "v1") and {revision for _, revision in asked[1:]} == {"c0ffee"}
    with pytest.raises(SpecloopError, match=r"'lab/other'.*no folder, and the hub did not give.*404"):
        Engine(stored_target(), drafter=Eagle3(checkpoint="lab/other"))


@pytest.mark.parametrize(
    ("sample", "config"),
    [
        (EAGLE3, {IDS: DROP}),
        (EAGLE3, {"eagle_config": DROP}),
        (EAGLE3, {IDS: DROP, "eagle_config": DROP}),
        (EAGLE3, {"model_type": "qwen2", "sliding_window": 2, "layer_types": ["full_attention"] * 8}),
        (EAGLE3, {"eagle_config.use_last_layernorm": True, "eagle_config.use_mtp_layernorm": False}),
        (EAGLE3, {"rope_parameters": DROP}),
        (EAGLE3, {"rope_theta": DROP, "rope_scaling": DROP}),
        (EAGLE3_SPECULATORS, {IDS: None, "has_no_defaults_at_init": False, "auto_map": {"": "eagle3.Config"}}),
        (DFLASH, {"block_size": DROP}),
        (DFLASH, {"dflash_config.block_size": DROP, "target_layer_ids": [1, 2, 5]}),
    ],
)
def test_other_spellings_mean_the_same(tmp_path, sample, config):
    assert_same_logits(edited(sample, tmp_path, config, foreign=True), sample)


def test_a_model_prefix_on_the_names_is_accepted(tmp_path):
    body = {name: t for name, t in tensors_of(EAGLE3).items() if name not in ("d2t", "t2d", "lm_head.weight")}
    renamed = dict.fromkeys(body, DROP) | {f"model.{name}": tensor for name, tensor in body.items()}
    assert_same_logits(edited(EAGLE3, tmp_path, tensors=renamed), EAGLE3)


def test_the_rope_base_is_read_in_either_place(tmp_path):
    none = dict.fromkeys(["rope_parameters", "rope_theta", "rope_scaling"], DROP)
    old, new, absent = (
        unrolled_logits(attached(edited(EAGLE3, tmp_path, none | keys)))
        for keys in [{"rope_theta": 500000}, {"rope_parameters": {"rope_theta": 500000}}, {}]
    )
    assert torch.equal(old, new) and not torch.allclose(old, absent, atol=1e-3)


@pytest.mark.parametrize(
    ("config", "variant"),
    [
        ({"norm_output": True}, Eagle3Variant(norm_states=True)),
        ({"norm_output": False}, Eagle3Variant()),
        ({"norm_logits": False}, Eagle3Variant(norm_logits=False)),
        ({"eagle_config.return_hidden_post_norm": True}, Eagle3Variant(norm_states=True)),
        ({"norm_output": True, "eagle_config.return_hidden_post_norm": False}, Eagle3Variant()),
        ({"norm_before_residual": True}, Eagle3Variant(norm_before_residual=True)),
    ],
)
def test_variants_in_the_specforge_layout(tmp_path, config, variant):
    assert attached(edited(EAGLE3, tmp_path, config, foreign=True)).head.variant == variant


def test_in_an_earlier_export_norm_output_false_still_skips_the_final_norm(tmp_path):
    doubled = {"norm.weight": 2 * tensors_of(EAGLE3)["norm.weight"]}
    assert_same_logits(*(edited(EAGLE3, tmp_path, {"norm_output": False}, tensors) for tensors in ({}, doubled)))


def test_given_taps_override_and_settle_the_stored_ones(tmp_path):
    for config in [{}, {IDS: DROP, NESTED_IDS: [2, 4, 5]}, {IDS: [1, 2, 3]}]:
        assert attached(edited(EAGLE3, tmp_path, config, foreign=True), taps=[0, 3, 6]).taps == (0, 3, 6)
    with pytest.raises(SpecloopError, match=r"fc.weight has shape \[8, 24\].*need \[8, 16\]"):
        attached(EAGLE3, taps=[1, 2])


def test_dflash_default_taps_are_z_labs(tmp_path):
    config = {"dflash_config.target_layer_ids": DROP, "num_hidden_layers": 5, "num_target_layers": 36}
    folder, target = edited(DFLASH, tmp_path, config, foreign=True), small_target(num_hidden_layers=36)
    assert attached(folder, target, load_format="dummy").taps == (2, 10, 18, 26, 34)


def small_target(**changes):
    return tiny_target(**dict(hidden_size=8, vocab_size=20, num_hidden_layers=8) | changes)


@pytest.mark.parametrize("sample", [EAGLE3, DFLASH_SPECULATORS, MODULES])
def test_dummy_weights_need_only_the_config(sample, tmp_path):
    target, folder = stored_target(), edited(sample, tmp_path)
    (folder / "model.safetensors").unlink()
    drafter = attached(folder, load_format="dummy")
    shapes = [{name: t.shape for name, t in one.head.tensors().items()} for one in (drafter, attached(sample))]
    assert shapes[0] == shapes[1]
    (output,) = Engine(target, drafter=drafter, tree=Chain(depth=2)).generate([[3, 1]], max_new_tokens=5)
    assert output.token_ids == reference(target.model, [3, 1], 5)


@pytest.mark.parametrize("sample", [EAGLE3, DFLASH_SPECULATORS, MODULES])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(hidden_size=16), "hidden size is 8, and this target's is 16"),
        (dict(vocab_size=24), "vocabulary size is 20, and this target's is 24"),
        (dict(num_hidden_layers=7), "layer count is 8, and this target's is 7"),
    ],
)
def test_another_target_is_refused(sample, change, cause):
    with pytest.raises(SpecloopError, match=cause):
        attached(sample, small_target(**change))


def test_a_shallow_target_has_no_usual_taps(tmp_path):
    folder = edited(EAGLE3, tmp_path, {IDS: DROP, "eagle_config": DROP}, foreign=True)
    with pytest.raises(SpecloopError, match=r"need a target of 7 layers; set drafter\.taps"):
        attached(folder, small_target(num_hidden_layers=4))


@pytest.mark.parametrize(
    ("sample", "config", "cause"),
    [
        (EAGLE3, {IDS: DROP, NESTED_IDS: [2, 4, 5]}, r"ambiguous.*\[3, 5, 6\].*\[2, 4, 5\]"),
        (EAGLE3, {NESTED_IDS: [2, 4, 5]}, "taps contradict each other"),
        (EAGLE3, {IDS: "low"}, "must list layer ids"),
        (EAGLE3, {"eagle_config": DROP, IDS: [2, 4, 9]}, "tap 9 is not one of"),
        (EAGLE3_SPECULATORS, {IDS: [2, 4, 8]}, "before the final norm"),
        (EAGLE3, {"specloop": {"format": 2}}, "format 2, and this release of specloop reads format 1"),
        (EAGLE3, {"rope_theta": 10000}, "rope_theta as both 50.0 and 10000"),
        (EAGLE3, {"rope_parameters": DROP, "rope_scaling": {"type": "longrope"}}, "rope_type must be one of"),
        (EAGLE3, {"rope_parameters": DROP, "rope_scaling": {"type": "linear"}}, "no valid layer.*factor"),
        (EAGLE3, {"partial_rotary_factor": 2}, "partial_rotary_factor must be"),
        (EAGLE3, {"eagle_config.use_aux_hidden_state": False}, "use_aux_hidden_state=False, a variant"),
        (EAGLE3, {"eagle_config.gated_fusion": True}, "gated_fusion=True, a variant"),
        (EAGLE3, {"eagle_config": [1]}, "eagle_config must be a JSON object"),
        (EAGLE3, {"logit_scale": 0.5}, "logit_scale=0.5, a variant"),
        (EAGLE3, {"quantization_config": {"bits": 4}}, "quantised"),
        (EAGLE3, {"hidden_size": DROP}, "hidden_size must be an integer"),
        (EAGLE3, {"hidden_act": "none"}, "no valid layer"),
        (EAGLE3, {"rms_norm_eps": "small"}, "no valid layer.*rms_norm_eps"),
        (EAGLE3, {"num_key_value_heads": 3}, "num_key_value_heads"),
        (EAGLE3, {"intermediate_size": 16}, r"mlp.*has shape.*16"),
        (EAGLE3, {"draft_vocab_size": 9}, "d2t has 8 entries, but draft_vocab_size is 9"),
        (EAGLE3, {"draft_vocab_size": 21}, "exceeds the target's vocabulary"),
        (EAGLE3, {"fc_norm": True}, "missing tensors: fc_norm.0.weight"),
        (EAGLE3, {"eagle_config.norm_before_fc": True}, "missing tensors: input_norm.weight"),
        (EAGLE3, {"fc_norm": "yes"}, "fc_norm must be true or false"),
        (EAGLE3, {"draft_vocab_size": DROP, "architectures": ["LlamaForCausalLM"]}, "an ordinary model or an EAGLE-1"),
        (EAGLE3_SPECULATORS, {"fc_norm": True, "norm_before_fc": True}, "exclude each other"),
        (EAGLE3_SPECULATORS, {"norm_before_residual": DROP}, "must state norm_before_residual"),
        (EAGLE3_SPECULATORS, {"markov_rank": 8}, "markov_rank=8, a variant"),
        (EAGLE3_SPECULATORS, {"speculators_model_type": "peagle"}, "checkpoint of P-EAGLE"),
        (EAGLE3_SPECULATORS, {f"{LAYERS}.model_type": "gemma2"}, "model_type must be one of llama, qwen3"),
        (EAGLE3_SPECULATORS, {f"{LAYERS}.layer_types": ["sliding_attention"]}, "sliding_window"),
        (EAGLE3_SPECULATORS, {f"{LAYERS}.layer_types": ["linear_attention"]}, "layer_types"),
        (DFLASH, {"architectures": ["DFlash2DraftModel"]}, "checkpoint of dflash2; use drafter=dflash2"),
        (DFLASH, {"architectures": ["DominoDraftModel"]}, "checkpoint of Domino"),
        (EAGLE3, {"architectures": ["PEagleDraftModel"]}, "checkpoint of P-EAGLE"),
        (DFLASH, {"dflash_config.shift_label": True}, "shift_label=True, a variant"),
        (DFLASH, {"dflash_config.mask_token_id": DROP}, "mask_token_id must be an integer"),
        (DFLASH, {"dflash_config.mask_token_id": 20}, "outside the vocabulary"),
        (DFLASH, {"block_size": 8}, "block_size as both 8 and 4"),
        (DFLASH, {"target_layer_ids": [2, 3, 6]}, "taps contradict each other"),
        (DFLASH, {"num_target_layers": 36}, "layer count is 36"),
        (DFLASH, {"is_causal": True}, "makes full-attention layers causal"),
        (DFLASH_SPECULATORS, {"aux_hidden_state_layer_ids": None}, "states no aux_hidden_state_layer_ids"),
        ("ours/dflash.causal_window.speculators", {"sliding_window_non_causal": DROP}, "must state sliding_window_non"),
        ("ours/dflash.from_anchor.speculators", {f"{LAYERS}.sliding_window": 3}, "shorter than its block"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, sample, config, cause):
    with pytest.raises(SpecloopError, match=cause):
        attached(edited(sample, tmp_path, config, foreign=True))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"mask_hidden": torch.ones(8)}, "unused tensors: mask_hidden"),
        ({"norm.weight": torch.ones(1, 8)}, r"norm.weight has shape \[1, 8\]"),
        ({"norm.weight": torch.full([8], torch.inf)}, "norm.weight holds NaN or infinity"),
        ({"norm.weight": torch.ones(8, dtype=torch.int8)}, "stored as torch.int8"),
        ({"embed_tokens.weight": torch.ones(19, 8)}, r"embed_tokens.weight has shape \[19, 8\]"),
        ({"d2t": DROP, "t2d": DROP}, "8 of 20 tokens, and d2t, which says which, is missing"),
        ({"d2t": torch.tensor([1, 2, 5, 6, 9, 13, 14, 19])}, "must hold offsets, not ids"),
        ({"d2t": torch.zeros(8, dtype=torch.int64)}, "d2t and t2d disagree"),
        ({"t2d": torch.ones(8, dtype=torch.bool)}, "d2t and t2d disagree"),
    ],
)
def test_a_bad_tensor_is_refused(tmp_path, tensors, cause):
    with pytest.raises(SpecloopError, match=cause):
        attached(edited(EAGLE3, tmp_path, tensors=tensors))


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize(
    ("sample", "wanted", "actual"),
    [(EAGLE3, "dflash", "eagle3"), (DFLASH, "mtp", "dflash"), (DFLASH_SPECULATORS, "eagle3", "dflash")],
)
def test_another_drafters_checkpoint_is_named(tmp_path, sample, wanted, actual, foreign):
    with pytest.raises(SpecloopError, match=f"use drafter={actual}"):
        attached(edited(sample, tmp_path, foreign=foreign), kind=wanted)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "config.json is damaged"),
        ("config.json", b"[]", "config.json must hold a JSON object"),
        ("model.safetensors", None, "has none of model.safetensors"),
        ("model.safetensors", (FIXTURES / EAGLE3 / "model.safetensors").read_bytes()[:-9], "safetensors is damaged"),
        ("model.safetensors.index.json", b'{"weight_map": {"fc.weight": "../w"}}', "not a file beside it"),
        ("pytorch_model.bin", b"", "pytorch_model.bin is damaged"),
        ("pytorch_model.bin", b"PK\x03\x04 cut short", "pytorch_model.bin is damaged"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_damaged_file_is_named(tmp_path, name, content, cause):
    folder = edited(EAGLE3, tmp_path)
    (folder / "model.safetensors").unlink()
    (folder / name).unlink(missing_ok=True)
    if content is not None:
        (folder / name).write_bytes(content)
    with pytest.raises(SpecloopError, match=cause):
        attached(folder)


def test_a_pickle_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = edited(EAGLE3, tmp_path)
    (folder / "model.safetensors").unlink()
    for content, cause in [(MakesFolder(), "unsafe to unpickle"), ({"step": 3}, "other than named tensors")]:
        torch.save(content, folder / "pytorch_model.bin")
        with pytest.raises(SpecloopError, match=cause):
            attached(folder)
    assert not (tmp_path / "ran").exists()
