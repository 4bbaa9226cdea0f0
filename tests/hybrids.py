"""Tiny random hybrids whose recurrent layers matter to the output."""

import torch

from tests.models import target_maker, tiny_model

_DELTA = dict(
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=8,
    linear_value_head_dim=6,
)
_EXPERTS = dict(moe_intermediate_size=16, shared_expert_intermediate_size=16, num_experts=4, num_experts_per_tok=2)
_MAMBA = dict(mamba_n_heads=8, mamba_d_head=8, mamba_n_groups=2, mamba_d_state=6, mamba_chunk_size=8)
HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS,
    "qwen3_next": _DELTA | _EXPERTS,
    "lfm2": dict(num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"], tie_word_embeddings=False),
    "nemotron_h": dict(
        num_hidden_layers=4,
        layers_block_type=["linear_attention", "full_attention", "linear_attention", "mlp"],
        mamba_num_heads=8,
        mamba_head_dim=4,
        n_groups=2,
        ssm_state_size=6,
        chunk_size=8,
    ),
    "granitemoehybrid": dict(
        num_hidden_layers=3,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        num_local_experts=4,
        shared_intermediate_size=16,
        **_MAMBA,
    ),
    "falcon_h1": dict(mamba_d_ssm=64, ssm_in_multiplier=0.8, ssm_out_multiplier=0.7, **_MAMBA),
}


def tiny_hybrid(family="qwen3_5_text", **options):
    return remembering(tiny_model(family, **HYBRIDS.get(family, {}) | options))


def remembering(model):
    """By default a state forgets within a token or two. These remember a whole test's text."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.uniform_(-4, -2)
            elif name.endswith("dt_bias") or (name.endswith("weight") and weight.ndim == 3 and weight.shape[1] == 1):
                weight.normal_(std=0.6)
    return model


hybrid_target = target_maker(tiny_hybrid)
