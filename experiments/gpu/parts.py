"""What runs, in what order, and for how long at most. `sizes` has each section's shapes and counts.

tests         the GPU tests, except the large ones
decoding      a plain step and an Eagle3 step at batch 1: by default, without overlap, and without graphs
verification  verification by matching: greedy, sampled, and with top-p
attention     `pooled_tree_attention` beside masked SDPA, at several batch and tree sizes
prefill       `prefill_attention` beside SDPA: on one prompt, on its last eighth, and on 16 prompts of different lengths
ops           the other ops of a step, beside their torch references
recurrent     a hybrid's convolution, scans and commits, beside their torch references
profile       the costliest kernels of a plain step and of an Eagle3 step
load          the check at load, and the logits' error. A fallback from the fused pass fails this section
batches       both steps at several batch sizes
training      Eagle3's training step
lossless      the lossless check on honest outputs, with the target as its own drafter
arrivals      whole runs with prefill, in which new requests replace those that end
long          both steps after a long prompt: alone, and in a batch of short prompts
experts       both steps on a mixture of experts
fp8           both steps with `quantization=fp8`, and the plain step beside bf16's. Skipped without torchao
sanitizer     the attention tests under compute-sanitizer's memcheck. Skipped if that is not installed
large         the tests of large offsets, one at a time
job           training, exporting and evaluating an Eagle3 head: by `train_eval`, or from Python if Hydra is missing
compiled      both steps with `compile=True`
"""

from collections.abc import Sequence
from typing import NamedTuple

MOST_MINUTES = 9.5  # so that a part ends within ten, with the command's own start and report


class Part(NamedTuple):
    """Its sections share a process. Those with goals come first, in case time runs out."""

    minutes: float
    sections: Sequence[str]


# The profiler may leave its hooks in the driver, so nothing is timed after it in its process.
PARTS = {
    "tests": Part(7, ["tests"]),
    "benchmarks": Part(6, ["decoding", "verification", "attention", "prefill", "ops", "recurrent", "profile"]),
    "model": Part(9, ["load", "batches", "training", "lossless", "arrivals", "long", "experts", "fp8"]),
    "memory": Part(4, ["sanitizer", "large"]),
    "job": Part(4, ["job"]),
    "compiled": Part(MOST_MINUTES, ["compiled"]),
}
USUAL_PARTS = [name for name in PARTS if name != "compiled"]  # Inductor alone could take the half hour
SECTIONS = [section for part in PARTS.values() for section in part.sections]
