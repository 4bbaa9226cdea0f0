"""The host's record of one request, with what only the host can follow: stop strings and the grammar."""

from specloop.engine.request import Output, Request
from specloop.engine.step import RowResult
from specloop.guided import start_grammar
from specloop.target import Target

# Besides a stop string's own tokens: room for one that begins earlier, and for a character split across tokens.
_LOOKBACK_MARGIN = 8


class Transcript:
    def __init__(self, request: Request, target: Target) -> None:
        self.output = Output(id=request.id, category=request.category, prompt_ids=request.prompt_ids)
        self.finished = False
        self.grammar = start_grammar(target, request.sampling)
        self._request, self._target = request, target
        self._stops = request.sampling.stop
        self._lookback = max((len(stop.encode()) for stop in self._stops), default=0) + _LOOKBACK_MARGIN

    @property
    def length(self) -> int:
        return len(self.output.prompt_ids) + len(self.output.token_ids)

    def record(self, result: RowResult) -> None:
        """Take one verdict. Tokens after a stop string are dropped, and so is their share of the counts."""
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
        if stopped or not result.active or forbidden is not None:
            self._finish(stopped, forbidden)

    def _completes_stop(self) -> bool:
        if not self._stops:
            return False
        tail = self._decode(self.output.token_ids[-self._lookback :], special_tokens=True)
        return any(stop in tail for stop in self._stops)

    def _finish(self, stopped: bool, forbidden: int | None) -> None:
        output = self.output
        self.finished = True
        text = self._decode(output.token_ids, special_tokens=False)
        output.text = text[: min((text.index(stop) for stop in self._stops if stop in text), default=len(text))]
        if stopped:
            output.finish_reason = "stop"
        elif self.length < self._request.limit:
            output.finish_reason, output.error = "error", self._failure(forbidden)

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
