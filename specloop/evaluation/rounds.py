"""What an evaluation yields, and the journal from which an interrupted one resumes."""

import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from specloop.engine import Output, Treatment
from specloop.engine.engine import Run
from specloop.errors import SpecloopError
from specloop.evaluation.cpu_time import CpuTime
from specloop.evaluation.divergence import Divergence
from specloop.evaluation.lossless import Check, Fidelity
from specloop.evaluation.schedule import Question
from specloop.storage import append_lines, replacing
from specloop.target.experts_read import ExpertsRead

_FORMAT = 1
NOT_DECODED = Output(id="", category="", prompt_ids=[])  # the baseline of a turn that was not decoded plainly


@dataclass(frozen=True)
class Turn:
    """One request, decoded speculatively and plainly.

    If equal tokens were promised they are compared; otherwise both are scored.
    """

    prompt_index: int
    number: int  # within its conversation, from 0
    output: Output
    baseline: Output
    fidelity: Fidelity = "identical"
    divergence: Divergence | None = None
    log_likelihood: float | None = None  # summed over the new tokens
    baseline_log_likelihood: float | None = None
    check: Check | None = None
    repeat: bool = False  # of an earlier turn, which the drafter may remember: its steps and times are not counted
    findings: dict[str, Any] = field(default_factory=dict)  # more fields of outputs.jsonl, added once all is timed

    @property
    def has_baseline(self) -> bool:
        return self.baseline is not NOT_DECODED


@dataclass(frozen=True)
class Round:
    """Requests that both engines decoded back to back.

    A side that came from a rollout has no run, and so no time.
    """

    turns: list[Turn]
    speculative: Run | None = None
    baseline: Run | None = None
    cpu_time: CpuTime | None = None  # the machine's, while the sides were timed


def in_input_order(rounds: Iterable[Round]) -> list[Turn]:
    return sorted((turn for round in rounds for turn in round.turns), key=lambda turn: (turn.prompt_index, turn.number))


class Journal:
    """Finished rounds on disk. Each line is a CRC-32 and a JSON object: a header first, then one for each round.

    `job` is a hash of all that shapes the rounds. Another job's journal is replaced. Where ranks hold copies of one
    journal, `writes` is true on one alone.
    """

    def __init__(self, path: Path, job: str) -> None:
        self.path, self.writes = path, True
        # What follows the last line break was being written when the process died.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        header = self._parse(lines[0], 1) if lines else {"format": _FORMAT, "job": job}
        if header["format"] != _FORMAT:
            raise self._refusal(f"has format {header['format']}, and this release of specloop reads format {_FORMAT}")
        self.replaced = header["job"] != job
        lines = [] if self.replaced else lines[1:]
        self.finished = [_round(self._parse(line, number)) for number, line in enumerate(lines, start=2)]
        with replacing(path) as scratch:
            scratch.write_bytes(_line({"format": _FORMAT, "job": job}) + b"".join(line + b"\n" for line in lines))

    def keep(self, count: int) -> None:
        """Drop all but the first `count` rounds."""
        if count >= len(self.finished):
            return
        del self.finished[count:]
        if self.writes:
            with replacing(self.path) as scratch:
                scratch.write_bytes(b"".join(line + b"\n" for line in self.path.read_bytes().split(b"\n")[: 1 + count]))

    def recall(self, number: int, questions: Sequence[Question]) -> Round:
        round = self.finished[number]
        held = [((turn.prompt_index, turn.number), turn.output.prompt_ids) for turn in round.turns]
        if held != [(place, request.prompt_ids) for place, request in questions]:
            raise self._refusal(f"holds other requests at line {number + 2} than this job asks")
        return round

    def add(self, round: Round) -> None:
        if not self.writes:
            return
        entry: dict[str, Any] = {"turns": list(map(asdict, round.turns)), "cpu_time": round.cpu_time}
        for side in ("speculative", "baseline"):
            run = getattr(round, side)
            entry[side] = run and _run_entry(run)
        for output in (turn[side] for turn in entry["turns"] for side in ("output", "baseline")):
            del output["prompt_logprobs"], output["prompt_top_logprobs"]  # only the server scores prompts
            del output["cache_revision"]  # a resumed job has another cache
        try:
            append_lines(self.path, _line(entry))
        except OSError as error:
            raise SpecloopError(f"cannot write {self.path}: {error}; the rounds before this one are kept") from error

    def _parse(self, line: bytes, number: int) -> dict[str, Any]:
        checksum, _, text = line.partition(b" ")
        if checksum != b"%08x" % zlib.crc32(text) or not text:
            raise self._refusal(f"is damaged at line {number}")
        return json.loads(text)

    def _refusal(self, fault: str) -> SpecloopError:
        return SpecloopError(f"{self.path} {fault}; delete it to start the evaluation afresh")


def _line(entry: dict[str, Any]) -> bytes:
    text = json.dumps(entry).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _round(entry: dict[str, Any]) -> Round:
    turns = []
    for row in entry["turns"]:
        outputs = {side: Output(**row[side]) for side in ("output", "baseline")}
        for output in outputs.values():  # JSON's keys are text
            if output.top_logprobs:
                output.top_logprobs = [{int(key): value for key, value in top.items()} for top in output.top_logprobs]
        found = {key: kind(**row[key]) for key, kind in (("divergence", Divergence), ("check", Check)) if row.get(key)}
        turns.append(Turn(**(row | outputs | found)))
    ours, plain = (
        entry[side] and _run(entry[side], [getattr(turn, name) for turn in turns])
        for side, name in (("speculative", "output"), ("baseline", "baseline"))
    )
    cpu_time = entry.get("cpu_time")  # an earlier release recorded none
    return Round(turns, ours, plain, CpuTime(*cpu_time) if cpu_time else None)


def _run_entry(run: Run) -> dict[str, Any]:
    """The turns hold the outputs."""
    return run._asdict() | {"outputs": [], "treatment": asdict(run.treatment)}


def _run(entry: dict[str, Any], outputs: list[Output]) -> Run:
    treatment = Treatment(**entry.get("treatment", {}))  # an earlier release recorded none
    experts = ExpertsRead(*entry.get("experts", ()))
    return Run(**entry)._replace(outputs=outputs, treatment=treatment, experts=experts)
