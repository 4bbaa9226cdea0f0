"""From the user's prompts or conversations to what the target must answer or read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from specloop.core.sampling import Sampling, Streams
from specloop.data import Prompt, load_prompts
from specloop.engine.prompts import encode, make_request
from specloop.engine.request import Request
from specloop.errors import SpecloopError
from specloop.evaluation.conversation import Conversation
from specloop.store import digest
from specloop.target import Target
from specloop.training.conversations import conversation_texts
from specloop.training.corpus import Text
from specloop.training.settings import TrainingData


@dataclass
class Sources:
    """Validation always uses the target's own answers, since acceptance is agreement with those."""

    held_out: list[Request] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_prompts(data: TrainingData) -> Sequence[Any]:
    if data.prompts is not None:
        if data.path is not None or isinstance(data.prompts, str | Mapping):
            raise SpecloopError("training prompts must be a list, given in place of a path")
        return list(data.prompts)[: data.limit]
    with resources.as_file(resources.files("specloop.data") / "prompts" / "training.jsonl") as bundled:
        path = bundled if data.path is None else str(data.path)
        try:
            return load_prompts(path, limit=data.limit, column=data.column, chat=data.chat, seed=data.seed)
        except SpecloopError as error:
            raise SpecloopError(
                re.sub(r"(?<= )data\.(?=column|chat)", "train.data.", f"train.data: {error}")
            ) from error


def gather(target: Target, prompts: Sequence[Any], data: TrainingData) -> Sources:
    longest = min(data.max_length, target.context_limit, *(target.exact_length or ())[:1])
    rows = [_Row(target, prompt, index) for index, prompt in enumerate(prompts)]
    # By content, so that a repeated prompt is on one side only, and the split does not depend on the order.
    distinct = sorted({row.key for row in rows if len(row.prompt_ids) + 3 <= longest})
    held = set(distinct[: min(data.held_out, max(1, len(distinct) // 5))])
    sources, streams, too_long, unanswered = Sources(), Streams(), 0, 0
    sampling = Sampling(temperature=data.temperature, seed=data.seed)
    for row in rows:
        room = min(data.max_new_tokens, longest - len(row.prompt_ids))
        if data.answers == "given" and row.key not in held:
            texts = [Text(text.tokens[:longest], text.supervised[:longest]) for text in row.given_texts()]
            usable = [text for text in texts if text.supervised[2:].any()]
            sources.texts += usable
            too_long, unanswered = too_long + (bool(texts) and not usable), unanswered + (not texts)
        elif room < 2:
            too_long += 1
        else:
            options: dict[str, Any] = dict(source=row.source, id=row.source, sampling=sampling, streams=streams)
            request = make_request(target, row.prompt_ids, max_new_tokens=room, **options)
            (sources.held_out if row.key in held else sources.requests).append(request)

    causes = {
        f"no answer within {longest} tokens (train.data.max_length, or the target's context)": too_long,
        "no assistant message, which train.data.answers=given needs": unanswered,
    }
    sources.notes += [
        f"{count} of {len(rows)} training rows were skipped: they have {cause}."
        for cause, count in causes.items()
        if count
    ]
    if not sources.held_out or not (sources.requests or sources.texts):
        needs = "training needs two different usable prompts or more, since one is held out."
        raise SpecloopError(" ".join([needs, *sources.notes]))
    if later := sum(isinstance(prompt, Prompt) and len(prompt.turns) > 1 for prompt in prompts):
        sources.notes.append(f"{later} training rows have several turns; only the first of each is used.")
    return sources


def count_overlap(training: Sequence[Prompt], evaluation: Sequence[Prompt]) -> int:
    """The evaluation prompts with a turn that training has too, letter case and spacing aside."""

    def wordings(prompt: Prompt) -> set[str]:
        asked = [message["content"] for message in prompt.context if message["role"] == "user"]
        return {" ".join(text.casefold().split()) for text in [*asked, *prompt.turns]}

    seen = set().union(*map(wordings, training))
    return sum(bool(wordings(prompt) & seen) for prompt in evaluation)


class _Row:
    """One prompt in any accepted form. A chat's last assistant messages are its answer, not part of its prompt."""

    def __init__(self, target: Target, prompt: Any, index: int) -> None:
        self._target, self.source = target, f"training prompt {index}"
        self._messages: list[Any] = []
        if isinstance(prompt, Prompt):
            templated = prompt.chat and bool(getattr(target.tokenizer, "chat_template", None))
            conversation = Conversation(index, prompt, templated)
            self.source, reply, prompt = conversation.source, prompt.reply, conversation.next_turn()
            if templated and reply is not None and len(conversation.prompt.turns) == 1:
                prompt = [*prompt, {"role": "assistant", "content": reply}]
        if isinstance(prompt, list | tuple) and all(isinstance(message, Mapping) for message in prompt):
            self._messages, prompt = list(prompt), list(prompt)
            while prompt and prompt[-1].get("role") == "assistant":
                prompt.pop()
        try:
            self.prompt_ids = encode(target, prompt)
        except SpecloopError as error:
            raise SpecloopError(f"{self.source}: {error}") from error
        self.key = digest(self.prompt_ids)

    def given_texts(self) -> list[Text]:
        try:
            return conversation_texts(self._target, self._messages)
        except SpecloopError as error:
            raise SpecloopError(f"{self.source}: {error}") from error
