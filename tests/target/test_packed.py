"""Loading straight into packed weights, against transformers' own fp32 load."""

import copy
import json
import multiprocessing

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

import specloop
from specloop import SpecloopError, Target
from specloop.cli import engine as cli_engine
from specloop.evaluation import Rollout
from specloop.planning import plan
from specloop.target import packed
from specloop.target.fingerprint import require_unedited, target_digest
from specloop.target.packed import PackedWeight, pack_weights, unpacked
from specloop_kernels import native
from specloop_kernels.native.panels import TYPES
from tests.models import FAMILIES, random_prompts, reference, tiny_model, tokens_of

pytestmark = pytest.mark.skipif(not native.available(), reason="no C compiler")

TEXT = torch.tensor(random_prompts([11])[0])
WIDE = dict(hidden_size=128, intermediate_size=160)  # so that each matrix covers whole pages


def saved(folder, family="llama", dtype=torch.bfloat16, shard="1GB", **overrides):
    model = tiny_model(family, dtype=torch.float32, **overrides)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape) * (weight.ndim == 1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), tie_word_embeddings=True, **WIDE)


def load(folder, kind=Target):
    return kind.from_pretrained(folder, device="cpu")


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def packed_types(model):
    return {TYPES[weight.panels.type] for weight in model.parameters() if isinstance(weight, PackedWeight)}


def check_load(folder):
    target, oracle = load(folder), stock(folder)
    types, digest = packed_types(target.held_model), target_digest(target)
    assert digest == target_digest(Target(stock(folder), matmul="torch"))
    assert target.execution.startswith("fused")
    model = target.model
    assert model is target.model and type(model) is type(oracle) and not model.training
    assert target_digest(target) == digest and not target.edited
    assert model.config.to_dict() == oracle.config.to_dict() and model.generation_config == oracle.generation_config
    assert model.config._attn_implementation == oracle.config._attn_implementation
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(oracle.named_buffers()), atol=0, rtol=0)
    described = [[(name, type(w), w.requires_grad) for name, w in each.named_parameters()] for each in (model, oracle)]
    assert described[0] == described[1]  # a tied weight is listed once
    oracle.set_attn_implementation("eager")  # SDPA has no softcap
    torch.testing.assert_close(target.read(TEXT).logits[0, 0], oracle(TEXT[None]).logits[0, -1], atol=3e-4, rtol=1e-4)
    return types


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[] if each == "gpt2" else pytest.mark.slow) for each in FAMILIES]
)
def test_every_family_loads_as_in_transformers(tmp_path, family):
    assert check_load(saved(tmp_path, family)) == {torch.bfloat16}


@pytest.mark.parametrize(
    ("dtype", "tied", "shard"),
    [(torch.bfloat16, True, "1GB"), (torch.float16, False, "100KB"), (torch.float32, True, "100KB")],
)
def test_each_type_loads_tied_or_not_and_sharded_or_not(tmp_path, dtype, tied, shard):
    assert check_load(saved(tmp_path, dtype=dtype, shard=shard, tie_word_embeddings=tied, **WIDE)) == {dtype}


def rewrite(folder, change, name="model.safetensors"):
    tensors = load_file(folder / "model.safetensors")
    save_file({key: change(key, tensor.clone()) for key, tensor in tensors.items()}, folder / name, {"format": "pt"})


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    "case",
    [
        "the config claims bf16",
        "an index is left over",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("mixed matrices", "fp32 norms", "the config names the file", "overlapping views")
        ),
    ],
)
def test_no_weight_is_rounded_or_lost_in_an_odd_checkpoint(tmp_path, case):
    saved(tmp_path, dtype=torch.float32, **WIDE)
    expected = {torch.float32}
    if case == "the config claims bf16":
        configure(tmp_path, dtype="bfloat16")
    elif case == "an index is left over":
        rewrite(tmp_path, lambda _, tensor: tensor.bfloat16(), "old.safetensors")
        shards = dict.fromkeys(load_file(tmp_path / "old.safetensors"), "old.safetensors")
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    elif case == "mixed matrices":
        rewrite(tmp_path, lambda key, w: w.half() if "q_proj" in key else w if "up_proj" in key else w.bfloat16())
        expected = set(TYPES)
    elif case == "fp32 norms":
        rewrite(tmp_path, lambda _, tensor: tensor.bfloat16() if tensor.ndim == 2 else tensor)
        expected = {torch.bfloat16}
    elif case == "the config names the file":
        rewrite(tmp_path, lambda _, tensor: tensor, "own.safetensors")
        rewrite(tmp_path, lambda _, tensor: tensor.bfloat16())
        configure(tmp_path, transformers_weights="own.safetensors")
    else:
        tensors, both = load_file(tmp_path / "model.safetensors"), torch.randn(161, 128) / 4
        tensors |= {"model.layers.0.mlp.gate_proj.weight": both[:-1], "model.layers.0.mlp.up_proj.weight": both[1:]}
        torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
        (tmp_path / "model.safetensors").unlink()
    assert check_load(tmp_path) == expected


def test_no_fp32_matrix_is_made_from_a_16_bit_checkpoint(folder, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
    matrices = {weight.shape for weight in stock(folder).parameters() if weight.ndim == 2}

    class Watch(TorchDispatchMode):
        made = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            for each in tree_leaves(result):
                if type(each) is torch.Tensor and each.is_cpu and each.dtype == torch.float32:
                    self.made += each.shape in matrices
            return result

    with Watch() as ours:
        load(folder)
    with Watch() as theirs:
        stock(folder)
    assert ours.made == 0 < theirs.made


def test_the_model_generates_learns_and_saves_as_an_ordinary_one(folder, tmp_path):
    target, oracle = load(folder), stock(folder)
    with torch.inference_mode():
        model = target.model
    assert reference(model, [1, 2, 3], 6) == reference(oracle, [1, 2, 3], 6)
    for name, each in (("ours", model), ("theirs", oracle)):
        each(TEXT[None], labels=TEXT[None]).loss.backward()
        each.save_pretrained(tmp_path / name)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), oracle.parameters(), strict=True))
    ours, theirs = ({path.name: path.read_bytes() for path in each.iterdir()} for each in tmp_path.iterdir())
    assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize("kind", [specloop.Eagle3, specloop.MTP, specloop.DFlash])
def test_training_decoding_replay_and_planning_never_build_the_model(folder, tmp_path, kind):
    target, prompts = load(folder), random_prompts([3, 4, 5, 6] * 3)
    engine = specloop.Engine(target, drafter=kind(), tree=specloop.Chain(depth=2))
    options = dict(data=specloop.TrainingData(prompts=prompts, max_new_tokens=6), training=specloop.Training(epochs=1))
    specloop.train_drafter(engine, folder=tmp_path, cache_dir=tmp_path / "cache", **options)
    engine = specloop.Engine(target, drafter=kind(checkpoint=tmp_path / "drafter"), tree=specloop.Chain(depth=2))
    expected = [reference(stock(folder), prompt, 6) for prompt in prompts[:2]]
    assert tokens_of(engine.generate(prompts[:2], max_new_tokens=6)) == expected
    rollout = Rollout(target, prompts[:2], max_new_tokens=6, cache_dir=tmp_path / "cache")
    assert tokens_of(rollout.replay(engine)) == expected
    plan(engine, rollout, depth=2, nodes=[3], batch_sizes=[1], repeats=3)
    assert "model" not in vars(target) and packed_types(target.held_model)


@pytest.mark.parametrize("name", ["lm_head.weight", pytest.param("model.norm.weight", marks=pytest.mark.slow)])
def test_an_edit_is_noticed(folder, monkeypatch, name):
    monkeypatch.setattr(cli_engine, "_kept", [])
    config = {"_target_": "specloop.Target.from_pretrained", "name": str(folder), "device": "cpu"}
    target = cli_engine.load_target(config)
    weight = target.model.get_parameter(name)
    require_unedited(target)
    assert cli_engine.load_target(config) is target
    with torch.no_grad():
        weight.mul_(2)
    with pytest.raises(SpecloopError, match="changed after"):
        require_unedited(target)
    assert cli_engine.load_target(config) is not target


def test_a_write_to_a_packed_weight_is_refused_and_not_lost():
    weight = PackedWeight(torch.ones(3, 4), torch.float32, transposed=False)
    with pytest.raises(TypeError, match="cannot be changed"):
        weight.mul_(2)
    assert torch.equal(torch.zeros(3, 4).add_(weight), torch.ones(3, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_callers_model_is_left_alone(dtype):
    model = tiny_model(dtype=dtype, **WIDE)
    weights, values = list(model.parameters()), copy.deepcopy(model.state_dict())
    addresses = [weight.data_ptr() for weight in weights]
    target = Target(model)
    assert target.model is model and target.execution.startswith("fused")
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert [weight.data_ptr() for weight in weights] == addresses
    torch.testing.assert_close(model.state_dict(), values, atol=0, rtol=0)


@pytest.mark.parametrize("holder", ["matrix", "parameter", "buffer", "attribute"])
@pytest.mark.parametrize("view", [lambda w: w[:64], lambda w: w[32:], lambda w: w[8::2, ::2]], ids=range(3))
def test_pages_that_another_tensor_uses_are_not_released(holder, view):
    whole = torch.randn(96, 128)
    kept, model = whole.clone(), nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[0].weight = nn.Parameter(whole[:64])
    name = "weight" if holder == "matrix" else "other"
    if holder == "buffer":
        model[1].register_buffer(name, view(whole))
    else:
        setattr(model[1], name, view(whole) if holder == "attribute" else nn.Parameter(view(whole)))
    pack_weights(model, widen=True)
    assert torch.equal(unpacked(model[0].weight), kept[:64])
    assert torch.equal(unpacked(getattr(model[1], name)), view(kept))


def test_only_whole_pages_of_a_packed_matrix_are_released():
    whole = torch.ones(20 * packed.mmap.PAGESIZE)
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(whole[7:-7].view(2, -1))
    pack_weights(layer, widen=True)
    assert whole[:7].all() and whole[-7:].all() and not whole.all() and unpacked(layer.weight).all()


def test_a_deep_copy_gives_the_same_logits(folder):
    target = load(folder)
    expected, twin = target.read(TEXT).logits, copy.deepcopy(target)
    del target
    assert torch.equal(twin.read(TEXT).logits, expected) and torch.equal(twin.read(TEXT, [1]).logits, expected)


def test_a_subclass_can_edit_the_model_that_it_is_given(folder):
    class Doubled(Target):
        def __init__(self, model, **options):
            model.lm_head.weight.data.mul_(2)
            super().__init__(model, **options)

    expected = Doubled(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)).read(TEXT).logits
    assert torch.equal(Doubled.from_pretrained(folder).read(TEXT).logits, expected)


def test_the_default_dtype_and_device_do_not_change_the_results(folder):
    expected = load(folder).read(TEXT).logits
    torch.set_default_dtype(torch.float64)
    try:
        target = load(folder)
        torch.testing.assert_close(target.read(TEXT).logits, expected, atol=3e-4, rtol=1e-4)
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        assert target.model.device.type == "cpu"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_use_a_target_that_ran_on_threads(folder):
    def work():
        assert torch.equal(target.read(TEXT).logits, expected)

    target = load(folder)
    torch.set_num_threads(2)
    try:
        expected = target.read(TEXT).logits
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join(60)
        worker.kill()
    finally:
        torch.set_num_threads(1)
    assert worker.exitcode == 0
