"""From what a caller passes to a checked request."""

import reprlib
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from jinja2 import TemplateError

from specloop.core.sampling import Sampling, Streams
from specloop.engine.request import Request
from specloop.errors import SpecloopError, require_instance, require_int
from specloop.guided import start_grammar
from specloop.target import Target

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


def make_requests(
    target: Target,
    prompts: Sequence[Prompt],
    max_new_tokens: int | Sequence[int],
    sampling: Sampling | Sequence[Sampling] | None,
) -> list[Request]:
    """The requests of one call."""
    if isinstance(prompts, str | Mapping):
        raise SpecloopError("prompts must be a list; for a single prompt, pass [prompt]")
    prompts, streams = list(prompts), Streams()
    limits = _one_each("max_new_tokens", max_new_tokens, len(prompts))
    settings = _one_each("sampling", Sampling() if sampling is None else sampling, len(prompts))
    request = partial(make_request, target, streams=streams)
    return [
        request(prompt, source=f"prompt {index}", id=index, max_new_tokens=limits[index], sampling=settings[index])
        for index, prompt in enumerate(prompts)
    ]


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value] * count
    if len(values) != count:
        raise SpecloopError(f"{name} has {len(values)} entries for {count} prompts")
    return values


def make_request(
    target: Target,
    prompt: Prompt,
    *,
    source: str,
    id: str | int,
    category: str = "all",
    max_new_tokens: int,
    sampling: Sampling,
    streams: Streams,
) -> Request:
    """`source` names the prompt in errors."""
    require_int("max_new_tokens", max_new_tokens, 1)
    require_instance("sampling", sampling, Sampling, "use Sampling(temperature=...)")
    try:
        prompt_ids = encode(target, prompt)
        limit = _length_limit(target, prompt_ids, max_new_tokens)
        start_grammar(target, sampling)  # refuses a bad one now, and compiles a good one before any timing
    except SpecloopError as error:
        raise SpecloopError(f"{source}: {error}") from error
    if sampling.stop and target.tokenizer is None:
        raise SpecloopError(f"stop strings need a tokenizer, and {target.name} has none")
    stream = streams.next(sampling.seed, prompt_ids)
    return Request(id=id, category=category, prompt_ids=prompt_ids, limit=limit, sampling=sampling, stream=stream)


def _length_limit(target: Target, prompt_ids: list[int], max_new_tokens: int) -> int:
    if not prompt_ids:
        raise SpecloopError("it is empty")
    if outside := [token for token in prompt_ids if not 0 <= token < target.vocab_size]:
        raise SpecloopError(f"token id {outside[0]} is outside the vocabulary (0 to {target.vocab_size - 1})")
    if len(prompt_ids) >= target.context_limit:
        raise SpecloopError(
            f"its {len(prompt_ids)} tokens leave no room in the context of {target.name}, "
            f"which is {target.context_limit}"
        )
    limit = min(len(prompt_ids) + int(max_new_tokens), target.context_limit)
    if target.exact_length and limit > target.exact_length[0]:
        length, cause = target.exact_length
        raise SpecloopError(
            f"its {len(prompt_ids)} tokens and {max_new_tokens} new ones pass {length}, where {cause} makes the logits "
            f"of {target.name} depend on the shape of a forward pass; shorten it or lower max_new_tokens"
        )
    return limit


def encode(target: Target, prompt: Any) -> list[int]:
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    is_list = isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes)
    if is_list and all(isinstance(token, Integral) for token in prompt):
        return [int(token) for token in prompt]
    is_chat = is_list and all(
        isinstance(message, Mapping) and {"role", "content"} <= set(message) for message in prompt
    )
    if not is_chat and not isinstance(prompt, str):
        raise SpecloopError(f"expected a string, role/content messages or token ids, got {reprlib.repr(prompt)}")
    tokenizer: Any = target.tokenizer
    if tokenizer is None:
        raise SpecloopError(f"{target.name} has no tokenizer; pass token ids, or use Target(model, tokenizer=...)")
    if not is_chat:
        return tokenizer.encode(prompt, verbose=False)
    if not tokenizer.chat_template:
        raise SpecloopError(f"{target.name} has no chat template; pass plain text (data.chat=false)")
    try:
        text = tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, tokenize=False)
    except TemplateError as error:
        raise SpecloopError(f"the chat template of {target.name} refused it: {error}") from error
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)  # the template has written any BOS
