"""What the sections share: the device, the models, and the clock for kernels."""

import math
import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch

import specloop
from experiments.gpu.findings import Row
from experiments.gpu.report import Device
from experiments.gpu.sizes import Shape, Size

Calls = Sequence[Callable[[], object]]

_ROUND_SECONDS = 0.25  # a slow twin is replayed fewer times


@dataclass
class Bench:
    size: Size
    kind: Device
    repeats: int
    accepted: int
    scratch: Path

    @property
    def on_gpu(self) -> bool:
        """A simulated one counts."""
        return self.kind != "cpu"

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if self.on_gpu else "cpu")

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.on_gpu else torch.float32

    @property
    def machine(self) -> str:
        device = "A CPU"
        if self.on_gpu:
            card = torch.cuda.get_device_properties(self.device)
            device = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}"
        versions = f"torch {torch.__version__}, triton {version('triton')}, transformers {version('transformers')}"
        return f"{device}; Python {platform.python_version()}, {versions}"

    def model_folder(self, shape: Shape) -> Path:
        """A config with no EOS, for `load_format="dummy"`."""
        from transformers import LlamaConfig, Qwen3MoeConfig  # late, since the tests' sections have no model

        sizes: dict[str, Any] = dict(
            vocab_size=shape.vocab,
            hidden_size=shape.hidden,
            intermediate_size=shape.intermediate,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            head_dim=shape.head_size,
            max_position_embeddings=2**16,
            eos_token_id=None,
        )
        if shape.experts:
            sizes.update(
                num_experts=shape.experts,
                num_experts_per_tok=shape.active_experts,
                moe_intermediate_size=shape.intermediate,
            )
        kind = Qwen3MoeConfig if shape.experts else LlamaConfig
        folder = self.scratch / kind.model_type
        kind(**sizes).save_pretrained(folder)
        return folder

    def load(self, shape: Shape, **options: Any) -> "specloop.Target":
        folder = self.model_folder(shape)
        return specloop.Target.from_pretrained(
            folder, device=self.device, dtype=self.dtype, load_format="dummy", **options
        )

    @cached_property
    def target(self) -> "specloop.Target":
        return self.load(self.size.model)

    def prompts(self, lengths: Iterable[int]) -> list[list[int]]:
        """Random tokens, which every model here knows."""
        vocab = min(self.size.model.vocab, self.size.mixture.vocab)
        return [torch.randint(vocab, (length,)).tolist() for length in lengths]

    @cached_property
    def bandwidth(self) -> float | None:
        """The bytes a second, read and written, of one pass over a tensor that is far larger than any cache.

        Shares of bandwidth are taken of this figure, which is below the data sheet's.
        """
        source = torch.randn(self.size.uncached_bytes // 2, device=self.device)
        copy = torch.empty_like(source)
        (seconds,) = self.seconds([lambda: torch.neg(source, out=copy)])
        return ratio(2 * source.nbytes, seconds)

    def share_of_bandwidth(self, byte_count: int, seconds: float | None) -> float | None:
        return ratio(ratio(byte_count, seconds), self.bandwidth)

    def seconds(self, *sides: Calls) -> list[float | None]:
        """For each side, the median device time of one call, when its calls are replayed from one CUDA graph.

        The sides take turns. A CPU only runs the calls: Triton is interpreted there, and its time means nothing.
        """
        for calls in sides:
            for call in calls:
                call()
        if not self.on_gpu:
            return [None] * len(sides)
        graphs = [_captured(calls) for calls in sides]
        repeats = [min(self.repeats, math.ceil(_ROUND_SECONDS / _replay_seconds(graph, 1)[0])) for graph in graphs]
        samples: list[list[float]] = [[] for _ in sides]
        for _ in range(self.size.rounds):
            for graph, count, times in zip(graphs, repeats, samples, strict=True):
                times.extend(_replay_seconds(graph, count))
        return [median(times) / len(calls) for times, calls in zip(samples, sides, strict=True)]

    def beside_twin(self, op: Callable[..., object], copies: int = 1) -> Row:
        """`op` lacks only its `backend`."""
        kernel, twin = self.seconds(*([partial(op, backend=backend)] * copies for backend in ("triton", "torch")))
        return {
            "Triton, µs": microseconds(kernel),
            "torch, µs": microseconds(twin),
            "torch ÷ Triton": ratio(twin, kernel),
        }


def _captured(calls: Calls) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def _replay_seconds(graph: torch.cuda.CUDAGraph, repeats: int) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:  # the first replay warms up, and keeps the device busy while the next is launched
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or denominator is None else numerator / denominator


def microseconds(seconds: float | None) -> float | None:
    return ratio(seconds, 1e-6)
