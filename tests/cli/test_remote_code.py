"""A folder's own code runs only when asked for, and nothing prompts. Here that code would write a marker file."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from specloop import SpecloopError, Target

CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()

class Config(transformers.LlamaConfig):
    model_type = "homemade"

class Model(transformers.LlamaForCausalLM):
    config_class = Config

class Tokenizer(transformers.PreTrainedTokenizerFast):
    pass
"""
MODEL = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
TOKENIZER = {"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}, "tokenizer_class": "Tokenizer"}


@pytest.fixture
def marker(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("asked on the terminal"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    return tmp_path / "marker"


@pytest.fixture
def folder(tmp_path, marker):
    tiny, folder = Target.from_pretrained("tiny"), tmp_path / "model"
    tiny.model.save_pretrained(folder)
    tiny.tokenizer.save_pretrained(folder)
    (folder / "own.py").write_text(CODE.format(marker=str(marker)))
    return folder


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize(
    "overrides",
    [
        "target.name=model",
        "target.name=model target.load_format=dummy",
        "target.name=model target.trust_remote_code=null",
        "drafter=draft_model drafter.name=model",
        "drafter=draft_model drafter.name=model target.trust_remote_code=true",
    ],
)
@pytest.mark.sample(2)
def test_a_model_that_needs_its_code_is_refused(refusal, folder, marker, overrides):
    edit(folder / "config.json", **MODEL, model_type="homemade")
    assert "custom code" in refusal(*overrides.split())
    assert not marker.exists()


def test_a_tokenizer_that_needs_its_code_is_refused(refusal, folder, marker):
    model = Target.from_pretrained(folder).model
    edit(folder / "tokenizer_config.json", **TOKENIZER)
    assert "custom code" in refusal("target.name=model")
    assert "custom code" in refusal("drafter=draft_model", "drafter.name=model")
    with pytest.raises(SpecloopError, match="custom code"):
        _ = Target(model).tokenizer
    assert not marker.exists()


def test_code_that_transformers_can_do_without_is_left_alone(run, folder, marker):
    edit(folder / "config.json", **MODEL)
    (folder / "custom_generate").mkdir()
    shutil.copy(folder / "own.py", folder / "custom_generate" / "generate.py")
    run("target.name=model", "drafter=draft_model", "drafter.name=model")
    assert not marker.exists()


@pytest.mark.parametrize(("file", "keys"), [("config.json", MODEL), ("tokenizer_config.json", TOKENIZER)])
def test_it_runs_when_asked_for(run, folder, marker, file, keys):
    edit(folder / file, **keys)
    run("target.name=model", "target.trust_remote_code=true")
    assert marker.exists()


def test_a_draft_model_has_its_own_switch(run, folder, marker):
    edit(folder / "config.json", **MODEL)
    run("drafter=draft_model", "drafter.name=model", "drafter.trust_remote_code=true")
    assert marker.exists()


@pytest.mark.parametrize("value", [None, "no"])
def test_only_true_means_yes(folder, marker, value):
    edit(folder / "config.json", **MODEL, model_type="homemade")
    with pytest.raises(SpecloopError, match="trust_remote_code must be true or false"):
        Target.from_pretrained(folder, trust_remote_code=value)
    assert not marker.exists()


def test_a_head_checkpoint_runs_no_code(run, refusal, tmp_path, marker):
    class Payload:
        def __reduce__(self):
            return Path.touch, (marker,)

    run("drafter=eagle3", "train.data.limit=10", "train.data.max_new_tokens=6", "train.epochs=1", name="trained")
    head = tmp_path / "trained" / "drafter"
    (head / "own.py").write_text(CODE.format(marker=str(marker)))
    edit(head / "config.json", **MODEL)
    run("drafter=eagle3", f"drafter.checkpoint={head}", "target.trust_remote_code=true")
    (head / "model.safetensors").unlink()
    torch.save({"fc.weight": Payload()}, head / "pytorch_model.bin")
    assert "pytorch_model.bin" in refusal("drafter=eagle3", f"drafter.checkpoint={head}")
    assert not marker.exists()
