"""How each side of a comparison was treated, and whether the two were treated alike. It imports no torch."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, ConfigDict

from specloop.findings import Finding

if TYPE_CHECKING:
    from specloop.engine import Run, Treatment

_METHOD, _BASELINE = "speculative decoding", "plain decoding"


class Side(BaseModel):
    """One side's `Treatment` over all its rounds, as results.json has it. The KV figures are the least of any round."""

    model_config = ConfigDict(strict=True, frozen=True)

    peak_concurrency: int
    launches: int
    eager_launches: int
    eager_share: float | None
    graphs: bool
    overlap: bool
    kv_budget: int
    kv_tokens: int
    waited_for_memory: bool
    capture_failure: str | None

    @classmethod
    def of(cls, rounds: Sequence["Treatment"]) -> Self:
        launches = sum(each.launches for each in rounds)
        eager_launches = sum(each.eager_launches for each in rounds)
        failures = [each.capture_failure for each in rounds if each.capture_failure is not None]
        return cls(
            peak_concurrency=max(each.peak_concurrency for each in rounds),
            launches=launches,
            eager_launches=eager_launches,
            eager_share=eager_launches / launches if launches else None,
            graphs=all(each.graphs for each in rounds),
            overlap=all(each.overlap for each in rounds),
            kv_budget=min(each.kv_budget for each in rounds),
            kv_tokens=min(each.kv_tokens for each in rounds),
            waited_for_memory=any(each.waited_for_memory for each in rounds),
            capture_failure=failures[0] if failures else None,
        )


def is_telling(sides: Iterable[Side]) -> bool:
    """Without graphs every step is eager, and while memory is ample the batch size sets the concurrency."""
    return any(side.graphs or side.waited_for_memory for side in sides)


def compare_treatment(rounds: Iterable[tuple["Run", "Run"]]) -> list[Finding]:
    """Each round is the speculative run and the plain run of the same requests. A code's first finding stands for all.

    Rounds are judged one by one: another copy of the target, or a resumed job, may have had other memory.
    """
    found: dict[str, Finding] = {}
    for method, baseline in rounds:
        for finding in (
            *_memory(method.treatment, baseline.treatment),
            *_launching(method.treatment, baseline.treatment, baseline.decode_tokens),
        ):
            found.setdefault(finding.code, finding)
    return list(found.values())


def _memory(method: "Treatment", baseline: "Treatment") -> Iterator[Finding]:
    if method.kv_tokens == baseline.kv_tokens:  # as under max_kv_tokens, where the bytes differ by the drafter's KV
        return
    for name, side, other in ((_BASELINE, baseline, method), (_METHOD, method, baseline)):
        if side.waited_for_memory and side.kv_budget < other.kv_budget:
            yield _unlike(
                "unequal_memory",
                f"{name} waited for memory under a smaller KV budget than the other side's ({side.kv_budget:,} bytes "
                f"against {other.kv_budget:,}). Lower engine.batch_size, or free the device's memory.",
            )
            return
    if method.waited_for_memory and method.kv_tokens < baseline.kv_tokens:
        yield Finding(
            code="speculation_takes_memory",
            message=(
                f"Requests waited for memory. The drafter's KV cache and the draft tokens left room for "
                f"{method.kv_tokens:,} tokens, against plain decoding's {baseline.kv_tokens:,}. That is a cost of the "
                "method, and the speed-up includes it."
            ),
        )


def _launching(method: "Treatment", baseline: "Treatment", baseline_decode_tokens: int) -> Iterator[Finding]:
    """A part that is not `capturable` is no fault of the comparison: its eager steps are the method's own cost."""
    if method.overlap != baseline.overlap:
        yield _unlike("unequal_overlap", f"only {_METHOD if method.overlap else _BASELINE} had engine.overlap on.")
    if method.graphs != baseline.graphs:
        yield _unlike("unequal_graphs", f"only {_METHOD if method.graphs else _BASELINE} had engine.graphs on.")
    elif failure := _lone_capture_failure(method, baseline):
        yield _unlike("unequal_capture", failure)
    elif _replayed_what_baseline_did_not(method, baseline, baseline_decode_tokens):
        yield _unlike(
            "eager_baseline",
            f"{_BASELINE} ran steps eagerly of a kind that {_METHOD} replayed from a CUDA graph. In one round, "
            f"{baseline.eager_launches} of its {baseline.launches} steps were eager, against "
            f"{method.eager_launches} of {method.launches}.",
        )


def _lone_capture_failure(method: "Treatment", baseline: "Treatment") -> str | None:
    """Two failures are alike, unless just one of them left its side with no graph at all."""
    for name, side, other in ((_BASELINE, baseline, method), (_METHOD, method, baseline)):
        if side.capture_failure is None:
            continue
        if other.capture_failure is None or (_replays(other) and not _replays(side)):
            return (
                f"a CUDA graph capture failed in {name}, which then ran eagerly what the other side replayed "
                f"({side.capture_failure}). With engine.graphs=false both sides run eagerly."
            )
    return None


def _replayed_what_baseline_did_not(method: "Treatment", baseline: "Treatment", baseline_decode_tokens: int) -> bool:
    """Shares cannot tell: the sides batch their prefills differently, and the method takes fewer other steps."""
    if not _replays(method):
        return False
    if baseline.eager_launches and not method.eager_launches:
        return True
    # A plain step emits one token for each request, so some decoding step was eager if the replays cannot hold them.
    return _replays(baseline) * baseline.peak_concurrency < baseline_decode_tokens


def _replays(side: "Treatment") -> int:
    return side.launches - side.eager_launches


def _unlike(code: str, cause: str) -> Finding:
    return Finding(code=code, message=f"The sides were not treated alike: {cause}", invalidates="speedup")
