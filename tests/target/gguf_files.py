"""Tiny models as GGUF files, laid out as llama.cpp's converter lays them out. It shares no code with the reader."""

import copy

import gguf
import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM

Type = gguf.GGMLQuantizationType

TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(ByteLevel.alphabet()), "Ġt", "he", "Ġthe", "12", "ĠĠ"]
MERGES = ["Ġ t", "h e", "Ġt he", "1 2", "Ġ Ġ"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3, 3, 3] + [1] * (len(TOKENS) - 3),
    "tokenizer.ggml.merges": MERGES,
    "tokenizer.ggml.eos_token_id": 0,
    "tokenizer.chat_template": TEMPLATE,
}
_ARCHITECTURES = {"mixtral": "llama", "qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_SANDWICH_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def tiny_model(family="llama", seed=0, **options):
    """Every parameter is random, so that no norm or bias can be misplaced unseen."""
    sizes = dict(hidden_size=64, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    sizes |= dict(num_hidden_layers=2, vocab_size=len(TOKENS), max_position_embeddings=256, rms_norm_eps=1e-3)
    config = AutoConfig.for_model(family, **sizes | options, bos_token_id=None, eos_token_id=0, pad_token_id=None)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        weight.copy_(torch.randn(weight.shape, generator=generator) * weight.shape[-1] ** -0.5)
        if "norm" in name and "gemma" not in family:
            weight += 1
    return model


def contents(model):
    """The file's metadata, and its tensors as fp32 arrays."""
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    own = {key: getattr(config, name) for name, key in _KEYS.items() if getattr(config, name, None)}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    own["rope.freq_base"] = float(rope["rope_theta"])
    if local := config.rope_parameters.get("sliding_attention"):
        own["rope.freq_base_swa"] = float(local["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        own["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    tensors = {}
    for name, weight in model.named_parameters():
        tensors |= _stored(name, weight, architecture, config.head_dim)
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in own.items()}
    return metadata | VOCABULARY, {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}


def _stored(name, weight, architecture, head_dim):
    name, layer = name.removeprefix("model."), ""
    if name.startswith("layers."):
        _, number, name = name.split(".", 2)
        layer = f"blk.{number}."
    if name == "mlp.experts.gate_up_proj":
        gate, up = weight.chunk(2, dim=1)
        return {f"{layer}ffn_gate_exps.weight": gate, f"{layer}ffn_up_exps.weight": up}
    if name == "mlp.experts.down_proj":
        return {f"{layer}ffn_down_exps.weight": weight}
    module, _, kind = name.rpartition(".")
    if architecture == "llama" and module.endswith(("q_proj", "k_proj")):
        pairs = [index for first in range(head_dim // 2) for index in (first, first + head_dim // 2)]
        weight = torch.cat([head[pairs] for head in weight.split(head_dim)])
    if "gemma" in architecture and module.endswith("norm"):
        weight = weight + 1
    modules = _MODULES | _SANDWICH_NORMS if architecture in ("gemma2", "gemma3") else _MODULES
    return {f"{layer}{modules[module]}.{kind}": weight.squeeze(0)}


def is_matrix(name, values):
    return values.ndim > 1 and "gate_inp" not in name


def write(path, metadata, tensors, type=Type.F32, **options):
    """Matrices are stored as `type`. A pair of bytes and their type is stored as it is, and None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        if isinstance(values, tuple):
            writer.add_tensor(name, values[0], raw_dtype=values[1])
        elif values is not None:
            own = type if is_matrix(name, values) else Type.F32
            writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def rounded(model, type):
    """A copy of the model with the values that a file of this type holds."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith("gate.weight"):
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), type), type)))
    return model


def random_blocks(shape, type, scales):
    """Bytes of a type that the gguf package cannot make. `scales` are the offsets of a block's fp16 fields."""
    values, size = gguf.GGML_QUANT_SIZES[type]
    data = np.random.default_rng(0).integers(256, size=(shape[0], shape[1] // values, size), dtype=np.uint8)
    for offset in scales:
        data[..., offset : offset + 2] = np.array([1e-4], dtype=np.float16).view(np.uint8)
    return data.reshape(shape[0], -1), type
