"""A GGUF file gives the model that it was written from, or is refused by name."""

import os
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import constants

from specloop import DraftModel, Engine, SpecloopError, Target
from specloop.cli.engine import forget_target, load_target
from specloop.cli.identity import file_digests
from specloop.target.fingerprint import target_digest
from specloop.target.loading import load_model, load_skeleton
from specloop.target.packed import block_type, unpacked
from specloop_kernels import native
from tests.target.gguf_files import Type, contents, random_blocks, rounded, tiny_model, write

needs_kernels = pytest.mark.skipif(native.failure() is not None, reason="needs the native kernels")
TEXT = torch.arange(5, 205, 5)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
LLAMA3 = dict(rope_type="llama3", rope_theta=500.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
GEMMA3_ROPE = {
    "full_attention": dict(rope_type="linear", rope_theta=1e6, factor=8.0),
    "sliding_attention": dict(rope_type="default", rope_theta=300.0),
}
FAMILIES = {
    "llama": ("llama", dict(head_dim=32, attention_bias=True, mlp_bias=True)),
    "llama3": ("llama", dict(rope_parameters=LLAMA3 | dict(original_max_position_embeddings=64))),
    "linear rope": ("llama", dict(rope_parameters=dict(rope_type="linear", rope_theta=500.0, factor=2.0))),
    "yarn": ("qwen2", dict(rope_parameters=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64))),
    "mixtral": ("mixtral", dict(num_local_experts=4)),
    "qwen2": ("qwen2", dict(tie_word_embeddings=True)),
    "qwen3": ("qwen3", dict(head_dim=32)),
    "qwen2moe": ("qwen2_moe", EXPERTS | dict(shared_expert_intermediate_size=64)),
    "qwen3moe": ("qwen3_moe", EXPERTS | dict(norm_topk_prob=True)),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", dict(sliding_window=8, query_pre_attn_scalar=16, attn_logit_softcapping=2.0)),
    "gemma3": (
        "gemma3_text",
        dict(num_hidden_layers=6, sliding_window=8, query_pre_attn_scalar=16, rope_parameters=GEMMA3_ROPE),
    ),
}


def load(path, **options):
    defaults = dict(device="cpu", dtype="auto", load_format="auto", matmul="auto", revision=None)
    return load_model(str(path), trust_remote_code=False, **defaults | options)


def error(logits, model):
    expected = model(TEXT[None]).logits[0, -1]
    return float((logits[0, -1].detach().cpu() - expected).norm() / expected.norm())


def family_model(case):
    family, options = FAMILIES[case]
    return tiny_model(family, **options)


@pytest.fixture(scope="module")
def llama():
    return tiny_model()


@pytest.fixture(scope="module")
def q4_file(llama, tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "q4.gguf", *contents(llama), Type.Q4_0)


@pytest.mark.sample(6)
@pytest.mark.parametrize("case", FAMILIES)
def test_a_file_of_floats_gives_the_models_logits(case, tmp_path):
    model = family_model(case)
    path = write(tmp_path / "model.gguf", *contents(model))
    for matmul in ("auto", "torch"):
        loaded = load(path, matmul=matmul)
        loaded.set_attn_implementation("eager")  # sdpa leaves out Gemma 2's cap
        assert error(loaded(TEXT[None]).logits, model) < 1e-4


@needs_kernels
@pytest.mark.sample(1)
@pytest.mark.parametrize("case", ["llama3", "qwen2", "qwen3", "gemma3", "qwen2moe", "qwen3moe"])
def test_a_quantised_file_runs_fused_and_drafts_losslessly(case, tmp_path):
    model = family_model(case)
    target = Target.from_pretrained(write(tmp_path / "q8.gguf", *contents(model), Type.Q8_0), device="cpu")
    assert target.execution.startswith("fused")
    assert target.quantization == "q8_0"
    # Its activations are rounded too, which may send a few tokens to another expert.
    exact = rounded(model, Type.Q8_0)(TEXT[None]).logits
    assert ((target.reference_logits(TEXT[None]) - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.05
    drafter = DraftModel(write(tmp_path / "q4.gguf", *contents(model), Type.Q4_0))
    (plain,), (drafted,) = (Engine(target, drafter=d).generate(["the 12"], max_new_tokens=24) for d in (None, drafter))
    assert drafted.token_ids == plain.token_ids
    assert max(drafted.emitted_per_step) > 1


@needs_kernels
@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.F16, Type.BF16])
def test_stored_values_are_unchanged(kind, llama, tmp_path):
    loaded = load(write(tmp_path / "model.gguf", *contents(llama), kind))
    for name, weight in rounded(llama, kind).named_parameters():
        assert torch.equal(unpacked(loaded.get_parameter(name)), weight), name
    types = {block_type(weight) for weight in loaded.parameters() if weight.ndim == 2}
    assert types == {kind.name.lower() if kind.name[0] == "Q" else None}


@needs_kernels
def test_k_quants_stay_in_blocks_and_other_types_are_named_as_dequantised(tmp_path):
    metadata, tensors = contents(tiny_model(num_hidden_layers=4, intermediate_size=256))
    scales = {Type.Q4_K: (0, 2), Type.Q5_K: (0, 2), Type.Q6_K: (208,), Type.Q3_K: (108,)}
    stored = [random_blocks((64, 256), kind, offsets) for kind, offsets in scales.items()]
    tensors |= {f"blk.{layer}.ffn_down.weight": each for layer, each in enumerate(stored)}
    target = Target.from_pretrained(write(tmp_path / "k.gguf", metadata, tensors), device="cpu")
    weights = [layer.mlp.down_proj.weight for layer in target.held_model.model.layers]
    assert list(map(block_type, weights)) == ["q4_k", "q5_k", "q6_k", None]
    for weight, each in zip(weights, stored, strict=True):
        assert torch.equal(unpacked(weight), torch.from_numpy(gguf.dequantize(*each)))
    assert "its tensors in q3_k were dequantised" in target.execution


@pytest.mark.parametrize(
    ("options", "cause"), [(dict(matmul="torch"), "native|target.matmul"), (dict(dtype="float64"), "dtype=float32")]
)
def test_without_the_integer_kernels_all_is_dequantised(options, cause, llama, q4_file):
    target = Target.from_pretrained(q4_file, device="cpu", **options)
    assert error(target.read(TEXT).logits, rounded(llama, Type.Q4_0)) < 1e-4
    assert re.search(f"q4_0 were dequantised at load .*({cause})", target.execution)


@pytest.mark.slow
@pytest.mark.simulated_gpu
def test_on_a_gpu_all_is_dequantised(llama, q4_file):
    target = Target.from_pretrained(q4_file, device="cuda")
    assert (target.device.type, target.dtype) == ("cuda", torch.bfloat16)
    assert error(target.read(TEXT).logits, rounded(llama, Type.Q4_0)) < 0.05
    assert "q4_0 were dequantised at load (the integer kernels run on a CPU)" in target.execution


@needs_kernels
def test_only_a_file_of_floats_can_be_quantised_at_load(llama, q4_file, tmp_path):
    loaded = load(write(tmp_path / "floats.gguf", *contents(llama)), quantization="q4_0")
    name = "model.layers.1.self_attn.q_proj.weight"
    assert torch.equal(unpacked(loaded.get_parameter(name)), rounded(llama, Type.Q4_0).get_parameter(name))
    with pytest.raises(SpecloopError, match="already quantised, in q4_0"):
        load(q4_file, quantization="q8_0")


@needs_kernels
def test_a_file_takes_its_own_main_type_and_stays_as_stored(llama, tmp_path):
    metadata, tensors = contents(llama)
    for name, type in (("output.weight", Type.Q8_0), ("blk.0.attn_v.weight", Type.F16)):
        tensors[name] = gguf.quantize(tensors[name], type), type
    path = write(tmp_path / "mixed.gguf", metadata, tensors, Type.Q4_0)
    asked, stored = load(path, quantization="q4_0"), load(path)
    assert block_type(asked.get_parameter("model.layers.0.self_attn.v_proj.weight")) is None
    assert torch.equal(asked(TEXT[None]).logits, stored(TEXT[None]).logits)
    with pytest.raises(SpecloopError, match="already quantised, in q4_0 with q8_0; set quantization=null"):
        load(path, quantization="q8_0")


@needs_kernels
def test_random_floats_do_not_stand_in_for_a_quantised_file(q4_file):
    with pytest.raises(SpecloopError, match="would time floats"):
        load(q4_file, load_format="dummy")
    model = load(q4_file, load_format="dummy", quantization="q4_0")
    assert block_type(model.get_parameter("model.layers.0.mlp.up_proj.weight")) == "q4_0"


def test_a_folder_of_files_is_refused_with_the_name_of_one(tmp_path):
    (tmp_path / "a b.gguf").touch()
    with pytest.raises(SpecloopError, match=re.escape(f"as in {tmp_path / 'a b.gguf'};")):
        load(tmp_path)


def test_fused_expert_projections_are_read(tmp_path):
    model = family_model("qwen3moe")
    metadata, tensors = contents(model)
    halves = [tensors.pop(f"blk.0.ffn_{half}_exps.weight") for half in ("gate", "up")]
    tensors["blk.0.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
    assert error(load(write(tmp_path / "fused.gguf", metadata, tensors))(TEXT[None]).logits, model) < 1e-4


def test_a_split_file_is_read_through_its_first_part(llama, tmp_path):
    write(tmp_path / "model.gguf", *contents(llama), split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert error(load(first)(TEXT[None]).logits, llama) < 1e-4
    with pytest.raises(SpecloopError, match="part 2 of 3; name the first"):
        load(second)
    shutil.copy(second, third)
    with pytest.raises(SpecloopError, match="is not its part 3 of 3"):
        load(first)
    before = file_digests({"target": {"name": str(first)}})
    third.unlink()
    assert file_digests({"target": {"name": str(first)}}) != before
    with pytest.raises(SpecloopError, match=f"no file is named .*{third.name}"):
        load(first)


def test_a_file_is_known_without_its_suffix_and_a_folder_is_not_taken_for_one(q4_file, tmp_path):
    assert load(shutil.copy(q4_file, tmp_path / "sha256-1f")).config.hidden_size == 64
    (folder := tmp_path / "Model-GGUF").mkdir()
    with pytest.raises(SpecloopError, match="name a GGUF file itself"):
        load(folder)


def test_a_file_on_the_hub_is_found_at_its_revision(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repo = tmp_path / "models--owner--repo"
    (repo / "refs").mkdir(parents=True)
    commits = {"main": "a" * 40, "other": "b" * 40}
    models = {"main": llama, "other": tiny_model(seed=1)}
    for branch, commit in commits.items():
        (repo / "refs" / branch).write_text(commit)
        (folder := repo / "snapshots" / commit / "f32").mkdir(parents=True)
        write(folder / "model.gguf", *contents(models[branch]))
    for revision in (None, "other"):
        target = Target.from_pretrained("owner/repo/f32/model.gguf", revision=revision, device="cpu", matmul="torch")
        assert (target.name, target.revision) == ("owner/repo/f32/model.gguf", commits[revision or "main"])
        assert error(target.read(TEXT).logits, models[revision or "main"]) < 1e-4
        assert target.eos_ids == (0, 2)  # the file's EOS, and the template's end of turn
    with pytest.raises(SpecloopError, match="no file on disk or reachable on the hub"):
        load("owner/repo/absent.gguf")


@pytest.mark.slow
def test_a_file_that_is_replaced_is_another_target(q4_file, tmp_path):
    path = shutil.copy(q4_file, tmp_path / "model.gguf")
    config = {"_target_": "specloop.Target.from_pretrained", "name": str(path), "device": "cpu"}
    first, stamps = load_target(config), file_digests({"target": config})
    assert load_target(config) is first
    write(path, *contents(tiny_model(seed=1)), Type.Q4_0)
    os.utime(path, (0, 0))
    second = load_target(config)
    forget_target()
    assert target_digest(second) != target_digest(first)
    assert file_digests({"target": config}) != stamps


ONES = np.ones(64, dtype=np.float32)


@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        ({}, {"blk.1.ffn_up.weight": None}, "lacks 1 of the model's tensors, among them blk.1.ffn_up.weight"),
        ({}, {"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ({}, {"blk.2.attn_norm.weight": ONES}, "no place for 1 of its tensors, among them blk.2.attn_norm.weight"),
        ({}, {"blk.0.attn_k.weight": np.ones((64, 32), np.float32)}, r"attn_k.weight has shape \[64, 32\]"),
        ({}, {"blk.0.attn_norm.weight": (ONES.astype(np.int32), Type.I32)}, "i32, which the gguf package cannot"),
        ({}, {"rope_freqs.weight": np.arange(1, 9, dtype=np.float32)}, "rope_freqs.weight is not Llama 3's"),
        ({"general.architecture": "mamba"}, {}, "architecture is 'mamba'"),
        ({"general.type": "adapter"}, {}, "its type is 'adapter'"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope scaling is 'longrope'"),
        ({"llama.rope.scaling.attn_factor": 2.0}, {}, "sets llama.rope.scaling.attn_factor"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count is 8"),
        ({"llama.attention.causal": False}, {}, "causal is False"),
        ({"llama.attention.head_count": [4, 2]}, {}, "head_count is of type ndarray"),
        ({"llama.attention.head_count": 0}, {}, "head_count is 0"),
        ({"llama.block_count": 2**30}, {}, "layers and only 21 tensors"),
        ({"llama.context_length": None}, {}, "lacks llama.context_length"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "pre-tokenizer is 'falcon'"),
        ({"tokenizer.ggml.pre": None}, {}, "pre-tokenizer is 'default'"),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer is of type 't5'"),
        ({"tokenizer.ggml.eos_token_id": 999}, {}, "eos_token_id is 999"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(keys, changes, message, llama, tmp_path):
    metadata, tensors = contents(llama)
    with pytest.raises(SpecloopError, match=message):
        load(write(tmp_path / "model.gguf", metadata | keys, tensors | changes))


def test_a_file_cut_anywhere_is_called_truncated(q4_file, tmp_path):
    whole, path = Path(q4_file).read_bytes(), tmp_path / "cut.gguf"
    for size in [*range(80), *range(80, 7000, 53), *range(7000, len(whole), 4099), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(SpecloopError, match=f"cut.gguf' is truncated or damaged: it has {size:,} bytes"):
            load(path)


HUGE = (2**62).to_bytes(8, "little")


@pytest.mark.parametrize(
    ("after", "skip", "patch", "message"),
    [
        (b"", 0, b"<htm", "is not a GGUF file"),
        (b"", 0, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF", 0, b"\x09", "GGUF version 9"),
        (b"GGUF", 0, b"\0\0\0\x03", "big-endian"),
        (b"GGUF", 4, HUGE, "announces .* tensors"),
        (b"GGUF", 12, HUGE, "announces .* keys"),
        (b"GGUF", 20, HUGE, "announces a value of"),
        (b"ggml.tokens", 8, HUGE, "announces .* strings"),
        (b"ggml.token_type", 8, HUGE, "announces a value of"),
        (b"ggml.tokens", 24, b"\xff", "not UTF-8"),
        (b"block_count", 0, b"\x63", "value of type 99"),
        (b"token_embd.weight", 0, b"\x63", "has 99 dimensions"),
        (b"token_embd.weight", 4, b"\x41", "not whole blocks"),
        (b"token_embd.weight", 4, b"\0", "is empty"),
        (b"token_embd.weight", 12, HUGE, "does not begin where"),
        (b"token_embd.weight", 20, b"\xee", "has type 238"),
        (b"output_norm.weight", 16, b"\x01", "does not begin where"),
    ],
)
def test_a_damaged_header_is_named(after, skip, patch, message, q4_file, tmp_path):
    data = bytearray(Path(q4_file).read_bytes())
    start = data.index(after) + len(after) + skip
    data[start : start + len(patch)] = patch
    (path := tmp_path / "damaged.gguf").write_bytes(data)
    with pytest.raises(SpecloopError, match=message):
        load(path)


@pytest.mark.slow
def test_no_flipped_bit_in_the_keys_raises_another_kind_of_error(q4_file, tmp_path):
    whole, path = Path(q4_file).read_bytes(), tmp_path / "flipped.gguf"
    random, refused = np.random.default_rng(0), 0
    for place in range(whole.index(b"<|endoftext|>")):
        data = bytearray(whole)
        data[place] ^= 1 << random.integers(8)
        path.write_bytes(data)
        try:
            load_skeleton(str(path), trust_remote_code=False)
        except SpecloopError:
            refused += 1
    assert refused > place * 0.8
