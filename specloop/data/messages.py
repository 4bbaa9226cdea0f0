"""Converts chat messages in the common formats to the format that transformers' templates read."""

import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from specloop.data.fields import as_fields, as_list, as_object, as_text, field_name, filled, parsed
from specloop.data.prompt import Message
from specloop.errors import SpecloopError

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "function_response"), "tool"),
}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_PART_FIELDS = ("text", "value", "content")
_READ_FIELDS = {"role", "from", "content", "value", "tool_calls", "function_call", *REASONING_FIELDS}


def to_messages(items: list[Any]) -> list[Message]:
    """Convert a chat's messages. An unreadable final answer is dropped, so that the row still serves as a prompt."""
    end = len(items)
    while end and _role(as_fields(items[end - 1], "a message"))[1] == "assistant":
        end -= 1
    messages = list(map(to_message, items[:end]))
    with suppress(SpecloopError):
        messages += list(map(to_message, items[end:]))
    return messages


def to_message(item: Any, *, any_role: bool = False) -> Message:
    """Convert one message to `role`, `content` as text, and any `reasoning_content` and `tool_calls`.

    Text parts are joined by line breaks. Other fields are kept, unless they are null.

    `any_role` leaves a role that is not one of the four to the template.
    """
    fields = as_fields(item, "a message")
    role, known = _role(fields)
    if not (known or (any_role and isinstance(role, str))):
        raise SpecloopError(f"a message's role must be system, user, assistant or tool, not {reprlib.repr(role)}")
    content = fields.get("value") if fields.get("content") is None else fields["content"]
    calls = [fields[name] for name in filled(fields, "tool_calls", "function_call")]
    if role == "function_call":  # ShareGPT's, with the call as its text.
        calls, content = [content], None
    text, thoughts = _split_parts(content, is_result=known == "tool")
    message: Message = {"role": role if any_role and role == "developer" else known or role, "content": text}
    if thoughts := [as_text(fields[name], name) for name in filled(fields, *REASONING_FIELDS)[:1]] or thoughts:
        message["reasoning_content"] = "\n".join(thoughts)
    if known != "tool" and not calls:
        calls = [_call_parts(content)]
    if calls := calls and _tool_calls(calls[0]):
        message["tool_calls"] = calls
    others = {name: value for name, value in item.items() if field_name(str(name)) not in _READ_FIELDS}
    if others.get("loss_weight") == 0 and known == "assistant":  # LLaMA-Factory's
        others["weight"] = 0
    return message | {name: value for name, value in others.items() if value is not None}


def _role(fields: dict[str, Any]) -> tuple[Any, str | None]:
    """The message's role as written, and the name that templates use for that role."""
    role = fields.get("role") or fields.get("from")
    return role, _ROLES.get(field_name(role)) if isinstance(role, str) else None


def _split_parts(content: Any, *, is_result: bool) -> tuple[Any, list[str]]:
    """The text, and any reasoning among its parts. A tool's result may be any JSON value."""
    if content is None or isinstance(content, str):
        return as_text(content or "", "a message's content", may_be_empty=True), []
    is_list = isinstance(content, list | tuple)
    if is_result and not (is_list and content and all(_is_part(part) for part in content)):
        return content, []
    if not is_list:
        raise SpecloopError(f"a message's content must be text, not {reprlib.repr(content)}")
    texts, thoughts = [], []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else as_fields(part, "a content part")
        kind = fields.get("type")
        held = next((fields[name] for name in _PART_FIELDS if fields.get(name) is not None), None)
        if kind in REASONING_FIELDS:
            thought = next((fields[name] for name in filled(fields, *REASONING_FIELDS, *_PART_FIELDS)), "")
            thoughts.append(_split_parts(thought, is_result=False)[0])
        elif kind == "tool_call" and held is not None:
            continue  # `_call_parts` reads it
        elif kind in _TEXT_PARTS or fields.get("text") is not None:
            texts.append(as_text(held, "a content part's text or value", may_be_empty=True))
        else:
            raise SpecloopError(f"only text content is supported, not a part of type {reprlib.repr(kind)}")
    return "\n".join(texts), list(filter(None, thoughts))


def _call_parts(content: Any) -> list[Any]:
    """LLaMA-Factory writes each tool call as a part."""
    parts = [part for part in content if isinstance(part, Mapping)] if isinstance(content, list | tuple) else []
    calls = [part for part in parts if part.get("type") == "tool_call"]
    return [next((part[name] for name in _PART_FIELDS if part.get(name) is not None), None) for part in calls]


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("type") in ("text", "image", "image_url")


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    """Tool calls with parsed arguments. OpenAI's arguments are JSON text, which templates would quote again."""
    calls = []
    for item in [value] if isinstance(parsed(value), Mapping) else as_list(value, "tool_calls"):
        call = as_object(item, "a tool call")
        if "function" not in call:
            call = {"function": call} | {name: call.pop(name) for name in ("id", "type") if name in call}
        function = as_object(call["function"], "a tool call's function")
        as_text(function.get("name"), "a tool call's name")
        function["arguments"] = parsed(function.get("arguments") or {})
        calls.append(call | {"type": call.get("type") or "function", "function": function})
    return calls
