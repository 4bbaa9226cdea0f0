"""Targets in q8_0 and q4_0: their values against the `gguf` package's rounding, and their bits in any pass."""

import copy
import json
import re

import gguf
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from experiments import quantization as experiment
from specloop import Engine, SpecloopError, Target
from specloop.core.tree import DraftTree
from specloop.target import Block, matmul
from specloop.target.attention import CachedAttention
from specloop.target.fingerprint import target_digest
from specloop.target.loading import load_model
from specloop.target.packed import block_type, pack_weights, unpacked
from specloop_kernels.native.blocks import round_activations
from tests.hybrids import HYBRIDS
from tests.integer_targets import float_model, quantised
from tests.models import FAMILIES, quick_first, random_prompts

(TEXT,) = random_prompts([23])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    float_model().bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


def rounded_by_gguf(matrix, kind):
    kind = gguf.GGMLQuantizationType[kind.upper()]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.detach().contiguous().numpy(), kind), kind))


def logits_in_chunks(target, size, backend="auto"):
    cache, text, parts = target.new_cache(slots=1, positions=len(TEXT), backend=backend), torch.tensor([TEXT]), []
    for start in range(0, len(TEXT), size):
        chunk = text[:, start : start + size]
        block = Block.text(chunk, torch.tensor([start]), context=start + chunk.shape[1])
        parts.append(target.forward(cache, [block])[0].logits[0])
    return torch.cat(parts)


@torch.inference_mode()
def assert_same_bits(target, backend="auto"):
    singles = logits_in_chunks(target, 1, backend)
    for size in (5, len(TEXT)):
        assert torch.equal(logits_in_chunks(target, size, backend), singles)
    # The text's tokens are every second node of a tree, beside another request's.
    cache, text = target.new_cache(slots=2, positions=len(TEXT) + 8, backend=backend), torch.tensor([TEXT, TEXT[::-1]])
    target.forward(cache, [Block.prompt(text[row, None, :16], row=row, start=0, score_last=False) for row in (0, 1)])
    tree = DraftTree(text[:, [16, 0, 17, 1, 18, 2, 19]], torch.tensor([[-1, 0, 0, 2, 2, 4, 4]] * 2))
    (output,) = target.forward(cache, [Block(tree.tokens, torch.tensor([16, 16]), *tree.ancestry("torch"))])
    assert torch.equal(output.logits[0, ::2], singles[16:20])


@pytest.mark.parametrize("family", quick_first(dict.fromkeys(["llama", "qwen3_5_text", *FAMILIES, *HYBRIDS]), 2))
def test_logits_are_bit_equal_in_any_tree_batch_and_chunk(family):
    target = quantised(family)
    assert target.execution.startswith("fused") and "q4_0" in target.matmul and not target.jumps
    assert_same_bits(target)


@pytest.mark.parametrize("family", quick_first(["gemma2", "qwen3_5_text", "mixtral"]))
def test_they_are_bit_equal_on_torchs_ops_too(family):
    target = quantised(family)
    assert_same_bits(target, "torch")
    target.runner.fall_back("the test asks for it")
    assert_same_bits(target)


@pytest.mark.parametrize(
    ("family", "kind", "tied"),
    [("llama", "q4_0", False), ("gpt2", "q4_0", True), ("llama", "q8_0", True), ("qwen3_5_text", "q4_0", False)],
)
@pytest.mark.sample(2)
def test_logits_are_those_of_transformers_with_rounded_weights_and_activations(tmp_path, family, kind, tied):
    float_model(family, tie_word_embeddings=tied).bfloat16().save_pretrained(tmp_path)
    target = Target.from_pretrained(tmp_path, quantization=kind, kv_dtype="float32")
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    original, rounded = copy.deepcopy(oracle), set()
    for name, layer in oracle.named_modules():
        if not isinstance(layer, nn.Linear | Conv1D | nn.Embedding):
            continue
        matrix = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        stays_float = len(matrix) < 32 or matrix.shape[1] % 32 or name.endswith("wpe")
        expected = None if stays_float else "q8_0" if layer.weight is oracle.lm_head.weight else kind
        if expected and layer.weight not in rounded:
            matrix.copy_(rounded_by_gguf(matrix, expected))
            rounded.add(layer.weight)
        if expected and not isinstance(layer, nn.Embedding):
            layer.register_forward_pre_hook(lambda _, args: round_activations(args[0]))
        held = target.held_model.get_submodule(name).weight
        assert block_type(held) == expected and torch.equal(unpacked(held), layer.weight)
    assert (target.held_model.lm_head.weight is target.held_model.get_input_embeddings().weight) == tied

    with torch.inference_mode():
        found = logits_in_chunks(target, 5)
        expected, whole = (model(torch.tensor([TEXT])).logits[0] for model in (oracle, original))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.min() < 1e-5 and errors.max() < 0.1  # a code that rounds the other way moves all later tokens
    assert (found - expected).norm() < (found - whole).norm()


def test_it_names_its_blocks_and_routers_stay_float():
    target = quantised(num_key_value_heads=4)
    assert target.quantization == "q4_0 with q8_0" and target.matmul == {"q4_0": 14, "q8_0": 1}
    assert target.execution.endswith("with integer matmuls in q4_0 with q8_0")
    layers = nn.ModuleDict({name: nn.Linear(64, 64) for name in ("gate", "router", "gate_proj")})
    pack_weights(layers, quantization="q4_0")
    assert [block_type(layer.weight) for layer in layers.values()] == [None, None, "q4_0"]


def test_a_model_whose_bits_depend_on_the_pass_is_refused():
    model = float_model()
    pack_weights(model, widen=True, quantization="q8_0")
    model.model.norm.register_forward_hook(lambda _module, _args, x: x * (1 + 1e-6 * x.shape[1]))
    with pytest.raises(SpecloopError, match="need the same bits in every pass"):
        Target(model)


def test_a_fault_that_every_pass_shares_is_refused_too(monkeypatch):
    attend = CachedAttention.__call__
    monkeypatch.setattr(CachedAttention, "__call__", lambda *args, **options: 0.5 * attend(*args, **options))
    with pytest.raises(SpecloopError, match="differ from its own eager logits"):
        quantised()


@pytest.mark.parametrize("kind", quick_first(["q4_0", "q8_0"]))
def test_a_weight_of_nan_is_not_rounded_away(kind):
    model = float_model()
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] = torch.nan
    pack_weights(model, widen=True, quantization=kind)
    with pytest.raises(SpecloopError, match="logits are NaN"):
        Target(model)


def test_the_model_stays_quantised_when_it_is_read_copied_or_refreshed(folder):
    target, text = Target.from_pretrained(folder, quantization="q4_0"), torch.tensor(TEXT)
    before, digest = target.read(text).logits, target_digest(target)
    model = target.model
    assert torch.equal(target.table(model.lm_head), unpacked(model.lm_head.weight))
    with pytest.raises(TypeError, match="in q8_0 cannot be changed"), torch.no_grad():
        model.lm_head.weight.mul_(2)
    twin = copy.deepcopy(target)
    assert target_digest(twin) == target_digest(target) == digest

    with torch.no_grad():
        model.model.norm.weight.mul_(2)
    with pytest.raises(SpecloopError, match="refresh_weights"):
        target.read(text)
    Engine(target).refresh_weights()
    assert torch.equal(target.read(text).logits, 2 * before) and torch.equal(twin.read(text).logits, before)
    assert target.quantization == "q4_0 with q8_0" and target_digest(target) != digest


def test_equal_values_in_floats_have_another_fingerprint():
    target = quantised()
    floats = float_model()
    floats.load_state_dict({name: unpacked(each) for name, each in target.held_model.state_dict().items()})
    assert target_digest(Target(floats)) != target_digest(target)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(matmul="torch"), "target.matmul cannot be 'torch'"),
        (dict(compile=True), "target.compile does not use"),
        (dict(dtype="bfloat16"), "dtype cannot be torch.bfloat16"),
        (dict(quantization="q4_k"), "q8_0, q4_0, int8"),
    ],
)
def test_settings_that_cannot_serve_it_are_refused(folder, options, words):
    with pytest.raises(SpecloopError, match=words):
        Target.from_pretrained(folder, **dict(quantization="q4_0") | options)


@pytest.mark.simulated_gpu
def test_a_gpu_is_refused(folder):
    with pytest.raises(SpecloopError, match="q8_0 runs on a CPU alone"):
        Target.from_pretrained(folder, device="cuda", quantization="q8_0")


def test_a_machine_without_the_kernels_is_told_why(folder, monkeypatch):
    monkeypatch.setattr(matmul.native, "failure", lambda: "no C compiler was found")
    with pytest.raises(SpecloopError, match="q4_0 needs the native kernels, but no C compiler"):
        Target.from_pretrained(folder, quantization="q4_0")


@pytest.mark.slow
def test_a_split_target_an_adapter_and_a_quantised_checkpoint_are_refused(folder, tmp_path):
    how = dict(device="cpu", dtype="auto", load_format="auto", trust_remote_code=False)
    with pytest.raises(SpecloopError, match="split target cannot have quantization=q4_0"):
        load_model(str(folder), trim=lambda model: None, quantization="q4_0", **how)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "gptq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SpecloopError, match="already quantised, by gptq"):
        Target.from_pretrained(tmp_path, quantization="q4_0")
    peft = pytest.importorskip("peft")
    base = AutoModelForCausalLM.from_pretrained(folder)
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    with pytest.raises(SpecloopError, match="cannot apply the adapter"):
        Target.from_pretrained(tmp_path / "adapter", quantization="q4_0")


def test_torchaos_types_point_to_these_on_a_cpu(folder, monkeypatch):
    monkeypatch.setattr("specloop.target.quantization.find_spec", lambda name: None)
    with pytest.raises(SpecloopError, match=r"needs torchao.*q8_0 or q4_0"):
        Target.from_pretrained(folder, quantization="int4")


@pytest.mark.slow
def test_the_experiment_ranks_the_types(capsys):
    experiment.main(["--model", "tiny", "--limit", "2", "--new-tokens", "8"])
    eight, four = map(float, re.findall(r"q8_0 \| ([\d.]+)", capsys.readouterr().out))
    assert 0 <= eight < four < 0.1
