"""From one row, in any of the common layouts, to a `Prompt`."""

import json
import reprlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from specloop.data.files import field_name
from specloop.errors import SpecloopError

MAX_CHARACTERS = 10_000_000

_LIST_FIELDS = ("messages", "conversations", "conversation", "turns")
_TEXT_FIELDS = ("instruction", "prompt", "question", "problem", "query")
PROMPT_FIELDS = (*_LIST_FIELDS, *_TEXT_FIELDS, "text")

# Beside a question, these usually hold the rest of it. Only for an instruction's input is there a way to join them.
_INPUT_FIELDS = ("input", "context")
_COMPANION_FIELDS = ("passage", "choices", "options")
_REPLY_FIELDS = ("output", "response", "completion", "answer")
_ID_FIELDS = ("id", "question_id", "task_id", "uid")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
}

Message = dict[str, str]


@dataclass(frozen=True)
class Prompt:
    """One request, or several that follow each other in one conversation."""

    id: str | int
    """The row's own id, else its 0-based index."""
    category: str
    turns: tuple[str, ...]
    """User turns, which the model answers one after another."""
    context: tuple[dict[str, str], ...] = field(default=(), hash=False)
    """The role/content messages that come before the first turn."""
    chat: bool = True
    """False for text to be continued without a chat template."""
    source: str = field(default="", compare=False)
    """Where the row starts, as "file:line"."""
    reply: str | None = field(default=None, compare=False)
    """The row's own answer to its last turn, if it has one as text. Only training on given answers reads it."""


def to_prompt(row: Any, *, index: int, source: str, column: str | None, chat: bool | None) -> Prompt:
    """Read a row: an object, a bare string or a bare list of messages. Errors start with `source`."""
    try:
        if isinstance(row, str | list):
            row = {"prompt": row}
        fields = _fields(row, "a row")
        name = _prompt_field(fields, column)
        context, turns = _conversation(fields, name)
        if sum(map(len, turns)) + sum(len(message["content"]) for message in context) > MAX_CHARACTERS:
            raise SpecloopError(f"the prompt is over the limit of {MAX_CHARACTERS:,} characters")
        if chat is None:
            chat = bool(context) or not _filled(fields, "entry_point")  # The mark of HumanEval's code to continue.
        if context and not chat:
            raise SpecloopError("a system prompt or earlier messages need the chat template; leave data.chat unset")
        row_id = _label(fields, _ID_FIELDS, index)
        category = str(_label(fields, ("category",), "all")).strip()
        return Prompt(row_id, category, tuple(turns), tuple(context), chat, source, _reply(fields, name))
    except SpecloopError as error:
        raise SpecloopError(f"{source}: {error}") from None


def _prompt_field(fields: dict[str, Any], column: str | None) -> str:
    if column is not None:
        if field_name(column) not in fields:
            raise SpecloopError(f"no column {column!r}; the columns are {list(fields)}")
        return field_name(column)
    # `text` comes last: beside an instruction or messages, it is the same row already rendered, answer included.
    present = [name for name in _LIST_FIELDS + _TEXT_FIELDS if name in fields]
    if not present and "text" not in fields:
        raise SpecloopError(f"no prompt field among {list(fields)}; set data.column to the one that holds it")
    names = _filled(fields, *_LIST_FIELDS) or _filled(fields, *present) or present[:1] or ["text"]
    if names[0] == "instruction":
        names += _filled(fields, *_COMPANION_FIELDS)
    elif names[0] not in _LIST_FIELDS:
        names += [name for name in _filled(fields, *_COMPANION_FIELDS, *_INPUT_FIELDS, "text") if name not in names]
    if len(names) > 1:
        raise SpecloopError(f"the prompt could be in any of {names}; set data.column to one, or join them in the file")
    return names[0]


def _conversation(fields: dict[str, Any], name: str) -> tuple[list[Message], list[str]]:
    """The context and the turns, given the field that holds the prompt."""
    if _filled(fields, "tools") and fields["tools"] != "[]":
        raise SpecloopError("rows with tools are not supported")
    context = [
        {"role": "system", "content": _text(fields[key], key)}
        for key in _filled(fields, "system", "system_prompt")
        if key != name
    ]
    if name != "history" and _filled(fields, "history"):
        context += _history(_list(fields["history"], "history"))

    if not _filled(fields, name):
        raise SpecloopError(f"empty prompt in {name!r}")
    if name == "instruction":
        return context, ["\n\n".join([_text(fields[name], name), *_instruction_inputs(fields)])]
    if name not in _LIST_FIELDS and not isinstance(fields[name], list):
        return context, [_text(fields[name], name)]
    items = _list(fields[name], name)
    if items and isinstance(items[0], str):
        return context, [_text(item, f"turn {number}") for number, item in enumerate(items, 1)]

    messages = [_fields(item, "a message") for item in items]
    roles = [_role(message) for message in messages]
    if "user" not in roles:
        raise SpecloopError(f"no user message in {name!r}")
    last = max(index for index, role in enumerate(roles) if role == "user")
    if "system" in roles[last:]:
        raise SpecloopError("a system message follows the last user message; move it before")
    context += [{"role": roles[index], "content": _content(messages[index])} for index in range(last)]
    return context, [_text(_content(messages[last]), "the last user message")]


def _reply(fields: dict[str, Any], name: str) -> str | None:
    """What cannot be read is no reply: a row that serves as a prompt must not fail for it."""
    with suppress(SpecloopError):
        if name in _LIST_FIELDS or isinstance(fields[name], list):
            messages = [_fields(item, "a message") for item in _list(fields[name], name)]
            last = max(index for index, message in enumerate(messages) if _role(message) == "user")
            if replies := list(map(_content, messages[last + 1 :])):
                return _text("\n\n".join(replies), "the reply")
    with suppress(SpecloopError):
        instances = _list(fields["instances"], "instances") if _filled(fields, "instances") else []
        for holder in [fields, *(_fields(instance, "an instance") for instance in instances)]:
            for key in _filled(holder, *(key for key in _REPLY_FIELDS if key != name)):
                return _text(holder[key], key)
    return None


def _instruction_inputs(fields: dict[str, Any]) -> list[str]:
    """What an instruction applies to: Alpaca's `input`, Dolly's `context` or Self-Instruct's nested `input`."""
    holders = [fields]
    if _filled(fields, "instances"):
        instances = _list(fields["instances"], "instances")
        if len(instances) > 1:
            raise SpecloopError(f"{len(instances)} instances in one row; give each a row of its own")
        holders += [_fields(instance, "an instance") for instance in instances]
    return [_text(holder[key], key) for holder in holders for key in _filled(holder, *_INPUT_FIELDS)]


def _history(pairs: list[Any]) -> list[Message]:
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise SpecloopError("history must be a list of [request, reply] pairs")
    return [
        {"role": role, "content": _text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _role(message: dict[str, Any]) -> str:
    role = message.get("role") or message.get("from")
    if not isinstance(role, str) or field_name(role) not in _ROLES:
        raise SpecloopError(f"a message's role must be system, user or assistant, not {reprlib.repr(role)}")
    return _ROLES[field_name(role)]


def _content(message: dict[str, Any]) -> str:
    if _filled(message, "tool_calls", "function_call"):
        raise SpecloopError("messages with tool calls are not supported")
    content = message.get("content", message.get("value"))
    if not isinstance(content, list):
        return _text(content, "a message's content", may_be_empty=True)
    parts = [_fields(part, "a content part") for part in content]
    if others := [part.get("type") for part in parts if part.get("text") is None]:
        raise SpecloopError(f"only text content is supported, not a part of type {reprlib.repr(others[0])}")
    return "\n".join(_text(part["text"], "a content part", may_be_empty=True) for part in parts)


def _label(fields: dict[str, Any], names: tuple[str, ...], default: str | int) -> str | int:
    for name in _filled(fields, *names):
        value = fields[name]
        if type(value) is int or (isinstance(value, float) and value.is_integer()):  # pandas writes 7 as 7.0.
            return int(value)
        return _text(value, name)
    return default


def _filled(fields: dict[str, Any], *names: str) -> list[str]:
    """Those of `names` that hold something: tables spell a missing field as null or as an empty cell."""
    values = ((name, fields.get(name)) for name in names)
    return [name for name, value in values if (value.strip() if isinstance(value, str) else value not in (None, []))]


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SpecloopError(f"{what} must be an object, not {reprlib.repr(value)}")
    fields = {field_name(key): item for key, item in value.items()}
    if len(fields) < len(value):
        raise SpecloopError(f"two of the fields {list(value)} differ only in letter case or spacing")
    return fields


def _list(value: Any, what: str) -> list[Any]:
    try:
        # A table's cell holds a list as JSON.
        if isinstance(items := json.loads(value) if isinstance(value, str) else value, list):
            return items
    except (ValueError, RecursionError):
        pass
    raise SpecloopError(f"{what} must be a JSON list, not {reprlib.repr(value)}")


def _text(value: Any, what: str, *, may_be_empty: bool = False) -> str:
    if not isinstance(value, str):
        raise SpecloopError(f"{what} must be text, not {reprlib.repr(value)}")
    if not (may_be_empty or value.strip()):
        raise SpecloopError(f"{what} is empty")
    try:
        value.encode()
    except UnicodeEncodeError as error:  # Tokenizers reject these, without saying which prompt it was.
        raise SpecloopError(f"{what} holds half of a surrogate pair, {value[error.start]!a}") from None
    return value
