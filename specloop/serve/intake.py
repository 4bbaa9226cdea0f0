"""From a request's body to the engine's requests: defaults, templates, tokens and grammars. Any thread may call it."""

import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import Any

from specloop.core.sampling import Sampling, Streams
from specloop.data.messages import to_message
from specloop.data.prompt import Message, check_chat_options
from specloop.data.template import DATE_KEY, ChatTemplate
from specloop.engine import Engine, Request
from specloop.engine.prompts import make_requests
from specloop.errors import SpecloopError
from specloop.findings import messages as finding_messages
from specloop.serve.protocol import MAX_LOGPROBS, Body, Chat, Refusal
from specloop.target import Target

log = logging.getLogger(__name__)
_MODEL_SETTINGS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# For these variables, some value here changes the prompt of any template that uses them.
_OTHER_VALUES: dict[str, Sequence[Any]] = {
    "tools": [None],
    "documents": [None],
    "reasoning_effort": ["none", "low", "medium", "high", "xhigh", "max"],
}
# Reasoning models' templates shorten earlier answers by design.
_MAY_BE_DROPPED = ("earlier reasoning", "text of assistant messages")


def model_sampling(target: Target) -> dict[str, Any]:
    """The sampling of the model's generation_config. As in vLLM, `do_sample` is not read."""
    shipped = target.held_model.generation_config.to_diff_dict()
    settings = {key: shipped[key] for key in _MODEL_SETTINGS if shipped.get(key) is not None}
    if settings.get("top_k") == -1:
        settings["top_k"] = 0
    if shipped.get("stop_strings"):
        settings["stop"] = shipped["stop_strings"]
    return {"temperature": 1.0, "seed": None} | settings


class Intake:
    """Builds engine requests. The keywords are defaults for fields that a request omits, and are checked at once.

    sampling        fields of `Sampling`, which take the place of the model's own.
    max_new_tokens  by default the model's own, or else the rest of the context.
    share_prefix_cache  whether all bodies without a `cache_salt` share their cached prefixes.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        sampling: Mapping[str, Any] | None = None,
        max_new_tokens: int | None = None,
        system: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        share_prefix_cache: bool = False,
    ) -> None:
        check_chat_options("data.", system, template_kwargs)
        self._target, self._verifier = engine.target, engine.verifier
        self._system, self._template_kwargs = system, dict(template_kwargs or {})
        self._shares_prefix_cache = share_prefix_cache
        self.context = min([self._target.context_limit, *engine.config.length_limits.values()])
        if self._target.exact_length:
            self.context = min(self.context, self._target.exact_length[0])
        own_limit = self._target.held_model.generation_config.max_new_tokens
        self._max_new_tokens = max_new_tokens or own_limit or self.context
        self.sampling = Sampling(**model_sampling(self._target) | dict(sampling or {}))
        self._check_defaults()

    def requests(self, body: Body) -> list[Request]:
        """One engine request for each choice."""
        try:
            return self._requests(body)
        except SpecloopError as error:
            raise Refusal(400, str(error)) from None

    def rows(self, body: Body, requests: Sequence[Request]) -> Iterator[dict[str, Any]]:
        """The rows for `serve.record`. A chat that does not end with a user message is kept as token ids."""
        for request in requests[:: body.repeats]:
            limit = {"max_new_tokens": request.limit - len(request.prompt_ids)}
            if isinstance(body, Chat) and body.messages[-1].get("role") == "user":
                yield {"messages": self._messages(body), "template_kwargs": self.template_kwargs(body)} | limit
            else:
                yield {"input_ids": request.prompt_ids} | limit

    def template_kwargs(self, body: Body) -> dict[str, Any]:
        """The server's, then the request's; and today's date, if the template asks for it."""
        if not isinstance(body, Chat):
            return {}
        kwargs = self._template_kwargs | body.template_kwargs
        if DATE_KEY not in kwargs and self._template(kwargs).date:
            kwargs[DATE_KEY] = date.today().isoformat()
        return kwargs

    def _check_defaults(self) -> None:
        if self.sampling.logprobs is not None:
            raise SpecloopError("the server does not apply sampling.logprobs: each request asks for its own")
        self._verifier.check_sampling(self.sampling)
        # This also leaves the tokenizer in the state that later calls need, so no thread changes it under another.
        # The request is kept, since it holds the default guide compiled.
        self._first_request, findings = make_requests(self._target, ["a"], 1, self.sampling)
        for message in finding_messages(findings):
            log.warning(message)
        with suppress(SpecloopError):  # the first guide reads the vocabulary, and no other thread runs meanwhile
            make_requests(self._target, ["a"], 1, Sampling(regex="a"))
        if self._system is None and not self._template_kwargs:
            return
        try:
            chat = Chat(messages=[{"role": "user", "content": "Hello."}])
            make_requests(self._target, [self._messages(chat)], 1, None, self._template_kwargs)
            self._require_read(self._messages(chat), self._template_kwargs)
        except SpecloopError as error:
            raise SpecloopError(f"data.system and data.template_kwargs cannot be applied: {error}") from error

    def _requests(self, body: Body) -> list[Request]:
        sampling, prompts, kwargs = body.sampling(vars(self.sampling)), body.prompts, self.template_kwargs(body)
        self._verifier.check_sampling(sampling)
        if isinstance(body, Chat):
            if len(body.messages) > self.context:
                raise _too_long(f"{len(body.messages)} messages pass the limit of {self.context} tokens")
            prompts = [self._messages(body)]
        streams, requests = Streams(), []
        for request in make_requests(self._target, prompts, 1, sampling, kwargs)[0]:
            limit = self._length_limit(len(request.prompt_ids), body.limit)
            if body.limit is None and body.top_count is not None:  # a default must not pass the limit on logprobs
                each = MAX_LOGPROBS // (len(prompts) * body.repeats * (body.top_count + 1))
                unscored = 0 if body.scores_prompt else len(request.prompt_ids)
                limit = min(limit, max(unscored + each, len(request.prompt_ids) + 1))
            for _ in range(body.repeats):
                requests.append(replace(request, limit=limit, stream=streams.next(sampling.seed, request.prompt_ids)))
        if isinstance(body, Chat):
            self._require_read(prompts[0], kwargs)
        if (count := _logprob_count(body, requests)) > MAX_LOGPROBS:
            message = f"it asks for up to {count} logprobs, and the limit is {MAX_LOGPROBS}; lower max_tokens"
            raise Refusal(400, message, param="logprobs")
        salt = self._cache_salt(body, choices=len(requests))
        return [replace(request, cache_salt=salt) for request in requests]

    def _cache_salt(self, body: Body, *, choices: int) -> str | None:
        """A cache hit shows in `usage` and in the TTFT, so a client could guess another's prompt token by token."""
        if body.cache_salt is not None:
            return body.cache_salt
        if self._shares_prefix_cache:
            return ""
        return secrets.token_hex() if choices > 1 else None

    def _length_limit(self, length: int, asked: int | None) -> int:
        least = 1 if asked is None else asked
        if length + least > self.context:
            raise _too_long(f"{length} prompt tokens and {least} new ones pass the limit of {self.context}")
        return min(length + (self._max_new_tokens if asked is None else asked), self.context)

    def _messages(self, chat: Chat) -> list[Message]:
        if self._system is None or any(each.get("role") in ("system", "developer") for each in chat.messages):
            return chat.messages
        return [{"role": "system", "content": self._system}, *chat.messages]

    def _template(self, kwargs: Mapping[str, Any]) -> ChatTemplate:
        tokenizer = self._target.tokenizer
        if tokenizer is None or not tokenizer.chat_template:
            raise SpecloopError(f"{self._target.name} has no chat template; use /v1/completions")
        return ChatTemplate(tokenizer, kwargs, self._target.name)

    def _require_read(self, messages: Sequence[Message], kwargs: Mapping[str, Any]) -> None:
        """Refuse a chat of which the model would not see all."""
        template, messages = self._template(kwargs), [to_message(each, any_role=True) for each in messages]
        ignored = [kind for kind in template.dropped(messages) if kind not in _MAY_BE_DROPPED]
        ignored += template.unread_kwargs()
        for name, others in _OTHER_VALUES.items():
            if not ignored and kwargs.get(name) and self._changes_nothing(messages, kwargs, name, others):
                ignored = [name]
        if ignored:
            raise SpecloopError(f"the chat template of {self._target.name} ignores {' and '.join(ignored)}")

    def _changes_nothing(
        self, messages: Sequence[Message], kwargs: Mapping[str, Any], name: str, others: Sequence[Any]
    ) -> bool:
        """Whether a variable has no effect on the template. A template that refuses a value does use the variable."""
        with suppress(SpecloopError):
            asked = self._template(kwargs).render(messages, asking=True)
            templates = (self._template({**kwargs, name: value}) for value in others)
            return all(template.render(messages, asking=True) == asked for template in templates)
        return False


def _logprob_count(body: Body, requests: Sequence[Request]) -> int:
    if body.top_count is None:
        return 0
    tokens = sum(request.limit for request in requests)
    if not body.scores_prompt:
        tokens -= sum(len(request.prompt_ids) for request in requests)
    return tokens * (body.top_count + 1)


def _too_long(message: str) -> Refusal:
    return Refusal(400, message, code="context_length_exceeded")
