"""Driving llama.cpp: a Llama model's weights as a GGUF file, its greedy text, and its decoding time."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from specloop import SpecloopError, Target

TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def write_gguf(target: Target, kind: str, path: Path) -> None:
    """Matrices are stored in `kind`, and norms in fp32, as llama.cpp's own converter stores them."""
    config: Any = target.model.config
    tokenizer: Any = target.tokenizer
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise SpecloopError(f"only Llama models with default RoPE are written as GGUF, and {target.name} is not one")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in target.model.named_parameters():  # a tied `lm_head` is left out, and llama.cpp ties it too
        stored = _paired_for_rope(weight, config.head_dim) if ".q_proj" in name or ".k_proj" in name else weight
        its_kind = kind if weight.ndim > 1 else "F32"
        writer.add_tensor(
            str(names.get_name(name, try_suffixes=(".weight", ".bias"))),
            stored.detach().to(TYPES[its_kind]).contiguous().view(torch.uint8).numpy(),
            raw_dtype=gguf.GGMLQuantizationType[its_kind],
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _paired_for_rope(weight: Tensor, head_size: int) -> Tensor:
    """transformers rotates channel i with i + D/2, and llama.cpp 2i with 2i + 1."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def complete(programs: Path, model: Path, prompt: str, *, tokens: int, threads: int) -> tuple[str, str]:
    """The greedy text after the prompt, and the instruction sets that this build says it uses."""
    options = ["-m", model, "-p", prompt, "-n", tokens, "-t", threads, "-ngl", 0, "-c", 256, "--temp", 0]
    done = _run(programs / "llama-completion", *options, "-no-cnv", "--no-display-prompt", "--no-warmup")
    features = re.findall(r"(\w+) = 1", "".join(re.findall(r"system_info.*CPU :(.*)", done.stderr)))
    return done.stdout.strip().removesuffix("[end of text]").strip(), " ".join(features)


def decoding_seconds(programs: Path, model: Path, *, context: int, tokens: int, threads: int, flash: bool) -> float:
    """What llama-bench takes for `tokens` steps after `context`, on the CPU. It feeds random ones, and samples none."""
    options = ["-m", model, "-p", 0, "-d", context, "-n", tokens, "-t", threads, "-fa", int(flash), "-ngl", 0, "-r", 1]
    (record,) = json.loads(_run(programs / "llama-bench", *options, "-o", "json").stdout)
    return record["avg_ns"] / 1e9


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise SpecloopError(f"{command[0]} failed: {done.stderr[-500:]}")
    return done
