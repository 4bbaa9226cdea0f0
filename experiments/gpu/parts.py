"""What runs, in what order, and for how long at most."""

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
