"""llama.cpp in this process, through llama-cpp-python's bindings of its C API, on a checkpoint written as GGUF."""

import importlib
import json
import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from experiments.common import now
from experiments.decodings import Decoding
from specloop import SpecloopError
from specloop.engine.request import Request
from specloop.storage import replacing

TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}


@cache
def bindings() -> Any:
    try:
        library = importlib.import_module("llama_cpp")
    except ImportError as error:
        raise SpecloopError("this needs llama.cpp built for the machine: pip install llama-cpp-python") from error
    importlib.import_module("llama_cpp._logger").set_verbose(False)
    library.llama_backend_init()
    return library


def describe_build() -> str:
    features = re.findall(r"(\w+) = 1", bindings().llama_print_system_info().decode())
    return f"llama-cpp-python {bindings().__version__}, built with {' '.join(features)}"


def checkpoint_files(name: str) -> list[Path]:
    """The safetensors files of a hub id or a folder."""
    try:
        return [Path(str(cached_file(name, SAFE_WEIGHTS_NAME)))]
    except OSError:
        index = json.loads(Path(str(cached_file(name, SAFE_WEIGHTS_INDEX_NAME))).read_text())
        return [Path(str(cached_file(name, shard))) for shard in sorted(set(index["weight_map"].values()))]


def write_gguf(name: str, kind: str, path: Path) -> None:
    """Matrices in `kind` and norms in fp32, as llama.cpp's converter stores them. No tokenizer: it is given ids."""
    config: Any = AutoConfig.from_pretrained(name)
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise SpecloopError(f"only Llama models with default RoPE are written as GGUF, and {name} is not one")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    with replacing(path) as scratch, ExitStack() as opened:
        files = [opened.enter_context(safe_open(file, framework="pt")) for file in checkpoint_files(name)]
        shapes = {(file, key): file.get_slice(key).get_shape() for file in files for key in file.keys()}  # noqa: SIM118
        kinds = {place: kind if len(shape) > 1 else "F32" for place, shape in shapes.items()}
        writer = gguf.GGUFWriter(scratch, "llama")
        opened.callback(writer.close)
        _describe(writer, config, kind)
        for place, shape in shapes.items():  # a tied `lm_head` is not in the checkpoint, and llama.cpp ties it too
            size, its_name = TYPES[kinds[place]].itemsize, names.get_name(place[1], try_suffixes=(".weight", ".bias"))
            stored_as = gguf.GGMLQuantizationType[kinds[place]]
            writer.add_tensor_info(str(its_name), shape, np.dtype(f"f{size}"), int(np.prod(shape)) * size, stored_as)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for (file, key), its_kind in kinds.items():
            weight = file.get_tensor(key)
            if ".q_proj" in key or ".k_proj" in key:
                weight = _paired_for_rope(weight, config.head_dim)
            writer.write_tensor_data(weight.to(TYPES[its_kind]).contiguous().view(torch.uint8).numpy())


def _describe(writer: gguf.GGUFWriter, config: Any, kind: str) -> None:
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
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)


def _paired_for_rope(weight: Tensor, head_size: int) -> Tensor:
    """transformers rotates channel i with i + D/2, and llama.cpp 2i with 2i + 1."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


class LlamaCpp:
    """One sequence on the CPU, with torch's number of threads. Other settings are llama.cpp's defaults."""

    def __init__(self, path: Path, *, positions: int, flash_attention: bool) -> None:
        self._c = c = bindings()
        loading, options = c.llama_model_default_params(), c.llama_context_default_params()
        loading.n_gpu_layers = 0
        options.n_ctx = options.n_batch = positions
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = getattr(c, f"LLAMA_FLASH_ATTN_TYPE_{'ENABLED' if flash_attention else 'DISABLED'}")
        self._model = c.llama_model_load_from_file(bytes(path), loading)
        self._context = self._model and c.llama_init_from_model(self._model, options)
        if not self._context:
            raise SpecloopError(f"llama.cpp cannot run {path}")
        self._vocab_size = c.llama_vocab_n_tokens(c.llama_model_get_vocab(self._model))

    def close(self) -> None:
        self._c.llama_free(self._context)
        self._c.llama_model_free(self._model)

    def prefill(self, tokens: Sequence[int]) -> np.ndarray:
        self._c.llama_memory_clear(self._c.llama_get_memory(self._context), False)
        return self.append(tokens)

    def append(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits after these tokens, until the next call."""
        c, ids = self._c, (self._c.llama_token * len(tokens))(*tokens)
        if status := c.llama_decode(self._context, c.llama_batch_get_one(ids, len(tokens))):
            raise SpecloopError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(c.llama_get_logits_ith(self._context, -1), (self._vocab_size,))

    def decode(self, request: Request, eos_ids: Sequence[int]) -> Decoding:
        """Greedily, by an argmax alone: its samplers would cost more."""
        started = now()
        tokens = [int(self.prefill(request.prompt_ids).argmax())]
        first = now()
        while tokens[-1] not in eos_ids and len(request.prompt_ids) + len(tokens) < request.limit:
            tokens.append(int(self.append(tokens[-1:]).argmax()))
        ended = now()
        return Decoding(tokens, ended - started, len(tokens) - 1, ended - first, len(tokens) - 1)
