"""Qwen's own MTP head, against transformers' MTP model, and written back into the target's files."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

import specloop
from specloop import MTP, Chain, Engine, SpecloopError, Target
from tests.checkpoints.setting import tensors_of
from tests.drafters.test_learned import record_drafts
from tests.hybrids import tiny_hybrid
from tests.models import quick_first, random_prompts, reference, tokens_of

FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
PROMPTS = random_prompts([1, 7], vocab=6)


def write_checkpoint(family, folder, *, fused=False):
    """Another model's attention layer gives the block, in the names that transformers writes or holds."""
    other = tiny_hybrid(family, vocab_size=6, seed=1, dtype=torch.float32)
    other.save_pretrained(folder)
    source = other.state_dict() if fused else tensors_of(folder)
    block = {f"mtp.layers.0.{name.partition('layers.1.')[2]}": t for name, t in source.items() if "layers.1." in name}
    block |= {f"mtp.{norm}.weight": torch.zeros(32) for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    block = {name: t + 0.3 * torch.randn(t.shape) * (t.ndim == 1) for name, t in block.items()}
    tiny_hybrid(family, vocab_size=6, dtype=torch.float32).save_pretrained(folder)
    tensors = tensors_of(folder) | block | {"mtp.fc.weight": torch.randn(32, 64) / 8}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("family", quick_first(FAMILIES))
@torch.no_grad()
def test_draft_logits_equal_those_of_transformers(monkeypatch, tmp_path, family):
    target, seen = Target.from_pretrained(write_checkpoint(family, tmp_path)), record_drafts(monkeypatch)
    outputs = Engine(target, drafter=MTP(), tree=Chain(depth=3), batch_size=2).generate(PROMPTS, max_new_tokens=9)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert tokens_of(outputs) == [reference(model, prompt, 9) for prompt in PROMPTS]

    # transformers takes the block's classes from the last layer, which in the published models is one of attention.
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    last = model.model.layers[-1]
    model.model.layers[-1] = next(layer for layer in model.model.layers if hasattr(layer, "self_attn"))
    oracle = MtpModel.from_pretrained(model)
    model.model.layers[-1] = last
    assert {len(path) for _, path, _ in seen} == {0, 1, 2}
    for text, path, logits in seen:
        tokens, cache = torch.tensor([text]), MtpCache(config=model.config.get_mtp_config())
        states = model(tokens[:, :-1], output_hidden_states=True, use_cache=False).hidden_states[-1]
        states = oracle.forward_layer(0, states, torch.arange(1, len(text))[None], cache, input_ids=tokens[:, 1:])
        for position, token in enumerate(path, start=len(text)):
            row = torch.tensor([[position]])
            states = oracle.forward_layer(0, states[:, -1:], row, cache, input_ids=torch.tensor([[token]]))
        torch.testing.assert_close(logits, model.lm_head(states[0, -1]), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "fused"), [("qwen3_5_text", False), ("qwen3_next", False), ("qwen3_5_moe_text", True)]
)
@pytest.mark.sample(1)
def test_it_is_fine_tuned_and_written_back(tmp_path, family, fused):
    source = write_checkpoint(family, tmp_path / "target", fused=fused)
    engine = Engine(Target.from_pretrained(source), drafter=(drafter := MTP()), tree=Chain(depth=3))
    data = specloop.TrainingData(prompts=random_prompts([4, 7] * 30, vocab=6), max_new_tokens=12)
    result = specloop.train_drafter(engine, folder=tmp_path / "run", data=data, cache_dir=tmp_path)
    assert result["history"][-1]["loss"] < result["history"][1]["loss"]

    drafter.save_with_target(tmp_path / "served")
    before, after = tensors_of(source), tensors_of(tmp_path / "served")
    assert before.keys() == after.keys()
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        name for name in before if name.startswith("mtp.")
    }
    served = Engine(Target.from_pretrained(tmp_path / "served"), drafter=MTP(), tree=Chain(depth=3))
    assert served.generate(PROMPTS, max_new_tokens=12, trace=True) == engine.generate(
        PROMPTS, max_new_tokens=12, trace=True
    )
    with pytest.raises(SpecloopError, match="exists"):
        drafter.save_with_target(source)
