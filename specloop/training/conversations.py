"""A finished conversation as token ids, with the assistant's tokens marked."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from jinja2 import TemplateError

from specloop.errors import SpecloopError
from specloop.target import Target
from specloop.training.corpus import Text


def conversation_texts(target: Target, messages: Sequence[Mapping[str, Any]]) -> list[Text]:
    """A reply is what the template adds to the prompt that asks for it, up to its end-of-turn token.

    That is one text, unless the template rewrites earlier turns, as those that drop old reasoning do. Then each reply
    that it rewrites gets a text of its own, as the target would have seen it.
    """
    tokenizer: Any = target.tokenizer
    if tokenizer is None or not tokenizer.chat_template:
        raise SpecloopError(f"{target.name} has no chat template, which train.data.answers=given needs")

    def render(count: int, *, asking: bool) -> str:
        try:
            return tokenizer.apply_chat_template(list(messages[:count]), add_generation_prompt=asking, tokenize=False)
        except TemplateError as error:
            raise SpecloopError(f"the chat template of {target.name} refused it: {error}") from error

    texts: list[tuple[str, list[range]]] = []
    for index in range(len(messages) - 1, 0, -1):
        if messages[index]["role"] == "assistant":
            asked, answered = render(index, asking=True), render(index + 1, asking=False)
            if not answered.startswith(asked):
                raise SpecloopError(
                    f"the chat template of {target.name} does not write a reply after its own prompt, so the reply "
                    "cannot be found; use train.data.answers=target"
                )
            if not texts or not texts[-1][0].startswith(answered):
                texts.append((answered, []))
            texts[-1][1].append(range(len(asked), len(answered)))
    return [_marked(target, text, replies) for text, replies in texts]


def _marked(target: Target, text: str, replies: list[range]) -> Text:
    tokenizer: Any = target.tokenizer
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens, ends = torch.tensor(encoded["input_ids"]), torch.tensor(encoded["offset_mapping"])[:, 1]
    is_eos = torch.isin(tokens, torch.tensor(target.eos_ids, dtype=torch.int64))
    supervised = torch.zeros_like(is_eos)
    for reply in replies:
        inside = (ends > reply.start) & (ends <= reply.stop)
        ended = (inside & is_eos).long()
        supervised |= inside & (ended.cumsum(0) == ended)  # decoding stops there, whatever the template adds
    return Text(tokens, supervised)
