"""The host's record of one request, and the stop strings that only the host can see."""

from specloop.engine.request import Output, Request
from specloop.engine.step import RowResult
from specloop.target import Target

# Besides a stop string's own tokens: room for one that begins earlier, and for a character split across tokens.
_LOOKBACK_MARGIN = 8


class Transcript:
    def __init__(self, request: Request, target: Target) -> None:
        self.output = Output(id=request.id, category=request.category, prompt_ids=request.prompt_ids)
        self.finished = False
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
        stopped = False
        for token in result.emitted:
            output.token_ids.append(token)
            if stopped := token in self._target.eos_ids or self._completes_stop():
                break
        emitted = len(output.token_ids) - before
        if before and emitted:  # the prompt pass is no step
            output.emitted_per_step.append(emitted)
            output.accepted_per_step.append(min(result.accepted, emitted))
            output.tried_per_step.append(min(result.tried, emitted))
            output.proposed_per_step.append(result.proposed)
        if stopped or not result.active:
            self._finish(stopped)

    def _completes_stop(self) -> bool:
        if not self._stops:
            return False
        tail = self._decode(self.output.token_ids[-self._lookback :], special_tokens=True)
        return any(stop in tail for stop in self._stops)

    def _finish(self, stopped: bool) -> None:
        output = self.output
        self.finished = True
        text = self._decode(output.token_ids, special_tokens=False)
        output.text = text[: min((text.index(stop) for stop in self._stops if stop in text), default=len(text))]
        if stopped:
            output.finish_reason = "stop"
        elif self.length < self._request.limit:
            output.finish_reason = "error"
            output.error = f"the logits for new token {len(output.token_ids)} hold NaN or +inf, or allow no token"

    def _decode(self, token_ids: list[int], *, special_tokens: bool) -> str:
        tokenizer = self._target.tokenizer
        if tokenizer is None:
            return ""
        return str(
            tokenizer.decode(token_ids, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False)
        )
