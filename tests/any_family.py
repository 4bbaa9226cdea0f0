"""A tiny random model of any type that transformers knows, and whether specloop decodes it exactly."""

import tempfile
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import specloop
from tests.hybrids import HYBRIDS, remembering
from tests.models import random_prompts

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
VOCAB, LAYERS, MOST_WEIGHTS = 96, 4, 40e6
_SIZES = {
    name: size
    for size, names in {
        1: "n_group topk_group first_k_dense_replace num_dense_layers n_shared_experts num_shared_experts",
        2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads n_groups "
        "mamba_n_groups num_global_key_value_heads swa_num_key_value_heads num_kv_heads",
        4: "num_attention_heads num_heads n_head n_heads decoder_attention_heads encoder_attention_heads num_experts "
        "num_local_experts n_routed_experts moe_num_experts linear_num_value_heads swa_num_attention_heads "
        "attention_heads index_n_heads zero_expert_num "
        "num_hidden_layers num_layers n_layer n_layers depth decoder_layers encoder_layers",
        5: "sliding_window attention_chunk_size sliding_window_size",
        8: "qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size "
        "hidden_size_per_layer_input laurel_rank rotary_dim mamba_chunk_size chunk_size mamba_n_heads mamba_num_heads",
        16: "head_dim v_head_dim qk_head_dim global_head_dim swa_head_dim q_lora_rank kv_lora_rank index_head_dim "
        "mamba_d_head mamba_head_dim kv_channels",
        32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_dim "
        "intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size moe_shared_expert_intermediate_size n_inner "
        "decoder_ffn_dim encoder_ffn_dim dense_intermediate_size mlp_dim prefix_dense_intermediate_size",
        64: "hidden_size d_model n_embd embed_dim out_hidden_size word_embed_proj_dim embedding_size",
        VOCAB: "vocab_size vocab_size_per_layer_input",
        128: "mamba_d_ssm",
    }.items()
    for name in names.split()
}
# What shrinking by name does not give. They apply to the config of that type, wherever it is nested.
_SPECIAL = {
    "gemma4_text": dict(num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2),
    "gemma3n_text": dict(num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2),
    "lfm2": dict(layer_types=["conv", "full_attention"] * 2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "granitemoehybrid": dict(layer_types=["linear_attention", "full_attention"] * 2),
    "nemotron_h": dict(layers_block_type=HYBRIDS["nemotron_h"]["layers_block_type"]),
    "bamba": dict(attn_layer_indices=[1, 3]),
    "dots1": dict(n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2),
    "nemotron": dict(num_key_value_heads=2),
    "zaya": dict(num_experts_per_tok=1),
    "mistral4": dict(head_dim=16),
    "kimi_linear": dict(num_experts_per_token=2),
    "mamba2": dict(num_heads=8),
    "deepseek_v2": dict(num_experts_per_tok=2),
}


class Outcome(NamedTuple):
    """`verdict` is exact, wrong, refused, crashed, or untested where no tiny model runs in transformers itself."""

    verdict: str
    detail: str = ""


def shrunk(config):
    """The config's values, with small sizes, and one of each kind of layer."""
    values, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    for key, value in values.items():
        if isinstance(nested := vars(config).get(key), PreTrainedConfig):
            values[key] = shrunk(nested)
        elif key in _SIZES and type(value) is int and value > 0:
            values[key] = _SIZES[key]
        elif key.endswith(("token_id", "token_index")) and value is not None:
            values[key] = None if key.startswith("eos") else 0 if key.startswith(("pad", "bos")) else VOCAB + 1
        elif isinstance(value, list) and len(value) == layers:
            kinds = list(dict.fromkeys(value)) if not isinstance(value[0], list | dict) else value
            values[key] = [_SIZES[key]] * LAYERS if key in _SIZES else (kinds * LAYERS)[:LAYERS]
    values.pop("per_layer_config", None)
    if values.get("kv_lora_rank"):
        values["num_key_value_heads"] = values["num_attention_heads"]
        values |= {"head_dim": 8} if "head_dim" in values else {}
    elif "head_dim" in values:
        values["head_dim"] = 16
    rope = values.get("rope_parameters")
    if rope and ("mrope_section" in rope or "vl" in config.model_type or config.model_type.startswith("glm")):
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        values["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    return values | _SPECIAL.get(config.model_type, {})


def tiny_of(model_type):
    values = shrunk(AutoConfig.for_model(model_type))
    config = AutoConfig.for_model(**values | {"model_type": model_type})
    wrapper = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = AutoModelForImageTextToText if wrapper else AutoModelForCausalLM
    with torch.device("meta"):
        if (count := auto.from_config(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {count} weights")
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=0.15)
    return remembering(model)


@torch.no_grad()
def try_type(model_type):
    """Saves the model, loads it as a user would, and decodes a ragged batch on trees that are partly accepted.

    The oracle is transformers' own pass over the whole output, without a cache.
    """
    prompts = random_prompts([2, 9, 5], vocab=VOCAB)
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = tiny_of(model_type)
            model.save_pretrained(folder)
            if not model.config.is_encoder_decoder:
                model(input_ids=torch.tensor(prompts[1:2]), use_cache=False).logits  # noqa: B018
        except Exception as error:
            return Outcome("untested", _brief(error))
        try:
            target = specloop.Target.from_pretrained(folder)
            plain = specloop.Engine(target).generate(prompts, max_new_tokens=14)
            texts = [output.prompt_ids + output.token_ids for output in plain]
            engine = specloop.Engine(target, drafter=_HalfRight(texts), tree=specloop.StaticTree(), batch_size=2)
            outputs = engine.generate(prompts, max_new_tokens=14)
        except specloop.SpecloopError as error:
            return Outcome("refused", str(error).replace(folder, model_type))
        except Exception as error:
            return Outcome("crashed", _brief(error))
    for output in plain + outputs:
        text = torch.tensor([output.prompt_ids + output.token_ids])
        logits = model(input_ids=text, use_cache=False).logits[0, len(output.prompt_ids) - 1 : -1]
        shortfall = logits.amax(1) - logits[range(len(logits)), output.token_ids]
        if not (shortfall <= 1e-4 * logits.nan_to_num(0, 0, 0).std()).all():
            return Outcome("wrong", f"a token is {shortfall.max():.3g} logits below the best")
    return Outcome("exact")


class _HalfRight(specloop.Drafter):
    """A wrong first child, then two right tokens and a wrong one: so a kept path skips nodes and ends early."""

    on_host = True

    def __init__(self, texts):
        self.texts = texts

    def propose(self, sequences, budget):
        rows = []
        for tokens, length in zip(sequences.tokens.tolist(), sequences.lengths.tolist(), strict=True):
            text = next((text for text in self.texts if text[:length] == tokens[:length]), [])
            a, b, c = [*text[length:], 1, 1, 1][:3]
            rows.append([(a + 1) % VOCAB, a, b, (c + 1) % VOCAB])
        tokens = torch.cat([sequences.roots[:, None], torch.tensor(rows)], dim=1)
        return specloop.DraftTree(tokens, torch.tensor([[-1, 0, 0, 2, 3]]).repeat(len(rows), 1))


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
