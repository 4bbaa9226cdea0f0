"""A build of llama.cpp in this process, through llama-cpp-python's bindings of its C API."""

import importlib
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments.common import now
from experiments.decodings import Decoding
from specloop import SpecloopError
from specloop.engine.request import Request


class Settings(NamedTuple):
    threads: int
    flash_attention: bool
    repacking: bool

    def __str__(self) -> str:
        return " ".join(self.flags())

    def flags(self) -> list[str]:
        """The same settings for llama.cpp's programs."""
        attention = "on" if self.flash_attention else "off"
        repacking = "--repack" if self.repacking else "--no-repack"
        return ["-t", str(self.threads), "-fa", attention, repacking]


@cache
def bindings(build: Path) -> Any:
    """A process can load one build only."""
    if not any(build.glob("libllama.*")):
        raise SpecloopError(f"{build} has no libllama: give the `bin` folder of a build with BUILD_SHARED_LIBS=ON")
    os.environ["LLAMA_CPP_LIB_PATH"] = str(build)
    try:
        library = importlib.import_module("llama_cpp")
    except ImportError as error:
        raise SpecloopError(f"this needs the llama-cpp-python whose llama.cpp was built: {error}") from error
    importlib.import_module("llama_cpp._logger").set_verbose(False)
    library.llama_backend_init()
    return library


def describe_build(build: Path) -> str:
    features = re.findall(r"(\w+) = 1", bindings(build).llama_print_system_info().decode())
    return f"the llama.cpp of llama-cpp-python {bindings(build).__version__}, built with {' '.join(features)}"


class LlamaCpp:
    """One sequence on the CPU. What `settings` leaves open is llama.cpp's default."""

    def __init__(self, build: Path, path: Path, settings: Settings, *, positions: int) -> None:
        self._c = c = bindings(build)
        loading, options = c.llama_model_default_params(), c.llama_context_default_params()
        loading.n_gpu_layers = 0
        loading.load_mode = c.LLAMA_LOAD_MODE_MMAP_MLOCK  # or its weights could be paged out while the other side runs
        loading.use_extra_bufts = settings.repacking
        options.n_ctx = options.n_batch = positions
        options.n_threads = options.n_threads_batch = settings.threads
        attention = "ENABLED" if settings.flash_attention else "DISABLED"
        options.flash_attn_type = getattr(c, f"LLAMA_FLASH_ATTN_TYPE_{attention}")
        self._model = c.llama_model_load_from_file(bytes(path), loading)
        self._context = self._model and c.llama_init_from_model(self._model, options)
        if not self._context:
            raise SpecloopError(f"llama.cpp cannot run {path}")
        self._vocabulary = c.llama_model_get_vocab(self._model)
        self._vocab_size = c.llama_vocab_n_tokens(self._vocabulary)

    def close(self) -> None:
        self._c.llama_free(self._context)
        self._c.llama_model_free(self._model)

    def tokenize(self, text: str) -> list[int]:
        """As llama.cpp's programs read a prompt."""
        data = text.encode()
        ids = (self._c.llama_token * (len(data) + 2))()
        count = self._c.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), True, True)
        return ids[:count]

    def rewind(self, length: int) -> None:
        """Keep the first `length` tokens."""
        self._c.llama_memory_seq_rm(self._c.llama_get_memory(self._context), 0, length, -1)

    def prefill(self, tokens: Sequence[int]) -> np.ndarray:
        self.rewind(0)
        return self.append(tokens)

    def append(self, tokens: Sequence[int], *, score_all: bool = False) -> np.ndarray:
        """The logits after the last token, [1, V], or after each token, [n, V]. They last until the next call."""
        c, count = self._c, len(tokens)
        ids = (c.llama_token * count)(*tokens)
        batch = c.llama_batch_get_one(ids, count)
        if score_all:
            batch.logits = np.ctypeslib.as_ctypes(np.ones(count, dtype=np.int8))
        if status := c.llama_decode(self._context, batch):
            raise SpecloopError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(c.llama_get_logits(self._context), (count if score_all else 1, self._vocab_size))

    def decode(self, request: Request, eos_ids: Sequence[int]) -> Decoding:
        """Greedily, by an argmax alone: its samplers would cost more."""
        started = now()
        tokens = [int(self.prefill(request.prompt_ids).argmax())]
        first = now()
        while tokens[-1] not in eos_ids and len(request.prompt_ids) + len(tokens) < request.limit:
            tokens.append(int(self.append(tokens[-1:]).argmax()))
        ended = now()
        return Decoding(tokens, ended - started, len(tokens) - 1, ended - first, len(tokens) - 1)
