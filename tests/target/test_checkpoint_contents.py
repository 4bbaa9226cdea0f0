"""All of a checkpoint is used or refused: its tensors, and an adapter beside them."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import specloop
from specloop import Engine, SpecloopError, Target
from specloop.parallel import stage
from specloop.target.loading import load_model
from tests.models import reference, tiny_model, tokens_of

PROMPT = [1, 2, 3, 1, 2]
Q = "model.layers.0.self_attn.q_proj"


def saved(folder, extra=(), **config):
    tiny_model(dtype=torch.float32, **config).save_pretrained(folder)
    tensors = load_file(path := folder / "model.safetensors")
    save_file(tensors | {name: torch.ones(2) for name in extra}, path, {"format": "pt"})
    return folder


def decoded(target, **parts):
    return tokens_of(Engine(target, **parts).generate([PROMPT], max_new_tokens=8))[0]


@pytest.mark.parametrize("matmul", ["auto", "torch"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"{Q}.weight_scale", "it is quantised"),
        (f"{Q}.bias", "does not describe"),
        (f"{Q}.lora_A.weight", "does not describe"),
        ("model.layers.0.self_attn.q_norm.weight", "does not describe"),
        ("model.layers.9.mlp.up_proj.weight", "does not describe"),
    ],
)
def test_a_tensor_that_would_go_unused_is_refused(tmp_path, name, cause, matmul):
    with pytest.raises(SpecloopError, match=f"left unused, among them {name}: .*{cause}"):
        Target.from_pretrained(saved(tmp_path, [name]), device="cpu", matmul=matmul)


def test_spare_tensors_pass(tmp_path):
    spare = ["visual.blocks.0.weight", "mtp.fc.weight", "model.layers.2.eh_proj.weight", "v_head.summary.bias"]
    spare += ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.k_scale"]
    target = Target.from_pretrained(
        saved(tmp_path, spare, num_hidden_layers=2, num_nextn_predict_layers=1), device="cpu"
    )
    assert decoded(target) == reference(tiny_model(dtype=torch.float32, num_hidden_layers=2), PROMPT, 8)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_a_pipeline_stage_skips_only_the_other_stages_tensors(tmp_path, family):
    def load():
        def trim(model):
            stage.keep_only(model, range(1), embedding=False, head=False)

        hub = dict(revision=None, trust_remote_code=False)
        return load_model(str(tmp_path), device="cpu", dtype="float32", load_format="auto", trim=trim, **hub)

    saved(tmp_path, family=family)
    assert isinstance(stage.layers_of(load())[1], stage.AbsentLayer)
    saved(tmp_path, [f"{Q}.weight_scale"], family=family)
    with pytest.raises(SpecloopError, match="left unused"):
        load()


def adapted(folder, modules=("q_proj", "down_proj"), *, tied=False, **options):
    peft = pytest.importorskip("peft")
    base = tiny_model(dtype=torch.float32, tie_word_embeddings=tied)
    base.save_pretrained(folder / "base")
    base.name_or_path = str(folder / "base")
    plain = reference(base, PROMPT, 8)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=list(modules), task_type="CAUSAL_LM", **options))
    for name, weight in model.named_parameters():
        if "lora_" in name and "magnitude" not in name:
            torch.nn.init.normal_(weight, std=0.3)
    model.eval().save_pretrained(folder / "adapter", save_embedding_layers=False)
    expected = reference(model.get_base_model(), PROMPT, 8)
    assert expected != plain
    return model, expected


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    "options",
    [{}, dict(use_dora=True), dict(modules=["lm_head"], tied=True), dict(modules=["embed_tokens", "lm_head"])],
    ids=["lora", "dora", "a tied head", "both tables"],
)
def test_a_peft_model_and_its_folder_decode_as_peft_does(tmp_path, options):
    model, expected = adapted(tmp_path, **options)
    loaded = Target.from_pretrained(tmp_path / "adapter", device="cpu")
    for target in Target(model), loaded:
        assert decoded(target, drafter=specloop.NGram()) == expected
        head, states = target.held_model.get_output_embeddings(), torch.eye(model.config.hidden_size)
        torch.testing.assert_close(target.table(head), model.get_output_embeddings()(states).T)
    assert (loaded.unknown_code is None) == (not options.get("tied"))
    assert reference(model.get_base_model(), PROMPT, 8) == expected


def test_an_adapter_beside_its_base_is_applied_once_and_never_skipped(tmp_path, monkeypatch):
    model, expected = adapted(tmp_path)
    model.save_pretrained(folder := tmp_path / "base")
    assert decoded(Target.from_pretrained(folder, device="cpu")) == expected
    tensors = load_file(path := folder / "adapter_model.safetensors")
    save_file({name.replace("q_proj", "query"): tensor for name, tensor in tensors.items()}, path)
    with pytest.raises(SpecloopError, match="of the adapter's tensors"):
        Target.from_pretrained(folder, device="cpu")
    monkeypatch.setattr("specloop.target.adapters.find_spec", lambda _name: None)
    with pytest.raises(SpecloopError, match="needs peft"):
        Target.from_pretrained(folder, device="cpu")


def test_a_config_without_weights_does_not_make_an_adapter_its_own_base(tmp_path):
    model, expected = adapted(tmp_path)
    model.config.save_pretrained(folder := tmp_path / "adapter")
    assert decoded(Target.from_pretrained(folder, device="cpu")) == expected
    model.peft_config["default"].base_model_name_or_path = str(folder)
    model.peft_config["default"].save_pretrained(folder)
    with pytest.raises(SpecloopError, match="holds no base model's weights"):
        Target.from_pretrained(folder, device="cpu")


def test_an_adapter_outside_the_layers_is_refused():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(SpecloopError, match="PROMPT_TUNING cannot be served exactly"):
        Target(model)


@pytest.mark.filterwarnings("ignore")
def test_torch_aos_dynamic_head_drafts_in_fp16_and_is_refused_in_int8():
    def quantised(dtype):
        return torch.ao.quantization.quantize_dynamic(tiny_model(dtype=torch.float32), {"lm_head"}, dtype=dtype)

    model = quantised(torch.float16)
    assert decoded(Target(model), drafter=specloop.Eagle3(load_format="dummy")) == reference(model, PROMPT, 8)
    with pytest.raises(SpecloopError, match="lm_head quantises activations by all the tokens of a pass"):
        Target(quantised(torch.qint8))
