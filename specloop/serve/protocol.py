"""OpenAI's requests and errors. No field is ever read as a path or as code."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from specloop.core.sampling import MOST_LOGPROBS, Sampling

MAX_DEPTH = 100
MAX_MESSAGES = 50_000
MAX_TOOLS = 256
MAX_VARIABLES = 64  # of chat_template_kwargs; also the length of each name
MAX_SALT = 256  # characters
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 2000  # of all the stop strings, which each step searches for
MAX_LOGPROBS = 1_000_000  # in one reply
_LONGEST_ERROR = 2000
_GREEDY_BELOW = 1e-6  # a temperature or a top_p that leaves only the likeliest token

Count = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
TopCount = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
_SAMPLING = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
# Fields that change no answer, and the values of others at which they ask for nothing.
_IGNORED = {"user", "metadata", "store", "service_tier", "parallel_tool_calls", "safety_identifier", "prompt_cache_key"}
_NEUTRAL: dict[str, list[Any]] = {
    **{key: [True] for key in ("add_generation_prompt", "skip_special_tokens", "spaces_between_special_tokens")},
    **{key: [False] for key in ("echo", "use_beam_search", "continue_final_message", "include_stop_str_in_output")},
    **{key: [False] for key in ("early_stopping", "return_token_ids", "return_tokens_as_token_ids")},
    **{key: [0] for key in ("min_tokens", "priority", "no_repeat_ngram_size")},
    **{key: [1] for key in ("best_of", "length_penalty", "typical_p")},
    "tool_choice": ["auto", "none"],
    "modalities": [["text"]],
}


class Refusal(Exception):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        message = message[:_LONGEST_ERROR]  # it may quote the request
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
    continuous_usage_stats: bool | None = None


class Body(BaseModel):
    """The request fields that completions and chat completions share."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    seed: int | None = None
    stop: Annotated[list[str], Field(max_length=MAX_STOPS)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool | None = None
    response_format: _Format | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=MAX_SALT)] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _asks_for_nothing_else(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            if key not in _IGNORED and value not in (None, "", [], {}, *_NEUTRAL.get(key, ())):
                raise ValueError(f"{key} is not supported")
        if sum(map(len, self.stop or ())) > MAX_STOP_CHARACTERS:
            raise ValueError(f"the stop strings have at most {MAX_STOP_CHARACTERS} characters together")
        if self.limit == 0 and not (isinstance(self, Completion) and self.echo):
            raise ValueError("max_tokens must be at least 1, except with echo")
        return self

    @property
    def repeats(self) -> int:
        """The number of choices for each prompt."""
        return self.n or 1

    @property
    def scores_prompt(self) -> bool:
        return False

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
        if stops := [stop for stop in self.stop or () if stop]:
            given["stop"] = stops
        if self.seed is not None:
            given["seed"] = self.seed % 2**64
        if min(given.get("temperature", 1), given.get("top_p", 1)) < _GREEDY_BELOW:
            given |= {"temperature": 0.0, "top_p": 1.0}
        given["logprobs"] = self.top_count
        return Sampling(**defaults | given).seeded()


class Completion(Body):
    prompt: Any
    logprobs: TopCount | None = None
    echo: bool | None = None

    @field_validator("prompt")
    @classmethod
    def _is_text_or_tokens(cls, prompt: Any) -> Any:
        """A union of types would build an error for each item of a long list, under each type that it is not."""
        if isinstance(prompt, str) or _is_list_of(prompt, str) or _is_list_of(prompt, int):
            return prompt
        if _is_list_of(prompt, list) and all(_is_list_of(each, int) for each in prompt):
            return prompt
        raise ValueError("it must be text, token ids, or a list of either")

    @property
    def scores_prompt(self) -> bool:
        return bool(self.echo) and self.logprobs is not None

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt

    @property
    def top_count(self) -> int | None:
        return self.logprobs


class Chat(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] | None = None
    reasoning_effort: Annotated[str, Field(max_length=64)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _can_be_applied(self) -> Self:
        names = self.chat_template_kwargs or {}
        if len(names) > MAX_VARIABLES or any(len(name) > MAX_VARIABLES for name in names):
            raise ValueError(f"chat_template_kwargs has at most {MAX_VARIABLES} names, of as many characters")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        return self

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


def read_body(data: bytes, kind: type[Body]) -> tuple[Body, int]:
    """The checked body, and the number of JSON values in it."""
    try:
        parsed = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"the request must be JSON of at most {MAX_DEPTH} levels: {error}") from None
    values = _count_values(parsed)
    try:
        return kind.model_validate(parsed), values
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise Refusal(400, f"{param or 'the request'}: {first['msg']}", param=param) from None


def _count_values(parsed: Any) -> int:
    """Count JSON values level by level, and refuse nesting that could overflow a later reader's stack."""
    level, count = [parsed], 0
    for _ in range(MAX_DEPTH + 1):
        count += len(level)
        containers = [value for value in level if isinstance(value, list | dict)]
        if not containers:
            return count
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise Refusal(400, f"the request must be JSON of at most {MAX_DEPTH} levels")


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {kind}
