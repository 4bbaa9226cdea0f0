"""What the lossless check showed, and what it did not, in sentences for the terminal and the report."""

from collections.abc import Iterator

from specloop.evaluation.results import Check
from specloop.reporting.stored import printable

# A tolerance wider than this, in logits, can hide a fault. Those of fp32 lie far below it, and those of 16 bits above.
_COARSE = 0.01
_CAUSES = {
    "input": "a node has the wrong token or position",
    "cache": "the cache is not what the committed tokens gave it",
    "attention": "attention differs from its twin",
    "recurrence": "a convolution or scan differs from its twin",
    "timed": "the timed run gave another token than two reruns of the same steps",
}


def describe_check(check: Check) -> list[str]:
    """A line for each part, and then the `gaps`."""
    return [
        f"Checked {counted(check.turns, 'output')}, by decoding the timed trees again.",
        _verifier(check),
        *_ops(check),
        *_rerun(check),
        _logits(check),
        *gaps(check),
    ]


def failures(check: Check) -> list[str]:
    """The lines of the parts that failed."""
    lines = {"verifier": [_verifier(check)], "ops": _ops(check), "rerun": _rerun(check), "target": [_logits(check)]}
    failed = {fault.part for fault in check.faults}
    return [line for part, own in lines.items() if part in failed for line in own]


def gaps(check: Check) -> list[str]:
    """What a reader might take to have been shown, and was not."""
    found = []
    coarse = check.tolerance is not None and check.tolerance > _COARSE
    if coarse and check.largest_error != 0 and not check.attention_calls:
        found.append("Not shown: no attention was compared with a twin, so only the logits' tolerance bounds it.")
    if check.unsteady_turns:
        found.append(
            f"Not shown: the graphs and overlap, in {counted(check.unsteady_turns, 'output')}. Two eager reruns "
            "differed from each other, so the kernels do not repeat their bits."
        )
    if coarse and check.unrepeated_turns:
        found.append(
            f"Not shown: the timed steps of {counted(check.unrepeated_turns, 'output')} that the rerun did not repeat, "
            "as when arrivals or the prefix cache shaped the batch. Only the logits' tolerance bounds their tokens."
        )
    if check.unseen_flip_turns:
        found.append(
            f"Not shown: that rounding flipped a route or a quantised value in "
            f"{counted(check.unseen_flip_turns, 'output')}. It could have, but those steps could not be watched."
        )
    return found


def _verifier(check: Check) -> str:
    return f"Each token is plain sampling's pick from its step's own logits: {_outcome(check, 'verifier')}."


def _ops(check: Check) -> Iterator[str]:
    if not check.witnessed_turns:
        return
    claim = "Each node has its tree's token and position"
    calls = {"attention call": check.attention_calls, "recurrent call": check.recurrent_calls}
    compared = " and ".join(counted(number, noun) for noun, number in calls.items() if number)
    if compared:
        error = _figure(check.largest_op_ulps)
        claim += f", and a sample of {compared}, with their caches, agrees with fp32 twins (largest error {error} ulp)"
    yield f"{claim}{_share(check.witnessed_turns, check)}: {_outcome(check, 'ops')}."


def _rerun(check: Check) -> Iterator[str]:
    ways = {"through the CUDA graphs": check.graph_turns, "with overlap": check.overlap_turns}
    if how := " and ".join(way + _share(turns, check) for way, turns in ways.items() if turns):
        yield f"A rerun {how} gives the same logits, bit for bit: {_outcome(check, 'rerun')}."


def _logits(check: Check) -> str:
    bound = f"measured rounding {check.rounding:.2g}" if check.tolerance is None else f"tolerance {check.tolerance:.2g}"
    error = f"largest error {_figure(check.largest_error)}, {bound}"
    return f"The target's logits agree with a plain pass ({error}): {_outcome(check, 'target')}."


def _outcome(check: Check, part: str) -> str:
    faults = [fault for fault in check.faults if fault.part == part]
    if not faults:
        return "held"
    first = faults[0]
    cause = "" if first.cause is None else f", where {_CAUSES[first.cause]}"
    return f"FAILED in {len(faults)}, first in prompt {printable(first.id)} at new token {first.position}{cause}"


def _share(turns: int, check: Check) -> str:
    return "" if turns == check.turns else f" (in {counted(turns, 'output')})"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def _figure(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.2g}"
