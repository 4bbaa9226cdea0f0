"""The host's record of one request, with what only the host can follow: stop strings and the grammar."""

from collections.abc import Sequence
from typing import Self

from specloop.engine.request import Output, Request
from specloop.engine.tally import RowResult
from specloop.guided import GrammarState, start_grammar
from specloop.target import Target

# Besides a stop string's own tokens: room for one that begins earlier, and for a character split across tokens.
_LOOKBACK_MARGIN = 8


class Transcript:
    def __init__(self, index: int, request: Request, target: Target) -> None:
        self.output = Output(id=request.id, category=request.category, prompt_ids=request.prompt_ids)
        self.output.trees = [] if request.trace else None
        self.index, self.request, self._target = index, request, target
        self.finished = False
        self.in_flight = 0  # its steps that are launched and not yet read
        self.grammar: GrammarState | None = None
        self._arrived = self._first_token_at = 0.0
        self._stops = request.sampling.stop
        self._lookback = max((len(stop.encode()) for stop in self._stops), default=0) + _LOOKBACK_MARGIN

    @classmethod
    def of(cls, requests: Sequence[Request], target: Target) -> list[Self]:
        return [cls(index, request, target) for index, request in enumerate(requests)]

    @property
    def length(self) -> int:
        return len(self.output.prompt_ids) + len(self.output.token_ids)

    @property
    def may_go_on(self) -> bool:
        """Each step in flight gives at least one token, so the length limit can be foreseen. An EOS cannot."""
        return not self.finished and self.length + self.in_flight < self.request.limit

    def admit(self, now: float) -> None:
        self._arrived = now if self.request.arrival is None else self.request.arrival
        self.grammar = start_grammar(self._target, self.request.sampling)

    def cancel(self) -> None:
        if not self.finished:
            self.finished, self.output.finish_reason, self.output.text = True, "cancelled", self._text()

    def settled_text(self) -> str:
        """The text that no later token can change."""
        if self.finished:
            return self.output.text
        text = self._text().rstrip("\ufffd")
        begun = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(begun, default=0)]

    def record(self, result: RowResult, now: float) -> int:
        """Take one verdict, and count the tokens kept. Those after a stop string go, and their share of the counts."""
        self.in_flight -= 1
        output = self.output
        before = len(output.token_ids)
        stopped, forbidden = False, None
        for token in result.emitted:
            if self.grammar:
                if not self.grammar.allows(token):
                    forbidden = token
                    break
                self.grammar = self.grammar.after(token)
            output.token_ids.append(token)
            if stopped := token in self._target.eos_ids or self._completes_stop():
                break
        emitted = len(output.token_ids) - before
        if before and emitted:  # the prompt pass is no step
            output.emitted_per_step.append(emitted)
            output.accepted_per_step.append(min(result.accepted, emitted))
            output.tried_per_step.append(min(result.tried, emitted))
            output.proposed_per_step.append(result.proposed)
            if output.trees is not None:
                output.trees.append(result.tree(emitted))
            output.time_per_token = (now - self._first_token_at) / (len(output.token_ids) - 1)
        elif emitted:
            self._first_token_at, output.time_to_first_token = now, now - self._arrived
        if stopped or not result.active or forbidden is not None:
            self._finish(stopped, forbidden)
        return emitted

    def _completes_stop(self) -> bool:
        if not self._stops:
            return False
        tail = self._decode(self.output.token_ids[-self._lookback :], special_tokens=True)
        return any(stop in tail for stop in self._stops)

    def _finish(self, stopped: bool, forbidden: int | None) -> None:
        output = self.output
        self.finished, output.text = True, self._text()
        if stopped:
            output.finish_reason = "stop"
        elif self.length < self.request.limit:
            output.finish_reason, output.error = "error", self._failure(forbidden)

    def _text(self) -> str:
        text = self._decode(self.output.token_ids, special_tokens=False) if self.output.token_ids else ""
        return text[: min((text.index(stop) for stop in self._stops if stop in text), default=len(text))]

    def _failure(self, forbidden: int | None) -> str:
        place = f"new token {len(self.output.token_ids)}"
        if self.grammar and self.grammar.error:
            return f"the grammar allows nothing as {place}: {self.grammar.error}"
        if forbidden is not None:
            return f"the verifier chose id {forbidden} as {place}, which the grammar forbids"
        return f"the logits for {place} hold NaN or +inf, or allow no token"

    def _decode(self, token_ids: list[int], *, special_tokens: bool) -> str:
        tokenizer = self._target.tokenizer
        if tokenizer is None:
            return ""
        return str(
            tokenizer.decode(token_ids, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False)
        )
