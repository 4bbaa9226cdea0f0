"""Splits a chat answer into reasoning, content and tool calls as its tokens arrive."""

import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from specloop.engine import Request
from specloop.engine.detokenizer import AnswerText
from specloop.serve.response_templates import ResponseTemplate

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_ALTERNATIVES = 8


@dataclass
class Parts:
    """The reasoning, content and tool calls that new tokens added."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class MessageParser:
    """It reads one token at a time, so a streamed answer is parted exactly as a whole one.

    The white space around reasoning and tool calls is markup, and is dropped. A tool call that is cut short or cannot
    be read is given as content, with all that follows it.
    """

    def __init__(
        self, tokenizer: Any, template: ResponseTemplate, request: Request, tools: Any, most_calls: int | None
    ) -> None:
        prefix = template.prefix(tokenizer, request.prompt_ids)
        self._parser = tokenizer.get_response_parser(template.spec, prefix=prefix, tools=tools)
        self._text = AnswerText(tokenizer, request.prompt_ids, request.sampling.stop, special_tokens=True)
        self._special = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._met: set[str] = set()  # the special tokens of the answer, which no client is shown
        self._unshown = ""  # the text since the last that a part took
        self._spaces = {"content": "", "reasoning": ""}  # held back, until other text follows
        self._begun: set[str] = set()
        self._has_markup = self._has_failed = False
        self.call_count, self._most_calls = 0, most_calls

    def read(self, token_ids: Sequence[int], finish_reason: str | None) -> Parts:
        parts, stopped = Parts(), False
        if finish_reason == "stop" and token_ids and token_ids[-1] in self._special:
            token_ids = token_ids[:-1]
        for token in token_ids:
            if token in self._special:
                self._met.add(self._special[token])
            stopped = self._text.add(token)
            self._feed(self._text.take(final=stopped), parts)
        if finish_reason is not None:
            if not stopped:
                self._feed(self._text.take(final=True), parts)
            self._finish(parts, is_whole=finish_reason == "stop" and not stopped)
        return parts

    def _feed(self, text: str, parts: Parts) -> None:
        if self._has_failed:
            self._show("content", text, parts)
            return
        self._unshown += text
        try:
            self._take(self._parser.feed(text), parts, is_whole=True)
        except (ValueError, KeyError, RecursionError):
            self._fail(parts)

    def _finish(self, parts: Parts, *, is_whole: bool) -> None:
        if not self._has_failed:
            try:
                self._take(self._parser.finalize()[1], parts, is_whole=is_whole)
            except (ValueError, KeyError, RecursionError):
                self._fail(parts)
        if not self.call_count:
            parts.content += self._spaces["content"]

    def _fail(self, parts: Parts) -> None:
        self._has_failed = True
        self._show("content", self._unshown, parts)

    def _take(self, events: list[dict[str, Any]], parts: Parts, *, is_whole: bool) -> None:
        for event in events:
            is_call = event["field"].startswith("tool_calls")
            if event["type"] == "region_chunk" and not is_call:
                self._unshown = self._unshown.partition(event["text"])[2]
                self._show("reasoning" if event["field"] in _REASONING_FIELDS else "content", event["text"], parts)
            elif event["type"] == "region_close" and event["field"] != "content":
                if is_call:
                    self._add_calls(event["value"], parts, is_whole=is_whole)
                self._has_markup, self._unshown = True, ""

    def _add_calls(self, value: Any, parts: Parts, *, is_whole: bool) -> None:
        if not is_whole:
            raise ValueError("the call was cut short")
        for function in list(map(_function_of, value if isinstance(value, list) else [value])):
            if self._most_calls is None or self.call_count < self._most_calls:
                name = secrets.token_hex(5)[:9]  # Mistral's templates take nine letters and digits alone
                parts.tool_calls.append(
                    {"index": self.call_count, "id": name, "type": "function", "function": function}
                )
                self.call_count += 1

    def _show(self, part: str, text: str, parts: Parts) -> None:
        for special in self._met:
            text = text.replace(special, "")
        text = self._spaces[part] + text
        if part not in self._begun and (self._has_markup or part == "reasoning"):
            text = text.lstrip()
        shown = text.rstrip()
        self._spaces[part] = text[len(shown) :]
        if shown:
            self._begun.add(part)
            setattr(parts, part, getattr(parts, part) + shown)


def typed_tools(tools: Any) -> list[dict[str, Any]]:
    """Each parameter with its `type`, by which the parser casts an argument that the model wrote as plain text."""
    typed = []
    for tool in tools if isinstance(tools, list) else ():
        with suppress(AttributeError, KeyError, TypeError):  # a tool of another form keeps its arguments as text
            function = tool.get("function", tool)
            schema = function["parameters"]
            properties = {name: {"type": _types_of(each, schema)} for name, each in schema["properties"].items()}
            typed.append({"name": function["name"], "parameters": {"properties": properties}})
    return typed


def _types_of(schema: Any, root: dict[str, Any], levels: int = 2) -> list[str]:
    """A parameter's types: stated, or implied by its values, alternatives or reference, up to `levels` deep."""
    if not isinstance(schema, dict):
        return []
    stated = schema.get("type", [])
    types = [stated] if isinstance(stated, str) else list(stated)
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    if not types:
        types = [_JSON_TYPES[type(value)] for value in values[:_MOST_ALTERNATIVES]]
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, [])[:_MOST_ALTERNATIVES]]
    if isinstance(reference := schema.get("$ref"), str):
        group, _, name = reference.removeprefix("#/").partition("/")
        inner.append(root.get(group, {}).get(name))
    for each in inner if levels else ():
        types += _types_of(each, root, levels - 1)
    if schema.get("nullable"):
        types.append("null")
    return list(dict.fromkeys(types))


def _function_of(call: Any) -> dict[str, str]:
    """A tool call's name, and its arguments as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("the call names no function")
    arguments = function.get("arguments", function.get("parameters", {}))
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"name": function["name"], "arguments": text}
