"""A row's own sampling settings, in the spellings of OpenAI, vLLM and transformers. Each is applied or refused."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from specloop.data.fields import as_fields, as_object, as_text, filled, parsed
from specloop.errors import SpecloopError, require_flag, require_int

GUIDES = ("json_schema", "regex", "grammar")

_GROUPS = ("sampling_params", "sampling", "generation_config", "generation_kwargs", "extra_body")
_LIMITS = ("max_new_tokens", "max_completion_tokens", "max_tokens", "output_len", "output_tokens")
_REALS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_SCALARS = (*_REALS, "top_k", "seed", "ignore_eos", "do_sample", "logprobs", "top_logprobs")
_SPELLINGS = {
    "stop_strings": "stop",
    "stop_sequences": "stop",
    "repeat_penalty": "repetition_penalty",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
}
# What specloop cannot apply, and the values at which each does nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("min_tokens", "min_new_tokens", "no_repeat_ngram_size", "mirostat"), (0,)),
    **dict.fromkeys(("n", "best_of", "num_return_sequences", "num_beams", "typical_p"), (1,)),
    **dict.fromkeys(("use_beam_search", "continue_final_message", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("logit_bias", "stop_token_ids", "allowed_token_ids", "suppress_tokens"), ({}, [])),
    **dict.fromkeys(("bad_words", "bad_words_ids", "guided_choice", "structured_outputs"), ({}, [])),
    **dict.fromkeys(("truncate_prompt_tokens", "chat_template"), ()),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("auto",)),
}
_KNOWN = {*_LIMITS, *_SCALARS, *_SPELLINGS, *_UNSUPPORTED, *GUIDES, "stop", "response_format", "guide_after"}
# Data sets use these names for data too, such as a seed text or a stored answer's tokens.
_SETTINGS_IF_NUMBERS = ("seed", "n", "logprobs", "top_logprobs", "output_tokens")


def row_settings(fields: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
    """Fields of `Sampling`, which checks their values; and the row's limit on new tokens."""
    given = _given(fields)
    for name in given.keys() & _UNSUPPORTED.keys():
        if _scalar(given[name]) not in _UNSUPPORTED[name]:
            remedy = "set ignore_eos for answers of a fixed length" if name.startswith("min_") else "remove the field"
            raise SpecloopError(f"{name}={reprlib.repr(given[name])} cannot be applied; {remedy}")
    settings = _scalars(given) | _guide(given)
    if "stop" in given:
        stop = parsed(given["stop"])
        settings["stop"] = tuple(stop) if isinstance(stop, list | tuple) else (given["stop"],)
    if "guide_after" in given:
        settings["guide_after"] = given["guide_after"]
    return settings, _limit(given)


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """The settings beside the prompt and in groups such as `sampling_params`, each under one name."""
    pairs = [
        (name, value)
        for name, value in _present(fields).items()
        if name in _KNOWN and (name not in _SETTINGS_IF_NUMBERS or isinstance(_scalar(value), int | float))
    ]
    for group in filled(fields, *_GROUPS):
        inner = _present(as_fields(as_object(fields[group], group), group))
        if unknown := [name for name in inner if name not in _KNOWN]:
            raise SpecloopError(f"{group}.{unknown[0]} cannot be applied; remove the field")
        pairs += inner.items()
    given: dict[str, Any] = {}
    for spelling, value in pairs:
        name = _SPELLINGS.get(spelling, spelling)
        if given.setdefault(name, value) != value:
            raise SpecloopError(f"{name} is set twice, to {reprlib.repr(given[name])} and {reprlib.repr(value)}")
    return given


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """Without blank cells. A line break is a common stop string, and no blank."""
    names = filled(fields, *fields)
    names += [name for name in fields if name.startswith("stop") and isinstance(fields[name], str) and fields[name]]
    return {name: fields[name] for name in names}


def _scalar(value: Any) -> Any:
    """A table's cell is text, a spreadsheet writes TRUE, and pandas writes 7 as 7.0."""
    if isinstance(value, str):
        value = parsed(value.lower())
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _scalars(given: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: _scalar(given[name]) for name in _SCALARS if name in given}
    for name in _REALS:  # stored rollouts are named by these, and 1 is not spelt as 1.0
        if type(settings.get(name)) is int and abs(settings[name]) < 2**53:
            settings[name] = float(settings[name])
    if settings.get("top_k") == -1:  # vLLM's "off"
        settings["top_k"] = 0
    if "do_sample" in settings:
        require_flag("do_sample", samples := settings.pop("do_sample"))
        settings["temperature"] = settings.get("temperature", 1.0) if samples else 0.0
    count = settings.pop("top_logprobs", 0)
    if isinstance(settings.get("logprobs"), bool):  # a chat request's
        settings["logprobs"] = count if settings["logprobs"] else None
    elif count:
        settings["logprobs"] = count
    return settings


def _guide(given: Mapping[str, Any]) -> dict[str, Any]:
    """A row's guide takes the place of the run's, whatever its kind. It never names a file."""
    guides = {name: as_text(given[name], name) for name in ("regex", "grammar") if name in given}
    if "grammar" in guides and (":" not in guides["grammar"] or guides["grammar"].endswith((".lark", ".gbnf"))):
        raise SpecloopError("a row's grammar must be Lark or GBNF text")
    schemas = [given["json_schema"]] if "json_schema" in given else []
    if "response_format" in given:
        schemas += _schemas_of(as_object(given["response_format"], "response_format"))
    elif not guides and not schemas:
        return {}
    if len(guides) + len(schemas) > 1:
        raise SpecloopError(f"a row takes at most one of response_format, {', '.join(GUIDES)}")
    for schema in schemas:
        guides["json_schema"] = json.dumps(as_object(schema, "a JSON schema"), default=repr)
    return dict.fromkeys(GUIDES) | guides


def _schemas_of(form: Mapping[str, Any]) -> list[Any]:
    kind = form.get("type")
    if kind == "text":
        return []
    if kind == "json_object":
        return [form.get("schema") or {"type": "object"}]
    if kind == "json_schema":
        return [as_object(form.get("json_schema", form), "response_format.json_schema").get("schema")]
    raise SpecloopError(f"response_format.type must be text, json_object or json_schema, not {reprlib.repr(kind)}")


def _limit(given: Mapping[str, Any]) -> int | None:
    for name in _LIMITS:
        if name in given:
            require_int(name, limit := _scalar(given[name]), 1)
            return int(limit)
    return None
