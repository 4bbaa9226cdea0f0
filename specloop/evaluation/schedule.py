"""Which requests are asked, in what order, when and by which rank. Live decoding and replay share it."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar, cast

from specloop.core.ranks import Ranks
from specloop.core.sampling import Sampling, Streams
from specloop.data import Prompt
from specloop.engine.prompts import make_request
from specloop.engine.request import Request
from specloop.errors import SpecloopError, require_int
from specloop.evaluation.conversation import Conversation
from specloop.target import Target

# Enough requests that slots refill, few enough that the machine's drift hits both sides alike.
REQUESTS_PER_SLOT = 4
_WARM_UP_TOKENS = 12
_WARM_UP_ATTEMPTS = 4

Task = TypeVar("Task")
Result = TypeVar("Result")


class Question(NamedTuple):
    place: tuple[int, int]  # the prompt's index in the input, and the turn's number
    request: Request


class Schedule:
    """All first turns, then all second turns, and so on. Every first turn is checked on construction.

    A prompt is a `Prompt`, or anything that `Engine.generate` takes.
    """

    def __init__(self, target: Target, prompts: Sequence[Any], *, max_new_tokens: int, sampling: Sampling) -> None:
        require_int("max_new_tokens", max_new_tokens, 1)
        if isinstance(prompts, str | Mapping | Prompt) or not len(prompts):
            raise SpecloopError("prompts must be a list of one or more; for a single prompt, pass [prompt]")
        if not isinstance(sampling, Sampling):
            raise SpecloopError(f"sampling must be one Sampling for all prompts, got {type(sampling).__name__}")
        self.target, self.prompts, self.sampling = target, prompts, sampling
        self.has_template = bool(target.tokenizer is not None and target.tokenizer.chat_template)
        self.unasked: list[str] = []  # why some later turns could not be asked
        self._max_new_tokens, self._streams = max_new_tokens, Streams()
        self._conversations = {
            index: Conversation(index, prompt, prompt.chat and self.has_template)
            for index, prompt in enumerate(prompts)
            if isinstance(prompt, Prompt)
        }
        self._waiting = deque(map(self._question, range(len(prompts))))
        self._first = self._waiting[0].request

    def rounds(self, batch_size: int, *, whole: bool = False) -> Iterator[list[Question]]:
        """The caller answers a round's questions, in order, before it takes the next. `whole` takes all that wait."""
        return (wave[0] for wave in self.waves(batch_size, 1, whole=whole))

    def waves(self, batch_size: int, width: int, *, whole: bool = False) -> Iterator[list[list[Question]]]:
        """The same rounds, up to `width` at a time. One that an open answer might add to waits for the next wave."""
        size = len(self.prompts) if whole else 1 if batch_size == 1 else REQUESTS_PER_SLOT * batch_size
        while self._waiting:
            wave: list[list[Question]] = []
            while self._waiting and len(wave) < width:
                if len(self._waiting) < size and any(self._goes_on(each) for round in wave for each in round):
                    break
                wave.append([self._waiting.popleft() for _ in range(min(size, len(self._waiting)))])
            yield wave

    def answer(self, question: Question, text: str) -> None:
        """`text` is plain decoding's, so that later turns are the same prompts whatever the drafter or verifier."""
        if (conversation := self._conversations.get(question.place[0])) is None:
            return
        conversation.answers.append(text)
        if not conversation.finished:
            try:
                self._waiting.append(self._question(conversation.index))
            except SpecloopError as error:
                self.unasked.append(str(error))

    def warm_ups(self, batch_size: int) -> Iterator[list[Request]]:
        """Batches to try until one runs a step: a text that the target ends at once would compile nothing.

        The text is their own, because a drafter that remembers must not have seen an evaluation prompt.
        """
        first, ids = self._first, self._first.prompt_ids
        for attempt in range(_WARM_UP_ATTEMPTS):
            text = ([ids[0], ids[(-1 - attempt) % len(ids)]] * 8)[: len(ids)]
            request = replace(first, prompt_ids=text, limit=min(len(text) + _WARM_UP_TOKENS, first.limit))
            yield [request] * min(batch_size, len(self.prompts))

    def _goes_on(self, question: Question) -> bool:
        index, number = question.place
        return index in self._conversations and number + 1 < len(self.prompts[index].turns)

    def _question(self, index: int) -> Question:
        prompt, number = self.prompts[index], 0
        about: dict[str, Any] = dict(source=f"prompt {index}", id=index)
        if conversation := self._conversations.get(index):
            about = dict(source=conversation.source, id=prompt.id, category=prompt.category)
            prompt, number = conversation.next_turn(), len(conversation.answers)
        request = make_request(
            self.target,
            prompt,
            max_new_tokens=self._max_new_tokens,
            sampling=self.sampling,
            streams=self._streams,
            **about,
        )
        return Question((index, number), request)


def traced(questions: Sequence[Question], count: int) -> list[Request]:
    """Their requests; those of the first `count` prompts keep their trees."""
    return [replace(request, trace=True) if index < count else request for (index, _), request in questions]


def arriving(requests: Sequence[Request], rate: float, seed: int) -> list[Request]:
    """A Poisson process of `rate` requests a second, whose first comes at once."""
    draw = random.Random(seed)
    times = accumulate((draw.expovariate(rate) for _ in requests[1:]), initial=0.0)
    return [replace(request, arrival=time) for request, time in zip(requests, times, strict=True)]


def one_each(copies: Ranks, work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Each copy of the target does at most one task, and all get every result, in the tasks' order."""
    results = copies.each(lambda: work(tasks[copies.rank]) if copies.rank < len(tasks) else None)
    return cast(list[Result], results[: len(tasks)])
