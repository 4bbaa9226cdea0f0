"""Tokens as they come."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from specloop.engine.request import Output
from specloop.engine.transcript import Transcript
from specloop.errors import SpecloopError


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What one step added to the request at `index`. A request's deltas join to its output's tokens and text.

    The text waits for the rest of a split character, and for whatever could be the beginning of a stop string.
    `output` is set in the last delta of a request that was not cancelled.
    """

    index: int
    token_ids: list[int]
    text: str
    output: Output | None


class Stream(Iterator[Delta]):
    """Decoding goes on only while it is iterated. `outputs` holds each request's result so far, in order."""

    def __init__(self, transcripts: Sequence[Transcript], steps: Generator[list[Transcript], None, None]) -> None:
        self.outputs = [transcript.output for transcript in transcripts]
        self._transcripts, self._steps = transcripts, steps
        self._deltas = self._follow()

    def __next__(self) -> Delta:
        return next(self._deltas)

    def cancel(self, index: int) -> None:
        """End one request, running or waiting, with `finish_reason` "cancelled". It keeps the tokens that it has."""
        if not isinstance(index, int) or not 0 <= index < len(self._transcripts):
            raise SpecloopError(f"there is no request {index!r} to cancel; this stream has {len(self._transcripts)}")
        self._transcripts[index].cancel()

    def close(self) -> None:
        """Cancel every request that is unfinished."""
        self._steps.close()
        for transcript in self._transcripts:
            transcript.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _follow(self) -> Iterator[Delta]:
        sent = [(0, 0)] * len(self._transcripts)  # tokens and characters
        for transcripts in self._steps:
            for transcript in transcripts:
                index, output, text = transcript.index, transcript.output, transcript.settled_text()
                (tokens, characters), sent[index] = sent[index], (len(output.token_ids), len(text))
                last = output if transcript.finished and output.finish_reason != "cancelled" else None
                yield Delta(index=index, token_ids=output.token_ids[tokens:], text=text[characters:], output=last)
