"""Rollouts that the release before the native matmul stored are still found under their names.

`fixtures/released_cache` is the `cache_dir` that `roll_out` filled there, for each target below, with transformers
5.27.1. It is never written again.
"""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from specloop import Target
from specloop.evaluation import Rollout
from specloop.rollouts.store import Store
from specloop.target.loading import load_model
from specloop.target.matmul import works_here
from specloop.target.tiny import tiny_tokenizer
from tests.models import forbid_decoding

STORED = Path(__file__).parent / "fixtures/released_cache/rollouts"
# The layers whose weights fit in 16 bits, which fbgemm took; oneDNN took the rest. Then the folder's name.
TARGETS = {
    "onednn": ("no layer", "81e43093733709258517e376"),
    "mixed": ("mlp", "fec331454e0345f6c637b425"),
    "fbgemm": ("", "6df3ee6aa72d65ab108346a6"),
}


def make_target(kind, **options):
    hub = {"revision": None, "trust_remote_code": False}
    model = load_model("tiny", device="cpu", dtype="float32", load_format="auto", **hub)
    for name, weight in model.named_parameters():
        if TARGETS[kind][0] in name:
            weight.data = weight.data.half().float()
    return Target(model, tokenizer=tiny_tokenizer(), **options)


def roll_out(target, cache_dir):
    rollout = Rollout(target, ["abc"], max_new_tokens=3, cache_dir=cache_dir)
    ((_, request),) = rollout.questions
    return rollout.cache.recording(request, rollout.outputs[0].token_ids, [1])


def restored(kind, target, cache_dir):
    """A folder's name follows the library versions, through the target's config."""
    return shutil.copytree(STORED / TARGETS[kind][1], Store(cache_dir, target).folder, dirs_exist_ok=True)


@pytest.mark.parametrize("compiler", [True, False])
@pytest.mark.parametrize("kind", TARGETS)
def test_answers_and_features_are_hits(kind, compiler, tmp_path, monkeypatch):
    if not compiler:
        if kind != "onednn" and "fbgemm" not in torch.backends.quantized.supported_engines:
            pytest.skip("the release shared out the layers otherwise on this machine")
        monkeypatch.setattr("specloop.target.matmul.works_here", lambda name: name != "native" and works_here(name))
    target = make_target(kind)
    assert compiler or "native" not in target.matmul
    folder = restored(kind, target, tmp_path)
    forbid_decoding(monkeypatch)
    monkeypatch.setattr(Store, "write", lambda *_, **__: pytest.fail("a file was made again"))
    (features,) = folder.glob("*.tap1.safetensors")
    assert torch.equal(roll_out(target, tmp_path).features, load_file(features)["features"])


@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="a folder's name follows the library versions")
@pytest.mark.parametrize("kind", TARGETS)
def test_a_target_keeps_its_folder(kind, tmp_path):
    assert Store(tmp_path, make_target(kind)).folder.name == TARGETS[kind][1]


def test_a_matmul_that_is_asked_for_by_name_keeps_its_own_rounding(tmp_path):
    target = make_target("mixed", matmul="torch")
    folder = restored("mixed", target, tmp_path)
    roll_out(target, tmp_path)
    assert len(list(folder.glob("[!.]*.safetensors"))) == 4
