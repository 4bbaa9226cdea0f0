"""One HTTP request, on its way between the event loop and the decoding thread."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from specloop.engine import Delta, Output, Request
from specloop.serve.protocol import Body, Refusal

Event = Delta | Refusal
_GROWING = ("token_ids", "emitted_per_step", "accepted_per_step", "proposed_per_step", "logprobs", "top_logprobs")


class Job:
    """`requests` has an entry for each choice: the `n` of the first prompt, then those of the next.

    Each choice has its output from the start, though the engine hears of it only when a slot is free.
    `notify` is called on the event loop with each delta, or with a refusal.
    """

    def __init__(self, body: Body, requests: Sequence[Request], notify: Callable[[Event], None]) -> None:
        self.body, self.requests, self.notify = body, requests, notify
        self.outputs = [_empty_output(request) for request in requests]

    def follow(self, choice: int, source: Output, delta: Delta) -> Delta:
        """Bring a choice's output up to the engine's `source`. Returns the delta, numbered by its choice."""
        output = self.outputs[choice]
        for name in _GROWING:
            if (values := getattr(output, name)) is not None:
                values += getattr(source, name)[len(values) :]
        output.cached_tokens = source.cached_tokens
        if delta.output is None:
            return replace(delta, index=choice)
        output.text, output.finish_reason = source.text, source.finish_reason
        return replace(delta, index=choice, output=output)

    def set_scores(
        self, first_choice: int, logprobs: list[float | None], top_logprobs: list[dict[int, float] | None]
    ) -> None:
        """Set the prompt's logprobs on all the choices of one prompt."""
        for output in self.outputs[first_choice : first_choice + self.body.repeats]:
            output.prompt_logprobs, output.prompt_top_logprobs = logprobs, top_logprobs


def _empty_output(request: Request) -> Output:
    output = Output(id=request.id, category=request.category, prompt_ids=request.prompt_ids)
    if request.sampling.logprobs is not None:
        output.logprobs, output.top_logprobs = [], []
    return output
