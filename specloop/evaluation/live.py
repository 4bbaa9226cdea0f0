"""Decoding the same requests with and without the drafter, in alternation."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from specloop.core.sampling import Sampling, Streams
from specloop.data import Prompt
from specloop.engine import Engine, Output
from specloop.engine.engine import Run
from specloop.engine.prompts import make_request
from specloop.engine.request import Request
from specloop.errors import SpecloopError, require_int
from specloop.evaluation.conversation import Conversation
from specloop.evaluation.divergence import Divergence, find_divergence
from specloop.evaluation.fidelity import Fidelity, fidelity_of
from specloop.evaluation.likelihood import log_likelihoods

# Enough requests that slots refill, few enough that the machine's drift hits both sides alike.
_REQUESTS_PER_SLOT = 4
_WARM_UP_TOKENS = 12
_WARM_UP_ATTEMPTS = 4


@dataclass(frozen=True)
class Turn:
    """One request, decoded both ways. If equal tokens were promised they are compared; otherwise both are scored."""

    prompt_index: int
    number: int  # within its conversation, from 0
    output: Output
    baseline: Output
    fidelity: Fidelity = "identical"
    divergence: Divergence | None = None
    log_likelihood: float | None = None  # summed over the new tokens
    baseline_log_likelihood: float | None = None


@dataclass(frozen=True)
class Round:
    """Requests that both engines decoded back to back."""

    turns: list[Turn]
    speculative: Run
    baseline: Run


class LiveEvaluation:
    """Iterating decodes the prompts round by round. Every first turn is checked on construction, before any work."""

    def __init__(self, engine: Engine, prompts: Sequence[Prompt], *, max_new_tokens: int, sampling: Sampling) -> None:
        require_int("data.max_new_tokens", max_new_tokens, 1)
        engine.verifier.check_sampling(sampling)
        target = engine.target
        self.engine, self.prompts, self.sampling = engine, prompts, sampling
        self.fidelity = fidelity_of(engine.verifier)
        self.baseline = Engine(
            target, batch_size=engine.batch_size, max_num_tokens=engine.max_num_tokens, backend=engine.backend
        )
        self.has_template = bool(target.tokenizer is not None and target.tokenizer.chat_template)
        self._max_new_tokens, self._streams = max_new_tokens, Streams()
        conversations = [
            Conversation(index, prompt, prompt.chat and self.has_template) for index, prompt in enumerate(prompts)
        ]
        self._waiting = deque((conversation, self._request(conversation)) for conversation in conversations)
        self.unasked: list[str] = []  # why some later turns could not be asked

    def __iter__(self) -> Iterator[Round]:
        size = 1 if self.engine.batch_size == 1 else _REQUESTS_PER_SLOT * self.engine.batch_size
        engines = [self.engine, self.baseline]
        self._warm_up()
        while self._waiting:
            conversations, requests = zip(
                *(self._waiting.popleft() for _ in range(min(size, len(self._waiting)))), strict=True
            )
            runs = {engine: engine._run(requests) for engine in engines}
            engines.reverse()  # neither side always goes first
            ours, plain = runs[self.engine], runs[self.baseline]
            turns = [
                self._turn(*parts) for parts in zip(conversations, requests, ours.outputs, plain.outputs, strict=True)
            ]
            yield Round(turns, ours, plain)

    def _warm_up(self) -> None:
        """Untimed, on text of its own: a drafter that remembers must not have seen an evaluation prompt."""
        first = self._waiting[0][1]
        ids, slots = first.prompt_ids, min(self.engine.batch_size, len(self._waiting))
        for engine in (self.engine, self.baseline):
            # A text that the target ends at once runs no step, and would leave compilation to the first timed round.
            for attempt in range(_WARM_UP_ATTEMPTS):
                text = ([ids[0], ids[(-1 - attempt) % len(ids)]] * 8)[: len(ids)]
                request = replace(first, prompt_ids=text, limit=min(len(text) + _WARM_UP_TOKENS, first.limit))
                if engine._run([request] * slots).steps:
                    break

    def _request(self, conversation: Conversation) -> Request:
        return make_request(
            self.engine.target,
            conversation.next_turn(),
            source=conversation.source,
            id=conversation.prompt.id,
            category=conversation.prompt.category,
            max_new_tokens=self._max_new_tokens,
            sampling=self.sampling,
            streams=self._streams,
        )

    def _turn(self, conversation: Conversation, request: Request, output: Output, baseline: Output) -> Turn:
        target = self.engine.target
        turn = Turn(conversation.index, len(conversation.answers), output, baseline, self.fidelity)
        if self.fidelity == "identical":
            turn = replace(turn, divergence=find_divergence(target, request, output.token_ids, baseline.token_ids))
        else:
            ours, plain = log_likelihoods(target, request.prompt_ids, [output.token_ids, baseline.token_ids])
            turn = replace(turn, log_likelihood=ours, baseline_log_likelihood=plain)
        # The baseline's answer, so that later turns are the same prompts whatever the drafter or verifier.
        conversation.answers.append(baseline.text)
        if not conversation.finished:
            try:
                self._waiting.append((conversation, self._request(conversation)))
            except SpecloopError as error:
                self.unasked.append(str(error))
        return turn
