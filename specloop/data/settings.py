"""A row's own sampling settings, in the spellings of the common engines. Each is applied or refused."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from specloop.data.fields import as_fields, as_object, as_text, field_name, filled, parsed
from specloop.data.setting_names import SPELLINGS, UNSUPPORTED, WITHOUT_EFFECT
from specloop.errors import SpecloopError, require_flag, require_int, require_number

GUIDES = ("json_schema", "regex", "grammar")
IF_DATA = "if the file's columns are data and not settings, set data.row_settings=false"

_GROUPS = ("sampling_params", "sampling", "generation_config", "generation_kwargs", "gen_kwargs", "extra_body")
_GROUPS_OR_DATA = ("options", "parameters")
_LIMITS = ("max_new_tokens", "max_completion_tokens", "max_tokens", "output_len", "output_tokens")
_REALS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_SCALARS = (*_REALS, "top_k", "seed", "ignore_eos", "do_sample", "logprobs", "top_logprobs")
_KNOWN = {*_LIMITS, *_SCALARS, *SPELLINGS, *UNSUPPORTED, *GUIDES, "stop", "response_format", "format", "guide_after"}
# Data sets use these names for data too, such as a seed text or a stored answer's tokens. The value's type decides.
_SETTING_TYPES: dict[str, Any] = {
    **dict.fromkeys(("seed", "n", "logprobs", "top_logprobs", "output_tokens", "prompt_logprobs"), int | float),
    **dict.fromkeys(("max_length", "min_length", "max_time"), int | float),
    **dict.fromkeys(("echo", "raw", "think"), bool),
    **dict.fromkeys(("reasoning", "text"), Mapping),
}
# The largest size that the engines' APIs take. Beside the prompt, a larger value is data, such as the weather.
_LARGEST_REAL = 2


def row_settings(fields: dict[str, Any], *, may_be_data: bool = False) -> tuple[dict[str, Any], int | None]:
    """Fields of `Sampling`, which checks their values; and the row's limit on new tokens.

    `may_be_data` refuses a guide beside the prompt: in a data set of regexes or schemas, that column is the answer.
    """
    try:
        settings, limit = _read(_given(fields))
        _require_usual_reals(fields)
        for name in filled(fields, *GUIDES, "ebnf", "format") if may_be_data else ():
            if _is_setting(name, fields[name]):
                raise SpecloopError(f"the column {name!r} guides the output only with data.row_settings=true")
    except SpecloopError as error:
        raise SpecloopError(f"{error}; {IF_DATA}") from None
    return settings, limit


def is_group(value: Any) -> bool:
    """Whether a field holds settings, as Ollama's `options` does. A question's options may be lettered up to N."""
    inner = parsed(value)
    names = {field_name(str(name)) for name in inner} if isinstance(inner, Mapping) else set()
    return bool(names & (_KNOWN | WITHOUT_EFFECT) - {"n", "text", "format"})


def _read(given: Mapping[str, Any]) -> tuple[dict[str, Any], int | None]:
    for name, value in given.items():
        if name in UNSUPPORTED and _scalar(value) not in UNSUPPORTED[name]:
            remedy = "set ignore_eos for answers of a fixed length" if name.startswith("min_") else "remove the field"
            raise SpecloopError(f"{name}={reprlib.repr(value)} cannot be applied; {remedy}")
    settings = _scalars(given) | _guide(given)
    if "stop" in given:
        stop = parsed(given["stop"])
        settings["stop"] = tuple(stop) if isinstance(stop, list | tuple) else (given["stop"],)
    if "guide_after" in given:
        settings["guide_after"] = given["guide_after"]
    return settings, _limit(given)


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """The settings beside the prompt and in groups such as `sampling_params`, each under one name."""
    pairs = [(name, value) for name, value in _present(fields).items() if _is_setting(name, value)]
    for group in filled(fields, *_GROUPS) + [name for name in _GROUPS_OR_DATA if is_group(fields.get(name))]:
        inner = _present(as_fields(as_object(fields[group], group), group))
        if unknown := [name for name in inner if name not in _KNOWN | WITHOUT_EFFECT]:
            raise SpecloopError(f"{group}.{unknown[0]} cannot be applied; remove the field")
        if group in _GROUPS_OR_DATA:
            _require_usual_reals(inner)
        pairs += inner.items()
    given: dict[str, Any] = {}
    for spelling, value in pairs:
        name = SPELLINGS.get(spelling, spelling)
        if name in _LIMITS:
            require_int(spelling, _scalar(value), 1)
        if given.setdefault(name, value) != value:
            raise SpecloopError(f"{name} is set twice, to {reprlib.repr(given[name])} and {reprlib.repr(value)}")
    return given


def _require_usual_reals(fields: dict[str, Any]) -> None:
    for name in filled(fields, *_REALS, "repeat_penalty"):
        least = -_LARGEST_REAL if name in ("presence_penalty", "frequency_penalty") else 0
        expected = f"from {least} to {_LARGEST_REAL}, unless it stands in sampling_params"
        require_number(f"a row's {name}", _scalar(fields[name]), least, _LARGEST_REAL, expected)


def _is_setting(name: str, value: Any) -> bool:
    """Whether a field beside the prompt is a setting rather than data."""
    if name == "format":
        schema = parsed(value)
        return schema == "json" or (isinstance(schema, Mapping) and "type" in schema)
    if name == "verbosity":
        return isinstance(value, str) and value in ("low", "medium", "high")
    if name == "template":  # Ollama's are Go templates
        return isinstance(value, str) and ".Prompt" in value
    return name in _KNOWN and isinstance(_scalar(value), _SETTING_TYPES.get(name, object))


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that are not blank. A line break is a common stop string, so it does not count as blank."""
    names = filled(fields, *fields)
    stops = [name for name in fields if name.startswith("stop") or name == "until"]
    names += [name for name in stops if isinstance(fields[name], str) and fields[name]]
    return {name: fields[name] for name in names}


def _scalar(value: Any) -> Any:
    """Parse a cell's value. A table's cell is text, a spreadsheet writes TRUE, and pandas writes 7 as 7.0."""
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
    if "format" in given:  # Ollama's
        schemas.append({"type": "object"} if given["format"] == "json" else given["format"])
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
    return next((int(_scalar(given[name])) for name in _LIMITS if name in given), None)
