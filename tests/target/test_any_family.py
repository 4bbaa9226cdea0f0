"""Types beyond those of tests.models. `python -m experiments.families` sweeps them all."""

import pytest

from specloop.target import ModelState
from tests.any_family import try_type

QUICK = ["qwen3_5", "qwen3_vl", "mistral3", "gemma4", "stablelm", "afmoe", "video_llama_3"]
OTHERS = [
    "qwen3_5_moe",
    "qwen2_5_vl",
    "kimi_k25",
    "glm4v",
    "lfm2_vl",
    "gemma4_text",
    "gemma4_unified",
    "nemotron",
    "bamba",
    "mamba2",
]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_it_decodes_exactly(name):
    assert try_type(name) == ("exact", "")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("deepseek_v32", "is sparse"),
        ("bert", "bidirectional"),
        ("doge", "attention mask"),
        ("jamba", "not intercepted"),
    ],
)
def test_a_refusal_names_the_cause(name, cause):
    verdict, detail = try_type(name)
    assert verdict == "refused" and cause in detail


def test_the_sweep_can_find_a_wrong_one(monkeypatch):
    monkeypatch.setattr(ModelState, "keep_path", lambda *_: None)
    assert try_type("llama").verdict == "wrong"
