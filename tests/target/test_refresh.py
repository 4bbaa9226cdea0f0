"""A target follows its model's weights at a refresh. transformers' own forward pass is the oracle."""

import copy

import pytest
import torch

from specloop import SpecloopError, Target
from tests.hybrids import HYBRIDS, tiny_hybrid
from tests.models import FAMILIES, tiny_model

TEXT = torch.tensor([5, 9, 2, 7, 1, 3, 8, 4, 6])
# Gemma adds 1 to its norms' weights, Qwen3 stacks two norms, GPT-2 has biases and transposed matrices.
QUICK = ("gemma3_text", "qwen3", "gpt2", "nemotron_h")


@torch.no_grad()
def shake(model):
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.add_(0.05 * torch.randn(weight.shape, generator=generator).to(weight))


def assert_follows(target, model, tolerance=1e-4):
    with torch.no_grad():
        expected = model(TEXT[None].to(model.device)).logits[0, -1].float()
    found = target.read(TEXT).logits[0, 0].float()
    assert (found - expected).norm() <= tolerance * expected.norm()


def assert_refreshes_in_place(model, tolerance=1e-4):
    target = Target(model)
    assert_follows(target, model, tolerance)
    shake(model)
    with pytest.raises(SpecloopError, match=r"engine\.refresh_weights\(\)"):
        target.read(TEXT)
    target.refresh_weights()
    assert_follows(target, model, tolerance)
    assert target.layout_version == 0 and not target.edited


def cases(families):
    return [pytest.param(family, marks=() if family in QUICK else pytest.mark.slow) for family in families]


@pytest.mark.parametrize("family", cases([*FAMILIES, *HYBRIDS]))
def test_every_family_refreshes_in_place(family):
    assert_refreshes_in_place(tiny_hybrid(family, dtype=torch.float32))


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(("family", "dtype"), [("qwen2", torch.float32), ("gemma3_text", torch.bfloat16)])
def test_merged_matrices_and_widened_norms_refresh_in_place(family, dtype):
    model = tiny_model(family, dtype=dtype).to("cuda")
    assert_refreshes_in_place(model, tolerance=1e-4 if dtype == torch.float32 else 0.05)


@pytest.mark.parametrize("matmul", ["torch", "onednn"])
def test_torchs_matmuls_follow(matmul):
    model = tiny_model(dtype=torch.float32, num_hidden_layers=1)
    target = Target(model, matmul=matmul)
    shake(model)
    target.refresh_weights()
    assert_follows(target, model)


def test_a_loaded_target_follows_from_16_bits_to_32(tmp_path):
    tiny_model(dtype=torch.bfloat16, tie_word_embeddings=True).save_pretrained(tmp_path)
    target = Target.from_pretrained(tmp_path, device="cpu")
    target.read(TEXT)
    shake(target.model)
    target.refresh_weights()
    assert_follows(target, target.model)
    assert target.layout_version == 0


def test_a_deep_copy_keeps_the_old_weights():
    model = tiny_model(dtype=torch.float32, num_hidden_layers=1)
    target = Target(model)
    reference, old_model = copy.deepcopy(target), copy.deepcopy(model)
    shake(model)
    target.refresh_weights()
    assert_follows(reference, old_model)


def test_new_rotary_frequencies_are_followed():
    model = tiny_model(dtype=torch.float32, num_hidden_layers=1)
    target = Target(model)
    model.model.rotary_emb.inv_freq.mul_(0.1)
    assert target.is_stale()
    target.refresh_weights()
    assert_follows(target, model)


def test_using_the_model_is_no_change():
    rope = dict(rope_type="dynamic", rope_theta=10000.0, factor=2.0)
    model = tiny_model(rope_parameters=rope, max_position_embeddings=16)
    target = Target(model)
    tokens = torch.arange(24)[None]  # so long that the model replaces its frequencies
    model.train()(tokens, labels=tokens).loss.backward()
    other = torch.nn.Linear(2, 2)
    other(torch.ones(2)).sum().backward()
    torch.optim.SGD(other.parameters()).step()
    assert not target.edited


def test_a_failed_refresh_leaves_the_target_refusing():
    model = tiny_model()
    target = Target(model)
    good = model.lm_head.weight
    model.lm_head.weight = torch.nn.Parameter(good * torch.nan)
    with pytest.raises(SpecloopError, match="NaN"):
        target.refresh_weights()
    model.lm_head.weight = good
    assert target.is_stale()
    target.refresh_weights()
    assert_follows(target, model)


def test_a_new_vocabulary_needs_a_new_target():
    model = tiny_model()
    target = Target(model)
    model.resize_token_embeddings(target.vocab_size + 8, mean_resizing=False)
    with pytest.raises(SpecloopError, match=r"vocabulary.*new Target"):
        target.refresh_weights()
