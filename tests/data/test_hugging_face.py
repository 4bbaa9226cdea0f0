"""Hugging Face data sets, all on disk: nothing here may open a connection."""

import json
import socket
import sys

import pytest

from specloop.data import Prompt, limits, load_prompts
from specloop.errors import SpecloopError

CHAT = [{"role": "user", "content": "Hi\u2028there"}, {"role": "assistant", "content": "Hello"}]
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: a.jsonl}
  - {split: test, path: b.jsonl}
- config_name: extra
  data_files: c.jsonl
---
"""


@pytest.fixture(autouse=True)
def datasets(monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a host was looked up"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


@pytest.fixture
def clone(tmp_path):
    (folder := tmp_path / "clone").mkdir()
    (folder / "README.md").write_text(CARD)
    for name in "abc":
        (folder / f"{name}.jsonl").write_text(json.dumps({"question": name}))
    return folder


def test_a_saved_data_set(datasets, tmp_path):
    dataset = datasets.Dataset.from_dict({"messages": [CHAT, CHAT], "category": ["maths", "code"]})
    dataset.class_encode_column("category").with_format("numpy", columns=["category"]).save_to_disk(tmp_path / "set")
    prompts = load_prompts(tmp_path / "set")
    assert prompts == [Prompt(0, "maths", ("Hi\u2028there",)), Prompt(1, "code", ("Hi\u2028there",))]
    assert (prompts[1].reply, prompts[1].source) == ("Hello", f"{tmp_path / 'set'}:2")

    next((tmp_path / "set").glob("*.arrow")).write_bytes(b"damaged")
    with pytest.raises(SpecloopError, match="set: cannot be loaded"):
        load_prompts(tmp_path / "set")


def test_saved_splits_are_never_guessed(datasets, tmp_path, monkeypatch):
    splits = {name: datasets.Dataset.from_dict({"ask": [name] * 2}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    assert load_prompts(tmp_path / "set" / "test", column="Ask")[0].turns == ("test",)
    with pytest.raises(SpecloopError, match=r"the splits train, test; name one, as in .*set/train"):
        load_prompts(tmp_path / "set")
    monkeypatch.setattr(limits, "MAX_BYTES", 5)
    with pytest.raises(SpecloopError, match="over the limit of 5 bytes"):
        load_prompts(tmp_path / "set" / "test")


def test_config_and_split(clone):
    for suffix, text in {":main:train": "a", ":main:test": "b", ":extra:train": "c"}.items():
        assert load_prompts(f"hf://{clone}{suffix}") == [Prompt(0, "all", (text,))]
    with pytest.raises(SpecloopError, match="the split must be one of train, test; got 'tset'"):
        load_prompts(f"hf://{clone}:main:tset")
    for suffix in ":test", ":mian:test":
        with pytest.raises(SpecloopError, match=r"(?s)'main', 'extra'|'extra', 'main'"):
            load_prompts(f"hf://{clone}{suffix}")


def test_a_hub_name_reaches_the_library_in_parts(datasets, clone, monkeypatch):
    asked, load = [], datasets.load_dataset_builder

    def from_clone(repo, config, *, revision):
        asked.append((repo, config, revision))
        return load(str(clone), config or "extra")

    monkeypatch.setattr(datasets, "load_dataset_builder", from_clone)
    assert load_prompts("hf://me/set@v1.0:main:test")[0].turns == ("b",)
    assert load_prompts("hf://datasets/me/set")[0].turns == ("c",)
    assert asked == [("me/set", "main", "v1.0"), ("me/set", None, None)]


def test_a_declared_size_is_refused_before_the_download(clone):
    info = "dataset_info:\n- config_name: extra\n  splits:\n  - {name: train, num_bytes: 2000000000, num_examples: 1}\n"
    (clone / "README.md").write_text(CARD.replace("configs:", info + "configs:"))
    with pytest.raises(SpecloopError, match="over the limit of 1,073,741,824 bytes"):
        load_prompts(f"hf://{clone}:extra:train")


def test_one_file_of_a_data_set(tmp_path):
    commit = "a" * 40
    (folder := tmp_path / "hub" / "datasets--me--set" / "snapshots" / commit / "data").mkdir(parents=True)
    (folder / "p.csv").write_text("prompt\none")
    name = f"hf://datasets/me/set@{commit}/data/p.csv"
    assert [(p.turns, p.source) for p in load_prompts(name)] == [(("one",), f"{name}:2")]
    with pytest.raises(SpecloopError, match=r"absent\.csv: cannot be loaded"):
        load_prompts("hf://me/set/absent.csv")


def test_a_loading_script_never_runs(datasets, clone, monkeypatch):
    (clone / "clone.py").write_text(f"open({str(clone / 'ran')!r}, 'w')")
    with pytest.raises(SpecloopError, match="scripts"):
        load_prompts(f"hf://{clone}:main:test")
    assert not (clone / "ran").exists()
    monkeypatch.setattr(datasets, "__version__", "3.6.0")
    with pytest.raises(SpecloopError, match="datasets>=4"):
        load_prompts(f"hf://{clone}:main:test")


@pytest.mark.parametrize("name", ["hf://", "hf://json", "hf://me/set:a:b:c", "hf://me/set?split=test"])
def test_a_malformed_name_gets_the_forms(name):
    with pytest.raises(SpecloopError, match="hf://owner/name:config:split"):
        load_prompts(name)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(SpecloopError, match="pip install datasets"):
        load_prompts("hf://me/set")
