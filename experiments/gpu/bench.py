"""What the sections share: the sizes, the clock, and the form of a result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel


class Size(NamedTuple):
    """A Llama's shape, and how much work each section gives it."""

    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    verified: tuple[int, int] = (64, 32)  # batch and nodes, as are the pairs of `attended`
    attended: Sequence[tuple[int, int]] = ((1, 32), (1, 5), (1, 1), (16, 32), (16, 5), (64, 5))
    attention_context: int = 4096
    op_batches: Sequence[int] = (1, 32)
    prompt: int = 1024
    steps: int = 32


SIZES = {
    "8b": Size(128256, 4096, 14336, 32, 32, 8),
    "1b": Size(128256, 2048, 8192, 16, 32, 8),
    "small": Size(512, 64, 128, 2, 4, 2, (2, 4), [(1, 4), (2, 1)], 64, op_batches=[1], prompt=16, steps=4),
}


class Goal(NamedTuple):
    """`measured` should be at least `bound`, or with `at_most`, at most. It is None without a GPU."""

    name: str
    bound: float
    measured: float | None
    at_most: bool = False

    @property
    def met(self) -> bool | None:
        if self.measured is None:
            return None
        return self.measured <= self.bound if self.at_most else self.measured >= self.bound


@dataclass
class Section:
    """One table. A cell of None was not measured."""

    title: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    goals: list[Goal] = field(default_factory=list)


@dataclass
class Bench:
    size: Size
    device: torch.device
    repeats: int
    accepted: int

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.on_gpu else torch.float32

    @cached_property
    def model(self) -> PreTrainedModel:
        """Random weights, and no EOS."""
        sizes: dict[str, Any] = dict(
            vocab_size=self.size.vocab,
            hidden_size=self.size.hidden,
            intermediate_size=self.size.intermediate,
            num_hidden_layers=self.size.layers,
            num_attention_heads=self.size.heads,
            num_key_value_heads=self.size.kv_heads,
        )
        config = LlamaConfig(**sizes, max_position_embeddings=8192, eos_token_id=None)
        with self.device:
            return AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()

    @cached_property
    def bandwidth(self) -> float | None:
        """The bytes a second, read and written, of one pass over a tensor that is far larger than any cache."""
        source = torch.randn(2**28 if self.on_gpu else 1, device=self.device)
        copy = torch.empty_like(source)
        return ratio(2 * source.nbytes, self.seconds(lambda: torch.neg(source, out=copy)))

    def share_of_bandwidth(self, byte_count: int, seconds: float | None) -> float | None:
        return ratio(ratio(byte_count, seconds), self.bandwidth)

    def seconds(self, *calls: Callable[[], object]) -> float | None:
        """The median device time of one call, when all are replayed from one CUDA graph, as in the engine's step.

        A CPU only runs them: Triton is interpreted there, and its time means nothing.
        """
        for call in calls:
            call()
        if not self.on_gpu:
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in calls:
                call()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(self.repeats + 1)]
        for mark in marks:  # the first replay warms up, and keeps the device busy while the next is launched
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return median(start.elapsed_time(end) for start, end in pairwise(marks)) / 1000 / len(calls)


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or denominator is None else numerator / denominator


def microseconds(seconds: float | None) -> float | None:
    return ratio(seconds, 1e-6)
