"""Converts one row, in any of the common layouts, to a `Prompt`."""

import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

from specloop.data import limits, settings
from specloop.data.fields import as_fields, as_list, as_object, as_text, field_name, filled, parsed
from specloop.data.messages import REASONING_FIELDS, to_message, to_messages
from specloop.data.prompt import Message, Prompt
from specloop.errors import SpecloopError, require_flag

_LIST_FIELDS = ("messages", "conversations", "conversation", "turns")
_TEXT_FIELDS = ("instruction", "prompt", "question", "problem", "query")
_TOKEN_FIELDS = ("input_ids", "prompt_token_ids")
PROMPT_FIELDS = (*_LIST_FIELDS, *_TEXT_FIELDS, *_TOKEN_FIELDS, "text")

# Beside a question, these usually hold the rest of it. Only for an instruction's input is there a way to join them.
_INPUT_FIELDS = ("input", "context")
_COMPANION_FIELDS = ("passage", "choices", "options")
_REFERENCE_FIELDS = (
    *("reference", "target", "ground_truth", "answerkey", "answer_key", "answer"),
    *("references", "answers", "golden_answers"),
)
_REPLY_FIELDS = ("output", "response", "completion", "answer")
_ID_FIELDS = ("id", "question_id", "task_id", "uid")
_MASK_FIELDS = ("loss_mask", "assistant_masks", "completion_mask", "labels")
_MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
_IGNORED_LABEL = -100
_SPEED_BENCH_PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"


def as_prompt(value: Any, index: int, *, has_reply: bool = False) -> Prompt:
    """Convert Python input to a `Prompt`. It may be a `Prompt`, a row, text to continue, token ids or messages.

    `has_reply` says that the assistant's messages at the end of a chat are its answer, and no part of its prompt.
    """
    if isinstance(value, Prompt):
        return value
    if isinstance(value, Mapping):
        return to_prompt(value, index=index, source="", column=None, chat=None)
    if isinstance(value, str):
        return Prompt(index, "all", (as_text(value, "it", may_be_empty=True),), chat=False)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        if not value:
            raise SpecloopError("it is empty")
        if all(isinstance(token, Integral) for token in value):
            return Prompt(index, "all", ("",), chat=False, input_ids=tuple(map(int, value)))
        if all(map(_is_message, value)):
            messages = [to_message(item, any_role=True) for item in value]
            return Prompt(index, "all", **_split_chat(messages, has_reply=has_reply))
    raise SpecloopError(f"expected a string, role/content messages or token ids, got {reprlib.repr(value)}")


def to_prompt(
    row: Any, *, index: int, source: str, column: str | None, chat: bool | None, row_settings: bool | None = None
) -> Prompt:
    """Read a row: an object, a bare string or a bare list of messages."""
    if isinstance(row, SpecloopError):
        raise row
    fields = as_fields({"prompt": row} if isinstance(row, str | list) else row, "a row")
    name = _prompt_field(fields, column)
    if not filled(fields, name):
        raise SpecloopError(f"empty prompt in {name!r}")
    kwargs = _template_kwargs(fields)
    others = {} if row_settings is False else {key: value for key, value in fields.items() if key != name}
    sampling, max_new_tokens = settings.row_settings(others, may_be_data=row_settings is None and column is not None)
    if column is None:
        _require_text_only(fields, kwargs)
    if name in _TOKEN_FIELDS or (isinstance(fields[name], list) and type(fields[name][0]) is int):
        parts = _tokens(fields, name)
    else:
        parts = _chat(fields, name)
        needs_template = bool(parts["context"] or parts.get("exchange") or "tools" in kwargs)
        if needs_template and chat is False:
            raise SpecloopError(
                "a system prompt, tools or earlier messages need the chat template; leave data.chat unset"
            )
        # An entry point is the mark of HumanEval's code to continue.
        parts["chat"] = needs_template or not filled(fields, "entry_point") if chat is None else chat
        parts["may_be_rendered"] = chat is None and not needs_template and not isinstance(fields[name], list)
    references = _references(fields, name, len(parts["turns"]))
    return Prompt(
        _label(fields, _ID_FIELDS, index),
        str(_label(fields, ("category",), "all")).strip(),
        **parts,
        source=source,
        reference=references[-1] if references else parts.get("reply"),
        other_references=tuple(references[:-1]),
        template_kwargs=kwargs,
        max_new_tokens=max_new_tokens,
        sampling=sampling,
    )


def _prompt_field(fields: dict[str, Any], column: str | None) -> str:
    if column is not None:
        if field_name(column) not in fields:
            raise SpecloopError(f"no column {column!r}; the columns are {list(fields)}")
        return field_name(column)
    if settings.is_group(fields.get("options")):
        fields = {name: value for name, value in fields.items() if name != "options"}
    # `text` comes last: beside an instruction or messages, it is the same row already rendered, answer included.
    present = [name for name in _LIST_FIELDS + _TEXT_FIELDS if name in fields]
    if (tokens := filled(fields, *_TOKEN_FIELDS)) and (filled(fields, *_MASK_FIELDS) or not filled(fields, *present)):
        return tokens[0]
    present = present or [name for name in _TOKEN_FIELDS if name in fields and "text" not in fields]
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


def _chat(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """The fields of a `Prompt` that hold text, given the row's field that holds the prompt."""
    context: list[Message] = [
        {"role": "system", "content": as_text(fields[key], key)}
        for key in filled(fields, "system", "system_prompt")
        if key != name
    ]
    if name != "history" and filled(fields, "history"):
        context += _history(as_list(fields["history"], "history"))

    value = fields[name]
    if isinstance(value, str) and value.startswith("[{") and _is_chat(parsed(value)):  # Messages in a table's cell.
        value = parsed(value)
    parts: dict[str, Any]
    if name == "instruction":
        parts = {"turns": ("\n\n".join([as_text(value, name), *_instruction_inputs(fields)]),)}
    elif name not in _LIST_FIELDS and not isinstance(value, list):
        parts = {"turns": (as_text(value, name),)}
    elif (items := as_list(value, name)) and isinstance(items[0], str):
        parts = {"turns": tuple(as_text(item, f"turn {number}") for number, item in enumerate(items, 1))}
    else:
        parts = _messages(fields, name, to_messages(items))
    own = parts.get("context", ())
    parts["context"] = (
        *(message for message in context if message not in own[:1] or message["role"] != "system"),
        *own,
    )

    texts = [*parts["turns"], *(str(each["content"]) for each in (*parts["context"], *parts.get("exchange", ())[1:]))]
    if sum(map(len, texts)) > limits.MAX_PROMPT_CHARACTERS:
        raise SpecloopError(f"the prompt is over the limit of {limits.MAX_PROMPT_CHARACTERS:,} characters")
    if any(text.startswith(_SPEED_BENCH_PLACEHOLDER) for text in texts):
        raise SpecloopError("it holds SPEED-Bench's placeholder, not a prompt; run that benchmark's preparation script")
    replies = parts["reply_messages"] = parts.get("reply_messages") or _reply(fields, name)
    text = "\n\n".join(message["content"] for message in replies if message["role"] == "assistant")
    return parts | {"reply": text if text.strip() else None}


def _messages(fields: dict[str, Any], name: str, messages: list[Message]) -> dict[str, Any]:
    roles = [message["role"] for message in messages]
    if "user" not in roles:
        raise SpecloopError(f"no user message in {name!r}")
    if "system" in roles[len(roles) - roles[::-1].index("user") :]:
        raise SpecloopError("a system message follows the last user message; move it before")
    first = roles.index("user")
    # SPEED-Bench's preparation script writes each of a question's turns as a user message.
    if len(roles) > first + 1 and set(roles[first:]) == {"user"} and filled(fields, "question_id", "multiturn"):
        turns = (as_text(each["content"], f"turn {number}") for number, each in enumerate(messages[first:], 1))
        return {"context": tuple(messages[:first]), "turns": tuple(turns)}
    parts = _split_chat(messages, has_reply=True)
    as_text(parts["turns"][0], "the last user message")
    if parts["exchange"] == ({"role": "user", "content": parts["turns"][0]},):
        del parts["exchange"]
    return parts


def _split_chat(messages: list[Message], *, has_reply: bool) -> dict[str, Any]:
    end = len(messages)
    while has_reply and end > 1 and messages[end - 1]["role"] == "assistant":
        end -= 1
    last = max((index for index in range(end) if messages[index]["role"] == "user"), default=0)
    return {
        "context": tuple(messages[:last]),
        "turns": (messages[last]["content"],),
        "exchange": tuple(messages[last:end]),
        "reply_messages": tuple(filter(_says_something, messages[end:])),
    }


def _references(fields: dict[str, Any], name: str, turns: int) -> list[str]:
    """A list holds the accepted answers, unless it has one entry for each of several turns, as in Spec-Bench."""
    for key in filled(fields, *(key for key in _REFERENCE_FIELDS if key != name)):
        value = fields[key]
        if isinstance(value, list) and len(value) == turns:
            value = value[-1]
        if isinstance(value, Mapping):  # SQuAD's and TriviaQA's
            value = [value.get(part) for part in ("text", "aliases", "value")]
        groups = value if isinstance(value, list) else [value]
        entries = [entry for group in groups for entry in (group if isinstance(group, list) else [group])]
        if texts := [str(entry) for entry in entries if isinstance(entry, str | int | float) and str(entry).strip()]:
            return texts
    return []


def _reply(fields: dict[str, Any], name: str) -> tuple[Message, ...]:
    """The row's own answer. An unreadable answer is dropped, so that the row still serves as a prompt."""
    with suppress(SpecloopError):
        instances = as_list(fields["instances"], "instances") if filled(fields, "instances") else []
        for holder in [fields, *(as_fields(instance, "an instance") for instance in instances)]:
            for key in filled(holder, *(key for key in _REPLY_FIELDS if key != name)):
                if _is_chat(holder[key]):
                    return tuple(map(to_message, holder[key]))
                reasoning = {each: holder[each] for each in REASONING_FIELDS if isinstance(holder.get(each), str)}
                return (to_message({"role": "assistant", "content": as_text(holder[key], key), **reasoning}),)
    return ()


def _tokens(fields: dict[str, Any], name: str) -> dict[str, Any]:
    ids = _integers(fields, name)
    columns = {
        key: _integers(fields, key) for key in filled(fields, *_MASK_FIELDS)[:1] + filled(fields, "attention_mask")
    }
    for key, values in columns.items():
        if len(values) != len(ids):
            raise SpecloopError(f"{key} has {len(values)} entries for {len(ids)} tokens")
        if key != "labels" and not set(values) <= {0, 1}:
            raise SpecloopError(f"{key} must hold only 0 and 1")
    kept = [index for index, real in enumerate(columns.pop("attention_mask", [1] * len(ids))) if real]
    if not kept:
        raise SpecloopError(f"empty prompt in {name!r}")
    mask = [value != (_IGNORED_LABEL if key == "labels" else 0) for key, values in columns.items() for value in values]
    return {
        "turns": (fields["text"] if isinstance(fields.get("text"), str) else "",),
        "chat": False,
        "input_ids": tuple(ids[index] for index in kept),
        "loss_mask": tuple(mask[index] for index in kept) if mask else (),
    }


def _integers(fields: dict[str, Any], name: str) -> list[int]:
    values = fields[name].tolist() if hasattr(fields[name], "tolist") else as_list(fields[name], name)
    if not all(isinstance(value, Integral) or (isinstance(value, float) and value.is_integer()) for value in values):
        raise SpecloopError(f"{name} must be a list of integers, not {reprlib.repr(values)}")
    return list(map(int, values))


def _template_kwargs(fields: dict[str, Any]) -> dict[str, Any]:
    kwargs = {name: parsed(fields[name]) for name in filled(fields, "reasoning_effort")}
    for name in filled(fields, "enable_thinking"):
        kwargs[name] = parsed(str(fields[name]).lower())  # A spreadsheet writes FALSE, and pandas False.
        require_flag(name, kwargs[name])
    if filled(fields, "tools") and (tools := as_list(fields["tools"], "tools")):
        kwargs["tools"] = [tool if callable(tool) else as_object(tool, "a tool") for tool in tools]
    elif filled(fields, "functions") and (functions := as_list(fields["functions"], "functions")):
        kwargs["tools"] = [{"type": "function", "function": as_object(each, "a function")} for each in functions]
    if filled(fields, "documents") and isinstance(documents := parsed(fields["documents"]), list):
        kwargs |= {"documents": documents} if all(isinstance(each, dict) for each in documents) else {}
    for name in filled(fields, "chat_template_kwargs", "template_kwargs"):
        kwargs |= as_object(fields[name], name)
    return kwargs


def _require_text_only(fields: dict[str, Any], kwargs: Mapping[str, Any]) -> None:
    """Refuse a row whose question would be asked without its image or its documents."""
    for name in filled(fields, *_MEDIA_FIELDS, "documents"):
        if name not in kwargs and parsed(fields[name]) != []:
            raise SpecloopError(f"{name} cannot be given to the model; set data.column to ask the prompt alone")


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or "from" in value) and len(value) > 1


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _says_something(message: Message) -> bool:
    return bool(filled(message, "content", "reasoning_content", "tool_calls"))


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


def _label(fields: dict[str, Any], names: tuple[str, ...], default: str | int) -> str | int:
    for name in filled(fields, *names):
        value = fields[name]
        if type(value) is int or (isinstance(value, float) and value.is_integer()):  # pandas writes 7 as 7.0.
            return int(value)
        return as_text(value, name)
    return default
