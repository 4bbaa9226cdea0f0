"""The host's work: keep the slots full, plan each step, and read its result."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from specloop.core.shapes import TreeShape
from specloop.engine import screening
from specloop.engine.launcher import Launcher
from specloop.engine.policies import Governor, StepReport
from specloop.engine.prefill import Piece, next_pieces
from specloop.engine.request import Output, Request
from specloop.engine.stopwatch import profiled
from specloop.engine.tally import Receipt, RowResult
from specloop.engine.transcript import Transcript
from specloop.errors import SpecloopError

# Trees that leave prompts less than this share of the token budget wait while the prompts are read.
_LEAST_PROMPT_SHARE = 1 / 4


class _Launched(NamedTuple):
    """The transcripts are those at the launch: by the time of the result, a row may have passed to another."""

    receipt: Receipt
    decoding: dict[int, Transcript]
    starting: dict[int, Transcript]
    shape: TreeShape | None
    mixed: bool
    seconds: Callable[[], float]  # its own: with overlap, the time until it is read holds the next step's launch


class Scheduler:
    """With `overlap`, step n + 1 is launched before step n is read, so the host's view is one step old.

    steps          of the whole batch, but for those that only finished requests took part in.
    decode_tokens  emitted by the steps that read no prompt.
    """

    def __init__(
        self,
        launcher: Launcher,
        *,
        max_num_tokens: int,
        governor: Governor | None = None,
        overlap: bool = False,
    ) -> None:
        self._launcher, self._stepper = launcher, launcher.stepper
        self._sequences, self._stopwatch = self._stepper.sequences, self._stepper.stopwatch
        self._max_num_tokens, self._governor, self._overlap = max_num_tokens, governor, overlap
        self.steps = self.decode_tokens = 0
        self._waiting: deque[Transcript] = deque()
        self._running: dict[int, Transcript] = {}
        self._unread: dict[int, range] = {}  # the prompt positions that no launched step holds
        self._in_flight: deque[_Launched] = deque()

    def run(self, requests: Sequence[Request]) -> list[Output]:
        transcripts = Transcript.of(requests, self._stepper.target)
        for _ in self.advance(transcripts):
            pass
        return [transcript.output for transcript in transcripts]

    def advance(self, transcripts: Sequence[Transcript]) -> Iterator[list[Transcript]]:
        """Decode to the end, yielding after each step the transcripts that it added to."""
        self._waiting = deque(sorted(transcripts, key=lambda transcript: transcript.request.arrival or 0))
        try:
            while self._waiting or self._running:
                self._admit()
                launched = self._launch()
                if not launched and not self._in_flight:
                    self._await_arrival()
                ahead = launched and self._overlap and not self._stepper.grammars
                while len(self._in_flight) > ahead:
                    yield self._read(self._in_flight.popleft())
                self._release([row for row, transcript in self._running.items() if transcript.finished])
        finally:
            for transcript in transcripts:
                transcript.cancel()
            self._release(list(self._running))

    def _admit(self) -> None:
        free = (row for row in range(len(self._sequences)) if row not in self._running)
        admitted, now = {}, self._stopwatch.now()
        while self._waiting:
            if self._waiting[0].finished:  # cancelled
                self._waiting.popleft()
            elif (self._waiting[0].request.arrival or 0) <= now and (row := next(free, None)) is not None:
                admitted[row] = self._waiting.popleft()
            else:
                break
        if admitted:
            requests = [transcript.request for transcript in admitted.values()]
            self._sequences.admit(
                list(admitted),
                [request.prompt_ids for request in requests],
                limits=[request.limit for request in requests],
                samplings=[request.sampling for request in requests],
                streams=[request.stream for request in requests],
            )
        for row, transcript in admitted.items():
            transcript.admit(now)
            self._running[row], self._unread[row] = transcript, range(transcript.length)
            if transcript.grammar:
                self._stepper.grammars[row] = transcript.grammar
            self._stepper.tell_drafter("start_request", self._sequences, row)

    def _await_arrival(self) -> None:
        if self._waiting and not self._running:
            with self._stopwatch.phase("idle"):
                time.sleep(max(0.0, (self._waiting[0].request.arrival or 0) - self._stopwatch.now()))

    def _launch(self) -> bool:
        decoding, shape, pieces = self._plan()
        if not decoding and not pieces:
            return False
        if self._stepper.drafter and not self._stepper.has_drafter:
            raise SpecloopError(f"drafter {self._stepper.drafter.name} was taken by another engine during this call")
        most = self._stepper.shape.depth + 1
        longest = max(transcript.length + transcript.in_flight * most for transcript in self._running.values())
        self._sequences.longest = min(longest, self._sequences.max_length)
        if decoding:
            self._launcher.ready_drafter(shape)
        end_lap = self._stopwatch.lap()
        with profiled("step"):
            tallies = self._launcher.launch(shape, max(decoding, default=-1) + 1, pieces)
        seconds, starting = end_lap(), self._mark_read(pieces)
        for transcript in (*decoding.values(), *starting.values()):
            transcript.in_flight += 1
        receipt = Receipt(tallies, self._stepper.target.device)
        self._in_flight.append(_Launched(receipt, decoding, starting, shape, bool(pieces), seconds))
        return True

    def _plan(self) -> tuple[dict[int, Transcript], TreeShape | None, list[Piece]]:
        decoding = {row: each for row, each in self._running.items() if row not in self._unread and each.may_go_on}
        if self._in_flight and not self._sequences.static and not self._sequences.active.any():
            decoding = {}  # where reads are free, a surplus step is not
        shape = self._stepper.shape if decoding and self._stepper.drafter else None
        if shape and self._governor:
            shape = self._governor.choose(len(self._running), len(decoding))
        room = self._max_num_tokens - len(decoding) * (shape.nodes if shape else 1)
        if self._unread and room < self._max_num_tokens * _LEAST_PROMPT_SHARE:
            return {}, None, next_pieces(self._unread, self._max_num_tokens)
        return decoding, shape, next_pieces(self._unread, room)

    def _mark_read(self, pieces: Sequence[Piece]) -> dict[int, Transcript]:
        """Returns the requests whose prompts these pieces complete."""
        completed = {}
        for rows, span, last in pieces:
            for row in range(rows.start, rows.stop):
                self._unread[row] = range(span.stop, self._unread[row].stop)
                if last:
                    del self._unread[row]
                    completed[row] = self._running[row]
        return completed

    def _read(self, step: _Launched) -> list[Transcript]:
        with profiled("read"):
            decoded, started = step.receipt.wait()
            now = self._stopwatch.now()
            decoding = {row: each for row, each in step.decoding.items() if not each.finished}
            starting = {row: each for row, each in step.starting.items() if not each.finished}
            counts = [self._record(row, each, decoded[row], now) for row, each in decoding.items()]
            for row, each in starting.items():
                self._record(row, each, started[row], now)
        if counts:
            emitted, accepted, proposed = map(sum, zip(*counts, strict=True))
            self.steps += 1
            self.decode_tokens += 0 if step.mixed else emitted
            if self._governor:
                seconds = None if step.mixed else step.seconds()
                self._governor.observe(StepReport(step.shape, len(counts), emitted, accepted, proposed, seconds))
        return [*decoding.values(), *starting.values()]

    def _record(self, row: int, transcript: Transcript, values: list[int], now: float) -> tuple[int, int, int]:
        """Returns the tokens emitted, accepted and proposed."""
        stepper, result = self._stepper, RowResult(values)
        if result.flaw >= 0 and stepper.drafter:
            raise screening.describe_flaw(
                result.tokens, result.parents, row, result.flaw, stepper.target.vocab_size, stepper.drafter.name
            )
        emitted = transcript.record(result, now)
        if transcript.grammar:
            stepper.grammars[row] = transcript.grammar
        return emitted, min(result.accepted, emitted), result.proposed

    def _release(self, rows: list[int]) -> None:
        for row in rows:
            self._stepper.grammars.pop(row, None)
            self._unread.pop(row, None)
            if self._running.pop(row).output.finish_reason in ("error", "cancelled"):
                self._stepper.cache.clear(row)  # masked NaN would still spread to the slot's next request
            self._stepper.tell_drafter("end_request", self._sequences, row)
        if rows:
            self._sequences.release(rows)
