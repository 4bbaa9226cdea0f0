"""The audit's target and draft model: two small float64 Llamas over four tokens."""

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from specloop.errors import require_choice

VOCAB_SIZE = 4
PROMPT = (0, 2, 1, 3, 1, 0)  # it holds every token, so an n-gram drafter always has a match

_TARGET_SEED, _DRAFT_SEED = 3, 103  # no token dominates, and the two models overlap by about 0.7
_DRAFT_ERROR = 0.5
_HEAD_GAIN = 0.7  # leaves two or three likely tokens after most texts


def target_model(*, device: str = "cpu") -> LlamaForCausalLM:
    return _llama(0, device)


def draft_model(*, device: str = "cpu") -> LlamaForCausalLM:
    """The audit's target with noisy weights: often wrong, but right often enough to reach deep nodes."""
    return _llama(_DRAFT_ERROR, device)


@torch.no_grad()
def _llama(error: float, device: str) -> LlamaForCausalLM:
    require_choice("audit.device", device, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=512,
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.random.fork_rng(devices=[]):
        model = LlamaForCausalLM(config).double().eval()
    # Eager attention rounds its softmax to float32, which could move a token across the edge of top-p.
    model.set_attn_implementation("sdpa")
    # RandomState's numbers are frozen for good, so the law is the same with every version of torch and NumPy.
    shared, own = np.random.RandomState(_TARGET_SEED), np.random.RandomState(_DRAFT_SEED)
    for _, weight in sorted(model.named_parameters()):
        if weight.ndim == 2:
            values = shared.standard_normal(weight.shape) + error * own.standard_normal(weight.shape)
            weight.copy_(torch.from_numpy(values / np.sqrt(weight.shape[1] * (1 + error**2))))
    model.lm_head.weight *= _HEAD_GAIN
    return model.to(device)
