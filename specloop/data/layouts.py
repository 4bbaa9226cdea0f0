"""From one row, in any of the common layouts, to a `Prompt`."""

import reprlib
from contextlib import suppress
from typing import Any

from specloop.data import limits
from specloop.data.fields import as_fields, as_list, as_text, field_name, filled
from specloop.data.prompt import Prompt
from specloop.errors import SpecloopError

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


def to_prompt(row: Any, *, index: int, source: str, column: str | None, chat: bool | None) -> Prompt:
    """Read a row: an object, a bare string or a bare list of messages. Errors start with `source`."""
    try:
        if isinstance(row, str | list):
            row = {"prompt": row}
        fields = as_fields(row, "a row")
        name = _prompt_field(fields, column)
        context, turns = _conversation(fields, name)
        if sum(map(len, turns)) + sum(len(message["content"]) for message in context) > limits.MAX_PROMPT_CHARACTERS:
            raise SpecloopError(f"the prompt is over the limit of {limits.MAX_PROMPT_CHARACTERS:,} characters")
        if chat is None:
            chat = bool(context) or not filled(fields, "entry_point")  # The mark of HumanEval's code to continue.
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
    names = filled(fields, *_LIST_FIELDS) or filled(fields, *present) or present[:1] or ["text"]
    if names[0] == "instruction":
        names += filled(fields, *_COMPANION_FIELDS)
    elif names[0] not in _LIST_FIELDS:
        names += [name for name in filled(fields, *_COMPANION_FIELDS, *_INPUT_FIELDS, "text") if name not in names]
    if len(names) > 1:
        raise SpecloopError(f"the prompt could be in any of {names}; set data.column to one, or join them in the file")
    return names[0]


def _conversation(fields: dict[str, Any], name: str) -> tuple[list[Message], list[str]]:
    """The context and the turns, given the field that holds the prompt."""
    if filled(fields, "tools") and fields["tools"] != "[]":
        raise SpecloopError("rows with tools are not supported")
    context = [
        {"role": "system", "content": as_text(fields[key], key)}
        for key in filled(fields, "system", "system_prompt")
        if key != name
    ]
    if name != "history" and filled(fields, "history"):
        context += _history(as_list(fields["history"], "history"))

    if not filled(fields, name):
        raise SpecloopError(f"empty prompt in {name!r}")
    if name == "instruction":
        return context, ["\n\n".join([as_text(fields[name], name), *_instruction_inputs(fields)])]
    if name not in _LIST_FIELDS and not isinstance(fields[name], list):
        return context, [as_text(fields[name], name)]
    items = as_list(fields[name], name)
    if items and isinstance(items[0], str):
        return context, [as_text(item, f"turn {number}") for number, item in enumerate(items, 1)]

    messages = [as_fields(item, "a message") for item in items]
    roles = [_role(message) for message in messages]
    if "user" not in roles:
        raise SpecloopError(f"no user message in {name!r}")
    last = max(index for index, role in enumerate(roles) if role == "user")
    if "system" in roles[last:]:
        raise SpecloopError("a system message follows the last user message; move it before")
    context += [{"role": roles[index], "content": _content(messages[index])} for index in range(last)]
    return context, [as_text(_content(messages[last]), "the last user message")]


def _reply(fields: dict[str, Any], name: str) -> str | None:
    """What cannot be read is no reply: a row that serves as a prompt must not fail for it."""
    with suppress(SpecloopError):
        if name in _LIST_FIELDS or isinstance(fields[name], list):
            messages = [as_fields(item, "a message") for item in as_list(fields[name], name)]
            last = max(index for index, message in enumerate(messages) if _role(message) == "user")
            if replies := list(map(_content, messages[last + 1 :])):
                return as_text("\n\n".join(replies), "the reply")
    with suppress(SpecloopError):
        instances = as_list(fields["instances"], "instances") if filled(fields, "instances") else []
        for holder in [fields, *(as_fields(instance, "an instance") for instance in instances)]:
            for key in filled(holder, *(key for key in _REPLY_FIELDS if key != name)):
                return as_text(holder[key], key)
    return None


def _instruction_inputs(fields: dict[str, Any]) -> list[str]:
    """What an instruction applies to: Alpaca's `input`, Dolly's `context` or Self-Instruct's nested `input`."""
    holders = [fields]
    if filled(fields, "instances"):
        instances = as_list(fields["instances"], "instances")
        if len(instances) > 1:
            raise SpecloopError(f"{len(instances)} instances in one row; give each a row of its own")
        holders += [as_fields(instance, "an instance") for instance in instances]
    return [as_text(holder[key], key) for holder in holders for key in filled(holder, *_INPUT_FIELDS)]


def _history(pairs: list[Any]) -> list[Message]:
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise SpecloopError("history must be a list of [request, reply] pairs")
    return [
        {"role": role, "content": as_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _role(message: dict[str, Any]) -> str:
    role = message.get("role") or message.get("from")
    if not isinstance(role, str) or field_name(role) not in _ROLES:
        raise SpecloopError(f"a message's role must be system, user or assistant, not {reprlib.repr(role)}")
    return _ROLES[field_name(role)]


def _content(message: dict[str, Any]) -> str:
    if filled(message, "tool_calls", "function_call"):
        raise SpecloopError("messages with tool calls are not supported")
    content = message.get("value") if message.get("content") is None else message["content"]
    if not isinstance(content, list):
        return as_text(content, "a message's content", may_be_empty=True)
    parts = [as_fields(part, "a content part") for part in content]
    if others := [part.get("type") for part in parts if part.get("text") is None]:
        raise SpecloopError(f"only text content is supported, not a part of type {reprlib.repr(others[0])}")
    return "\n".join(as_text(part["text"], "a content part", may_be_empty=True) for part in parts)


def _label(fields: dict[str, Any], names: tuple[str, ...], default: str | int) -> str | int:
    for name in filled(fields, *names):
        value = fields[name]
        if type(value) is int or (isinstance(value, float) and value.is_integer()):  # pandas writes 7 as 7.0.
            return int(value)
        return as_text(value, name)
    return default
