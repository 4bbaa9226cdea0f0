"""Against the logits that the speculators package gave. experiments/speculators_oracle.py records them."""

import pytest
import torch
from safetensors.torch import load_file

from specloop import DFlash, Engine, Sampling, StaticTree
from specloop.drafters.head import layer_windows
from tests.checkpoints.setting import (
    FIXTURES,
    TOKENS,
    attached,
    config_of,
    edited,
    stored_target,
    tensors_of,
    unrolled_logits,
)
from tests.drafters.test_learned import record_drafts, training_logits
from tests.models import static

RECORDED = {
    name: logits for name, logits in load_file(FIXTURES / "speculators_logits.safetensors").items() if "/" in name
}


@pytest.mark.parametrize("folder", RECORDED)
def test_logits_equal_those_of_speculators_at_every_depth(folder):
    drafter, expected = attached(folder), RECORDED[folder]
    rows, depths = torch.arange(len(expected))[:, None], torch.arange(expected.shape[1])
    # speculators measures a window from the draft's root; we, like the engines, from each drafted token.
    window = max(filter(None, layer_windows(drafter.head.config)), default=len(TOKENS))
    if isinstance(drafter, DFlash):
        comparable = (rows + drafter.head.block_size < window).expand(-1, len(depths))
    else:
        comparable = (rows + depths < window) | (depths == 0)
    assert comparable.sum(0).min() >= 2
    found = unrolled_logits(drafter)[: len(expected)]
    torch.testing.assert_close(found[comparable], expected[comparable], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("folder", [name for name in RECORDED if name.startswith("ours")])
def test_we_still_export_what_speculators_read(folder, tmp_path):
    attached(folder, layout=folder.rpartition(".")[2]).save(tmp_path)
    torch.testing.assert_close(tensors_of(tmp_path), tensors_of(folder), rtol=0, atol=0)
    found, expected = config_of(tmp_path), config_of(folder)
    if "speculators_config" in found:
        assert found["speculators_config"]["verifier"]["name_or_path"] == str(FIXTURES / "target")
        found["speculators_config"]["verifier"]["name_or_path"] = "target"
        layers = found.pop("transformer_layer_config")
        assert layers.items() >= expected.pop("transformer_layer_config").items()
    assert found.items() >= expected.items()  # a later transformers may add layer keys


@pytest.mark.parametrize("folder", [name for name in RECORDED if name.startswith("theirs")])
@pytest.mark.parametrize(
    "mode", [pytest.param(static, marks=pytest.mark.slow), pytest.param(lambda e: e, id="trimmed")]
)
@torch.no_grad()
def test_every_variant_decodes_as_it_unrolls(monkeypatch, folder, mode):
    target, drafter, seen = stored_target(), attached(folder), record_drafts(monkeypatch)
    depth = drafter.head.depth if isinstance(drafter, DFlash) else 4
    tree = StaticTree(choices=[[0] * length for length in range(1, depth + 1)] + [[1], [1, 0]])
    engine = mode(Engine(target, drafter=drafter, tree=tree, batch_size=2, max_num_tokens=5))
    prompts = [TOKENS[:2].tolist(), TOKENS[:9].tolist()]  # one grows past the window, and one starts past it
    engine.generate(prompts, max_new_tokens=8, sampling=Sampling(temperature=1.5, seed=1))
    assert {len(path) for _, path, _ in seen} == set(range(depth))
    for text, path, logits in seen:
        expected = training_logits(drafter, target, text + path, len(text) - 2, len(path) + 1)
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=2e-5)


def test_a_dflash_window_is_measured_from_each_drafted_token(tmp_path):
    """z-lab's mask: position p sees position k if p - k < window."""
    sliding = {"transformer_layer_config.layer_types": ["sliding_attention"] * 2}
    drafter = attached(edited("theirs/dflash.causal_window.speculators", tmp_path, sliding))
    del drafter.head.layers[1]
    features = torch.randn(1, len(TOKENS), 16, generator=torch.Generator().manual_seed(0))
    moved = features.index_fill(1, torch.tensor([4]), 1.0)
    changed = (unrolled_logits(drafter, features=features) != unrolled_logits(drafter, features=moved)).any(-1)
    rows, depths = torch.arange(len(changed))[:, None], torch.arange(1, 4)
    assert torch.equal(changed, (rows >= 4) & (rows + 1 + depths - 4 < 6))
