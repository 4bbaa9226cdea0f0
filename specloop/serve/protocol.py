"""OpenAI's requests and errors. No field is ever read as a path or as code."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from specloop.core.sampling import Sampling

Count = Annotated[int, Field(ge=1)]
_SAMPLING = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "stop")
# Fields that change no answer, and the values of others at which they ask for nothing.
_IGNORED = {"user", "metadata", "store", "service_tier", "parallel_tool_calls", "safety_identifier", "prompt_cache_key"}
_NEUTRAL: dict[str, list[Any]] = {
    **{key: [True] for key in ("add_generation_prompt", "skip_special_tokens")},
    **{key: [False] for key in ("echo", "use_beam_search", "continue_final_message")},
    "best_of": [1],
    "tool_choice": ["auto", "none"],
    "modalities": [["text"]],
}


class Refusal(Exception):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Schema(BaseModel):
    body: dict[str, Any] = Field(alias="schema")


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs json_schema.schema")
        return self


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """What both routes take."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=64)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    response_format: _Format | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @model_validator(mode="after")
    def _asks_for_nothing_else(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            if key not in _IGNORED and value not in (None, "", [], {}, *_NEUTRAL.get(key, ())):
                raise ValueError(f"{key} is not supported")
        if any(len(stop) > 1000 for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ())):
            raise ValueError("a stop string has at most 1000 characters")
        return self

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def limit(self) -> int | None:
        return self.max_tokens

    @property
    def top_count(self) -> int | None:
        raise NotImplementedError

    @property
    def template_kwargs(self) -> dict[str, Any]:
        return {}

    def sampling(self, defaults: dict[str, Any]) -> Sampling:
        given: dict[str, Any] = {
            key: value for key in (*_SAMPLING, "ignore_eos") if (value := getattr(self, key)) is not None
        }
        given |= {} if self.top_k is None else {"top_k": max(self.top_k, 0)}
        if (form := self.response_format) and form.type != "text":
            schema = form.json_schema.body if form.json_schema else {"type": "object"}
            given |= {"json_schema": schema, "regex": None, "grammar": None}
        seed = None if self.seed is None else self.seed % 2**64
        given |= {"seed": seed, "logprobs": self.top_count}
        return Sampling(**defaults | given).seeded()


class Completion(Body):
    prompt: Annotated[str | list[str] | list[StrictInt] | list[list[StrictInt]], Field(min_length=1)]
    logprobs: Annotated[int, Field(ge=0)] | None = None
    echo: bool | None = None

    @model_validator(mode="after")
    def _scores_no_prompt(self) -> Self:
        if self.echo and self.logprobs is not None:
            raise ValueError("echo with logprobs is not supported: a prompt's own tokens are not scored")
        return self

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt

    @property
    def top_count(self) -> int | None:
        return self.logprobs


class Chat(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0)] | None = None
    tools: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def top_count(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def template_kwargs(self) -> dict[str, Any]:
        named = {key: value for key in ("tools", "reasoning_effort") if (value := getattr(self, key))}
        if (self.model_extra or {}).get("tool_choice") == "none":
            named.pop("tools", None)
        return named | (self.chat_template_kwargs or {})
