"""results.json, as the one model that writes it and reads it. docs/metrics.md defines each field. It imports no torch.

A field that the first release did not write has a default.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

from specloop.evaluation.fairness import Side
from specloop.evaluation.findings import against_speedup
from specloop.findings import Finding

FORMAT = 1
GIVEN_IN_PYTHON = "<python>"  # the data.path of prompts that are not the result of one `load_prompts` call
_BUSY_SHARE = 0.05
_FIRST_CONTEXT_BUCKET = 32  # shorter contexts share one bucket
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
_Finding = Annotated[Finding, BeforeValidator(TypeAdapter(Finding).validate_python)]  # strict mode wants an instance


class Record(BaseModel):
    """It keeps the fields that it does not know, which a later release may have added."""

    model_config = ConfigDict(strict=True, frozen=True, extra="allow")

    def contents(self) -> dict[str, Any]:
        """As JSON holds it, without the fields that were never given."""
        return self.model_dump(exclude_unset=True)


class Counts(Record):
    """The integers behind every rate. Counts are summed; rates are never averaged."""

    turns: int
    identical_turns: int | None = None
    failed_turns: int = 0  # on either side
    repeated_turns: int = 0  # those whose steps are left out, since the drafter may have remembered their answers
    prompt_tokens: int = 0
    new_tokens: int
    baseline_new_tokens: int = 0
    baseline_steps: int = 0
    steps: int
    emitted: int  # by those steps: the new tokens less each turn's first
    proposed: int
    accepted: int
    accepted_by_depth: list[int] = []  # entry d - 1: the steps that accepted a draft token at depth d
    tried_by_depth: list[int] = []  # entry d - 1: the steps that had one on trial there
    batch_steps: int | None = None


class Answers(Record):
    """How many answers a task metric scored, how many reached their length limit, and how many it could not read."""

    scored: int
    cut: int
    unreadable: int
    baseline_cut: int
    baseline_unreadable: int


class Category(Record):
    """The figures of some of the turns. Its other fields are metrics too, by the names that `metrics` has."""

    acceptance_length: float | None = None
    acceptance_rate: float | None = None
    speedup: float | None = None
    intervals: dict[str, Interval | None] = {}
    counts: Counts


class Depth(Record):
    depth: int
    rate: float | None
    conditional_rate: float | None


class Position(Record):
    first: int
    last: int
    steps: int | None = None
    acceptance_length: float
    interval: Interval | None


class Calibration(Record):
    trials: int
    draft_probability: float
    right: float


class Diagnosis(Record):
    steps: int
    rejections: int
    wider: dict[str, float]
    deeper: float
    calibration: list[Calibration]


class Divergence(Record):
    id: str | int
    turn: int
    position: int
    token: int | None = None
    baseline_token: int | None = None
    margin: float | None = None
    tolerance: float | None = None
    kind: str


class Fault(Record):
    """A part of the lossless check that failed at this new token.

    The `cause` of an `ops` fault is a node's token or position (`input`), the KV `cache`, an `attention` or
    `recurrence` op, or a `timed` step whose tokens two agreeing reruns do not repeat, as after a stale CUDA graph.
    """

    id: str | int
    turn: int
    position: int
    part: Literal["verifier", "ops", "rerun", "target"]
    cause: Literal["input", "cache", "attention", "recurrence", "timed"] | None = None


class Check(Record):
    """The lossless check's findings, over the `turns` and `tokens` that it decoded again.

    largest_error      of the logits against a plain pass. It must be within `tolerance`.
    rounding           the same error between specloop's plain pass and transformers' own, neither of which has a tree.
    witnessed_turns    those whose ops were watched.
    attention_calls, recurrent_calls  the ops that were compared with fp32, with at most `largest_op_ulps` of error.
    graph_turns, overlap_turns  those that were also decoded through CUDA graphs, and with overlap.

    These count the turns for which something is "Not shown":
    unsteady_turns     two eager decodings differ, as with atomic adds, so the graphs could not be checked.
    unrepeated_turns   decoding again had other shapes and gave other tokens, so the timed ones met `tolerance` alone.
    unseen_flip_turns  a difference is put down to an expert's route or a quantised activation that was not watched.
    """

    turns: int
    tokens: int
    largest_error: float | None
    rounding: float
    faults: list[Fault]
    tolerance: float | None = None
    witnessed_turns: int = 0
    attention_calls: int = 0
    recurrent_calls: int = 0
    largest_op_ulps: float | None = None
    graph_turns: int = 0
    overlap_turns: int = 0
    unsteady_turns: int = 0
    unrepeated_turns: int = 0
    unseen_flip_turns: int = 0


class Timing(Record):
    """A round. The fields of a side that was not timed are absent. `emitted` is by the steps with no prefill."""

    new_tokens: int | None = None
    seconds: float | None = None
    emitted: int | None = None
    decode_seconds: float | None = None
    baseline_new_tokens: int | None = None
    baseline_seconds: float | None = None
    baseline_emitted: int | None = None
    baseline_decode_seconds: float | None = None
    category: str | None = None


class MachineLoad(Record):
    """The shares of the CPU time that the timed rounds needed, and that went elsewhere."""

    seconds: float  # of the rounds that were measured
    others: float  # to other processes, beyond what the spare cores could hold
    stolen: float  # to the hypervisor
    throttled: float  # to a container's quota
    disturbed: float = 0.0  # the share of `seconds` in rounds that a burst of other work hit

    @property
    def lost(self) -> float:
        return min(self.others + self.stolen + self.throttled, 1.0)

    @property
    def crowded(self) -> bool:
        return self.lost >= _BUSY_SHARE

    @property
    def busy(self) -> bool:
        """A burst takes little CPU time, but stalls every thread at the next barrier, and so can spoil a run."""
        return self.crowded or self.disturbed >= _BUSY_SHARE


class Training(Record):
    """Its other fields are those of `train_drafter`'s result."""

    history: list[dict[str, int | float | None]] = []


class Window(Record):
    """The counted turns from `first` to `last`, numbered from 1 in the order in which they were served."""

    first: int
    last: int
    acceptance_length: float | None
    frozen_acceptance_length: float | None  # with the drafter's first weights; None if it had none
    gain: float | None
    gain_interval: Interval | None


class Online(Record):
    updates: int
    vocabulary_coverage: float | None
    overall: Window
    windows: list[Window]


class Summary(Record):
    """What the rounds show."""

    mode: str = "live"
    fidelity: Literal["identical", "lossless", "unproven", "lossy"]
    metrics: dict[str, float | None]
    intervals: dict[str, Interval | None]
    null_reasons: dict[str, str] = {}  # why a figure of another tool is null
    counts: Counts
    answers: dict[str, Answers] = {}  # by task metric
    max_acceptance_length: int | None = None
    log_likelihood_sums: dict[str, float | None] = {}
    by_depth: list[Depth] = []
    by_category: dict[str, Category] = {}
    by_task: dict[str, Category] = {}
    by_turn: dict[str, Category] = {}  # "1" for the first turns of the conversations, "2" for the second, in order
    by_context_length: dict[str, Category] = {}  # by the tokens of a turn's whole prompt: "1-31", "32-63", in order
    by_position: list[Position] = []
    looping_turns: int = 0
    without_loops: Category | None = None
    diagnosis: Diagnosis | None = None
    seconds: dict[str, dict[str, float | None] | None] | None = None
    treatment: dict[str, Side] = {}
    rounds: list[Timing] | None = None
    machine_load: MachineLoad | None = None
    divergences: list[Divergence] = []
    check: Check | None = None
    findings: list[_Finding] = []
    notes: list[str] = []  # the findings' messages

    @property
    def task_metrics(self) -> list[str]:
        return task_metrics(self.metrics)

    @property
    def replayed(self) -> bool:
        return self.mode == "replay"

    @property
    def from_outputs(self) -> bool:
        """Whether it was made from the outputs of a user's loop, which nothing timed."""
        return self.mode == "outputs"

    @property
    def lacks_baseline(self) -> bool:
        return self.from_outputs and self.counts.identical_turns is None

    @property
    def against_speedup(self) -> list[Finding]:
        """Why the run gives no speed-up, whatever it timed."""
        return against_speedup(self.findings)

    @property
    def has_true_speeds(self) -> bool:
        return all(finding.invalidates != "speeds" for finding in self.findings)

    @property
    def faults(self) -> int:
        return count_faults(self.model_dump(include={"divergences", "check"}))

    @property
    def standing(self) -> str:
        """The fidelity, unless something worse has to be said."""
        if self.faults:
            return "NOT LOSSLESS"
        if self.counts.failed_turns:
            return "failed turns"
        return "not checked" if self.lacks_baseline and self.fidelity == "identical" else self.fidelity


class Results(Summary):
    """With what the job was, and where it ran."""

    format: int = FORMAT
    config: dict[str, Any]
    environment: dict[str, Any]
    prompts_fingerprint: str | None = None
    digests: dict[str, str] = {}
    skipped_rows: list[dict[str, str]] = []
    startup_seconds: dict[str, float] = {}
    training: Training | None = None
    online: Online | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return dict(flattened(self.config))

    @property
    def why_speedup_is_moot(self) -> str:
        """Why a measured speed-up does not show whether the method is faster, as a clause. Empty if it does show it."""
        if self.counts.failed_turns:
            return "some turns failed"
        if self.settings.get("eval.arrival_rate"):
            return "the times include the waits for requests to arrive"
        return "" if self.counts.proposed else "no draft token was proposed"


def context_bucket(tokens: int) -> tuple[int, int]:
    """The least and the greatest length of the bucket: 1-31, 32-63, 64-127, and so on."""
    if tokens < _FIRST_CONTEXT_BUCKET:
        return 1, _FIRST_CONTEXT_BUCKET - 1
    first = 2 ** (tokens.bit_length() - 1)
    return first, 2 * first - 1


def task_metrics(metrics: Mapping[str, Any]) -> list[str]:
    return [name for name in metrics if f"{name}_difference" in metrics and name != "log_likelihood"]


def count_faults(results: Mapping[str, Any]) -> int:
    """The outputs that are not plain decoding's, or that failed the lossless check."""
    faults = [divergence for divergence in results["divergences"] if divergence["kind"] == "fault"]
    faults += (results.get("check") or {}).get("faults", [])
    return len({(fault["id"], fault["turn"]) for fault in faults})


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys, as on the command line. A part's class goes under the part's own name."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}.")
        elif key == "_target_" and prefix:
            yield prefix[:-1], str(value).removeprefix("specloop.") if value else None
        else:
            yield f"{prefix}{key}", value
