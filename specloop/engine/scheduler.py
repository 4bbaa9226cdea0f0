"""The host's work: keep the slots full, and read each step's result."""

from collections import deque
from collections.abc import Sequence

from specloop.engine import screening
from specloop.engine.request import Output, Request
from specloop.engine.step import Stepper, StepResult
from specloop.engine.transcript import Transcript


class Scheduler:
    def __init__(self, stepper: Stepper, *, max_num_tokens: int) -> None:
        self._stepper, self._sequences = stepper, stepper.sequences
        self._max_num_tokens = max_num_tokens
        self.steps = 0
        self._running: dict[int, Transcript] = {}

    def run(self, requests: Sequence[Request]) -> list[Output]:
        waiting = deque(requests)
        outputs = []
        while waiting or self._running:
            free = [row for row in range(len(self._sequences)) if row not in self._running]
            admitted = self._admit({row: waiting.popleft() for row in free[: len(waiting)]})
            outputs += [transcript.output for transcript in admitted.values()]
            self._sequences.longest = max(transcript.length for transcript in self._running.values())
            if admitted:
                lengths = {row: transcript.length for row, transcript in admitted.items()}
                self._read(self._stepper.read_prompts(lengths, self._max_num_tokens), admitted)
            else:
                self._read(self._stepper.step(), dict(self._running))
                self.steps += 1
        return outputs

    def _admit(self, requests: dict[int, Request]) -> dict[int, Transcript]:
        if requests:
            self._sequences.admit(
                list(requests),
                [request.prompt_ids for request in requests.values()],
                limits=[request.limit for request in requests.values()],
                samplings=[request.sampling for request in requests.values()],
                streams=[request.stream for request in requests.values()],
            )
        for row, request in requests.items():
            self._stepper.tell_drafter("start_request", row)
            transcript = self._running[row] = Transcript(request, self._stepper.target)
            if transcript.grammar:
                self._stepper.grammars[row] = transcript.grammar
        return {row: self._running[row] for row in requests}

    def _read(self, result: StepResult, transcripts: dict[int, Transcript]) -> None:
        stepper = self._stepper
        if stepper.drafter and result.flaws.any():
            raise screening.describe_flaw(result.draft, result.flaws, stepper.target.vocab_size, stepper.drafter.name)
        rows = result.rows()
        for row, transcript in transcripts.items():
            transcript.record(rows[row])
            if transcript.grammar:
                stepper.grammars[row] = transcript.grammar
        if finished := [row for row, transcript in transcripts.items() if transcript.finished]:
            self._release(finished)

    def _release(self, rows: list[int]) -> None:
        for row in rows:
            self._stepper.tell_drafter("end_request", row)
            self._stepper.grammars.pop(row, None)
            if self._running.pop(row).output.finish_reason == "error":
                self._stepper.cache.clear(row)  # masked NaN would still spread to the slot's next request
        self._sequences.release(rows)
