"""The models' shapes, and how much work each section gives them."""

from collections.abc import Sequence
from typing import NamedTuple


class Shape(NamedTuple):
    """A Llama's. With `experts`, a Qwen3 mixture's, and `intermediate` is then one expert's."""

    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    experts: int = 0
    active_experts: int = 0

    @property
    def dense_weights(self) -> int:
        """The entries of the matrices that a Llama's step reads whole: all but the embedding table."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.hidden * (self.layers * (attention + 3 * self.intermediate) + self.vocab)


class Size(NamedTuple):
    model: Shape
    mixture: Shape = Shape(151936, 2048, 768, 8, 32, 4, 128, 128, 8)  # a sixth of Qwen3-30B-A3B's layers

    # Kernels. A pair is a batch size and a count of nodes.
    verified: tuple[int, int] = (64, 32)
    attended: Sequence[tuple[int, int]] = ((1, 32), (1, 5), (1, 1), (16, 32), (16, 5), (64, 5))
    attention_context: int = 4096
    op_batches: Sequence[int] = (1, 32)
    uncached_bytes: int = 2**29  # far more than the GPU's L2 cache holds
    copies: int = 5  # of a small op in one graph, whose launch takes longer than the op

    # The engine. Lengths are in tokens.
    short_prompt: int = 256
    prompt: int = 1024
    long_prompt: int = 32768
    answer: int = 96
    batches: Sequence[int] = (1, 16, 64)
    uneven_batch: int = 32
    steps: int = 32  # that are timed in each round
    rounds: int = 3
    checked_prompts: int = 64
    checked_batch: int = 16

    # Training
    text: int = 2048
    texts_per_step: int = 8
    training_steps: int = 12
    job_prompts: tuple[int, int] = (512, 16)  # to train on, and to evaluate

    # pytest's arguments, for the GPU tests, those under compute-sanitizer, and the large ones
    tests: Sequence[str] = ()
    sanitized_tests: Sequence[str] = ("--paths", "tests/kernels/test_attention.py", "-k", "not torch")
    large_tests: Sequence[str] = ()


SIZES = {
    "8b": Size(Shape(128256, 4096, 14336, 32, 32, 8, 128)),
    "1b": Size(Shape(128256, 2048, 8192, 16, 32, 8, 64), Shape(151936, 2048, 768, 2, 32, 4, 128, 128, 8)),
    "small": Size(
        model=Shape(512, 64, 128, 2, 4, 2, 16),
        mixture=Shape(512, 64, 32, 2, 4, 2, 16, 4, 2),
        verified=(2, 4),
        attended=[(2, 4)],
        attention_context=64,
        op_batches=[1],
        uncached_bytes=2**13,
        copies=1,
        short_prompt=8,
        prompt=16,
        long_prompt=40,
        answer=4,
        batches=[2],
        uneven_batch=2,
        steps=2,
        rounds=1,
        checked_prompts=2,
        checked_batch=2,
        text=24,
        texts_per_step=2,
        training_steps=3,
        job_prompts=(5, 2),
        tests=["--processes", "1", "--paths", "tests/kernels/test_ancestry.py"],
        sanitized_tests=["--paths", "tests/kernels/test_attention.py", "-k", "test_equals_sdpa and not torch"],
        large_tests=["--paths", "tests/kernels/test_large_offsets.py", "-k", "layers and not torch"],
    ),
}
