"""How a model marks its reasoning and its tool calls, as a response template for transformers' parser."""

import re
from typing import Any, NamedTuple

Field = dict[str, Any]
START = "\0"  # the start anchor of a template that is inferred
_NAMED_CALL = {"function": {"name": "{name}", "arguments": "{content}"}}

_REASONING = (
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
)


def _call(opens: str, closes: str, content: str = "json", transform: Any = _NAMED_CALL, **options: Any) -> Field:
    field = {"open_pattern": opens, "close_pattern": closes, "content": content, "content_args": options}
    return field | {"repeats": True, "transform": transform}


_JSON_IN_TAGS = _call("<tool_call>", "</tool_call>", transform={"function": "{content}"})
_BARE_JSON = _call(
    r'\A\s*(?:<\|python_tag\|>)?\s*\{\s*"name"\s*:\s*"(?P<name>[^"\n]+)"\s*,\s*"(?:parameters|arguments)"\s*:',
    r"\}\s*\Z",
)
# By a mark that only such a model's chat template has. The first that is found counts.
_CALLS = {
    "<function=": _call(
        r"<(?:seed:)?tool_call>\s*<function=(?P<name>[^>\n]+)>",
        r"</function>\s*</(?:seed:)?tool_call>",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "<arg_key>": _call(
        r"<tool_call>(?P<name>[^<\s]+)",
        "</tool_call>",
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "<tool_call>": _JSON_IN_TAGS,
    "<|tool_call>": _call(
        r"<\|tool_call>call:(?P<name>[^{\s]+)", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']]
    ),
    "[ARGS]": _call(r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
    "[TOOL_CALLS]": _call(r"\[TOOL_CALLS\]", r"\Z", transform="{content}"),
}

_HEADER = r"(?:<\|start\|>assistant)?"
_RECIPIENT = r" ?to=functions\.(?P<name>[^\s<]+)"
_CHANNELS = {
    "reasoning_content": {"open_pattern": _HEADER + r"<\|channel\|>analysis<\|message\|>", "close": "<|end|>"},
    "tool_calls": _call(
        _HEADER
        + rf"(?:<\|channel\|>\w+{_RECIPIENT}|{_RECIPIENT}<\|channel\|>)[\w ]*(?:<\|constrain\|>\w*)?<\|message\|>",
        r"<\|call\|>|<\|end\|>",
    ),
    "content": {"close_pattern": _HEADER + r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w*)?<\|message\|>"},
}


class ResponseTemplate(NamedTuple):
    """`opener` is the mark that opens reasoning, if the template is inferred and has one."""

    spec: dict[str, Any]
    is_inferred: bool = True
    opener: str = ""

    def prefix(self, tokenizer: Any, prompt_ids: list[int]) -> str:
        """What the parser must know of the prompt, which may have opened the reasoning."""
        if not self.is_inferred:
            return tokenizer.decode(prompt_ids)
        is_open = self.opener and tokenizer.decode(prompt_ids[-32:]).rstrip().endswith(self.opener)
        return START + self.opener if is_open else START


def response_template(tokenizer: Any, *, tools: bool) -> ResponseTemplate | None:
    """The tokenizer's own, or else one for the marks in its chat template. None if an answer is content alone."""
    if (own := getattr(tokenizer, "response_template", None)) is not None:
        return ResponseTemplate(own, is_inferred=False)
    source = str(tokenizer.chat_template)
    if "<|channel|>" in source:
        return ResponseTemplate({"start_anchor": START, "fields": _CHANNELS})
    fields: dict[str, Field] = {}
    opener, closer = next((marks for marks in _REASONING if marks[0] in source or marks[1] in source), ("", ""))
    if opener:  # later in an answer, the same mark is text
        fields["reasoning_content"] = {"open_pattern": rf"\A\s*{re.escape(opener)}", "close": closer}
    if tools and (known := next((field for mark, field in _CALLS.items() if mark in source), None)):
        fields["tool_calls"] = known
    elif tools:
        fields |= {"tool_calls": _JSON_IN_TAGS, "tool_calls_without_tags": _BARE_JSON}
    if not fields:
        return None
    return ResponseTemplate({"start_anchor": START, "fields": fields | {"content": {}}}, opener=opener)
