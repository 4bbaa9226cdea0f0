"""A tokenizer's chat template: rendering with it, and what its renderings show of its markup.

Nothing here knows a model family. The markup is read from a few short chats with marks in place of their texts.
"""

import hashlib
import inspect
import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from os.path import commonprefix
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from specloop.data.messages import REASONING_FIELDS
from specloop.data.prompt import Message
from specloop.errors import SpecloopError

DATE_KEY = "strftime_now"
PINNED_DATE = "2024-07-26"  # what Llama 3's templates print where they have no clock

_QUESTION, _THOUGHT, _ANSWER, _FOLLOW_UP = (f"Specloop{name}Mark" for name in ("Ask", "Think", "Answer", "Again"))
_OPEN, _CLOSE = "<think>", "</think>"
_HALF_A_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_MARKUP_CACHE_BYTES = 2**20  # for each tokenizer
_REASONING_TAG = re.compile(r"(?i)[<\[](/?)(?:\w{1,16}:)?(?:think|thinking|thought|reasoning)[>\]]")
_KINDS = {"system": "the system message", "developer": "the system message", "tool": "tool results"}


class Markup(NamedTuple):
    """The text that a template writes around a question and its answer. Pieces that it lacks are empty."""

    wants_parts: bool  # it reads content only as a list of parts
    opening: str  # before the question
    asking: str  # after it, with the generation prompt
    header: str  # the start of that, which also stands before an earlier answer
    before_answer: str  # from the question to a final answer
    ending: str  # after that answer
    between_turns: str  # from an earlier answer to the next question
    before_reasoning: str  # from the question to the reasoning
    after_reasoning: str  # from there to the answer


class ChatTemplate:
    """The template of `tokenizer` with the variables `kwargs`. `name` is the model's, for errors."""

    _source: str

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any], name: str = "the model") -> None:
        self._tokenizer, self._kwargs, self._name = tokenizer, dict(kwargs), name
        if reserved := sorted(set(kwargs) & _reserved_names(tokenizer.__class__)):
            raise SpecloopError(f"template_kwargs holds {reserved[0]}, which is not a variable of the template")
        try:
            self._source = tokenizer.get_chat_template(tools=kwargs.get("tools"))
        except ValueError as error:
            raise SpecloopError(f"{name}: {error}") from None
        self.date = str(self._kwargs.pop(DATE_KEY, PINNED_DATE)) if DATE_KEY in self._source else None
        self._pinned = _pin(self._source, self.date)
        variables = tokenizer.special_tokens_map | self._kwargs  # all that the cached markup depends on
        variables = {key: value for key, value in variables.items() if key not in ("tools", "documents")}
        self.markup = _cached_markup(tokenizer, self._pinned, json.dumps(variables, default=repr))

    @property
    def sanitizes(self) -> bool:
        """Whether control tokens inside messages are encoded as text, which a rendered chat can no longer tell."""
        return getattr(self._tokenizer, "sanitize_control_tokens", False)

    def render(self, messages: Sequence[Message], *, asking: bool) -> str:
        return self._apply(messages, add_generation_prompt=asking, tokenize=False)

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        options = dict(return_dict=False, tokenizer_kwargs={"verbose": False})
        return self._apply(messages, add_generation_prompt=True, **options)

    def unread_kwargs(self) -> list[str]:
        return [key for key in self._kwargs if key != "tools" and not re.search(rf"\b{re.escape(key)}\b", self._source)]

    def dropped(self, messages: Sequence[Message]) -> list[str]:
        """The kinds of data that the prompt for `messages` lacks. Marks survive the escaping that text would not."""
        kinds: dict[str, str] = {}

        def mark(kind: str) -> str:
            kinds[text := f"Specloop{len(kinds)}Mark"] = kind
            return text

        def renamed(holder: Any, kind: str) -> Any:
            if isinstance(holder, Mapping) and isinstance(holder.get("function"), Mapping):
                return {**holder, "function": renamed(holder["function"], kind)}
            return {**holder, "name": mark(kind)} if isinstance(holder, Mapping) and "name" in holder else holder

        marked = []
        for message in map(dict, messages):
            if isinstance(content := message["content"], str) and content.strip():
                kind = _KINDS.get(message["role"], f"text of {message['role']} messages")
                message["content"] = mark(kind) + content + mark(kind)
            if "reasoning_content" in message:
                message["reasoning_content"] = mark("earlier reasoning")
            if "tool_calls" in message:
                message["tool_calls"] = [renamed(call, "tool calls") for call in message["tool_calls"]]
            marked.append(message)
        tools = {"tools": [renamed(tool, "the tools") for tool in self._kwargs["tools"]]} if self._has_tools else {}
        with suppress(SpecloopError):
            text = self._apply(marked, add_generation_prompt=True, tokenize=False, **tools)
            written = set(re.findall(r"Specloop\d+Mark", text))
            lost = list(dict.fromkeys(kind for marker, kind in kinds.items() if marker not in written))
            if "tool calls" in lost:  # a template may write a call without its name
                bare = [{key: value for key, value in each.items() if key != "tool_calls"} for each in marked]
                if self._apply(bare, add_generation_prompt=True, tokenize=False, **tools) != text:
                    lost.remove("tool calls")
            return lost
        return []

    def reasoning_end(self) -> str | None:
        """What the model must write before its answer, if the generation prompt opens reasoning or a channel."""
        markup = self.markup
        close, asking = markup.after_reasoning.strip(), markup.asking
        opened = _starting_with(markup.before_reasoning, asking)
        if close and opened is not None and not asking[opened:].strip():
            return close
        asked = _starting_with(asking, markup.before_answer)
        channel = "" if asked is None else markup.before_answer[asked:].strip()
        return channel if channel and close.endswith(channel) else closing_tag(asking)

    def is_rendered(self, text: str) -> bool:
        """Whether it starts as this template's chats do, and asks for an answer as they do."""
        bos, header = self._tokenizer.bos_token or "", self.markup.header.strip()
        starts = tuple(filter(None, (bos, self.markup.opening.removeprefix(bos).lstrip()[:2])))
        return bool(header) and text.lstrip().startswith(starts) and header in text

    def rendered_replies(self, text: str) -> list[range]:
        """Where the answers are in a rendered chat. Each runs to the first tag of the next turn, or to the end."""
        between = self.markup.between_turns
        tag = re.match(r"\s*\S*?[>\]]|", between)
        spans = []
        for header in re.finditer(re.escape(self.markup.header), text):
            end = text.find(between, header.end()) if between else -1
            spans.append(range(header.end(), len(text) if end < 0 or not tag else end + tag.end()))
        return spans

    def with_reply(self, messages: Sequence[Message]) -> tuple[str, int, bool]:
        """The prompt for the last message and that message, as the model would write it; where the message starts;
        and whether the generation prompt stands whole before it. It cannot if the two differ in reasoning mode.
        """
        *earlier, reply = messages
        asked, text = self.render(earlier, asking=True), self.render(messages, asking=False)
        start, prefill = len(asked), ""
        if not text.startswith(asked):
            # The generation prompt holds more than a reply's header, or the template rewrote an earlier message.
            marked = [*earlier[:-1], {**earlier[-1], "content": f"{earlier[-1]['content']}{_QUESTION}"}]
            asking = _after(self.render(marked, asking=True), _QUESTION)
            answering = _after(self.render([*marked, reply], asking=False), _QUESTION)
            header = _shared_start(asking, answering)
            if not answering or not asked.endswith(asking):
                raise SpecloopError(
                    f"the chat template of {self._name} does not write a reply after its own prompt, so the reply "
                    "cannot be found; use train.data.answers=target"
                )
            start, prefill = len(asked) - len(asking) + len(header), asking[len(header) :]
            text = asked[:start] + answering[len(header) :]

        content, reasoning = reply["content"].strip(), reply.get("reasoning_content", "").strip()
        is_open = asked.rstrip().endswith(_OPEN)
        if is_open and reasoning and reasoning not in text[start:]:
            content = f"{reasoning}\n{_CLOSE}\n\n{content}"
        thought, closed, answer = content.rpartition(_CLOSE)
        thought, at = thought.removeprefix(_OPEN), text.rfind(answer.strip(), start) if answer.strip() else -1
        # Some templates cut the reasoning out of every reply, the last too. The model still writes it.
        # Others put it behind an empty block of their own.
        is_doubled = text.count(_CLOSE, start) > content.count(_CLOSE) and not reasoning
        is_altered = thought.strip() not in text[start:] or (is_open and (prefill or is_doubled))
        if closed and at >= 0 and is_altered and not asked.rstrip().endswith(_CLOSE):
            written = content.removeprefix(_OPEN).lstrip("\n" * asked.endswith("\n")) if is_open else content
            return asked + written + text[at + len(answer.strip()) :], len(asked), True
        if prefill and not is_open and not reasoning and not closed:  # an empty block that turns reasoning off
            return asked + text[start:], len(asked), True
        return text, start, not prefill

    def to_message(self, written: str, text: str) -> tuple[Message, bool]:
        """The model's answer as the template takes it back, and whether it ended inside its reasoning.

        `written` is the answer with its special tokens, and `text` without them.
        """
        markup, close = self.markup, self.markup.after_reasoning.strip()
        whole = markup.asking + written
        if close:
            opening = _starting_with(markup.before_reasoning, whole)
            inside = whole[max(opening or 0, len(markup.asking)) :]
            if close in inside or (opening and close not in whole[opening:]):
                reasoning, closed, content = inside.rpartition(close) if close in inside else (inside, "", "")
                spacing = markup.after_reasoning.partition(close)[2]
                message = {"role": "assistant", "content": self._as_content(content.lstrip(spacing))}
                return message | {"reasoning_content": self._as_content(reasoning.strip("\n"))}, not closed
        start = _starting_with(markup.before_answer, whole) or 0
        if written != text or start > len(markup.asking):
            text = self._as_content(whole[max(start, len(markup.asking)) :])
        if markup.before_answer == markup.asking + " ":  # the model writes this space, and so will the template
            text = text.removeprefix(" ")
        unclosed = not close and whole.rfind(_OPEN) > whole.rfind(_CLOSE) and _CLOSE in self._source
        return {"role": "assistant", "content": text + _CLOSE * unclosed}, unclosed

    def end_of_turn_id(self) -> int | None:
        """The token with which the model ends an answer: the last that closes both a final and an earlier one."""
        added = self._tokenizer.get_added_vocab()

        def tags(text: str) -> list[str]:
            found = []
            while tag := max(
                (tag for tag in added if tag.strip() and text.lstrip().startswith(tag)), key=len, default=""
            ):
                found.append(tag)
                text = text.lstrip().removeprefix(tag)
            return found[:1] if text.strip() else found  # text after them: they open another turn

        final, earlier = tags(self.markup.ending), tags(self.markup.between_turns)
        closing = [tag for tag in final if tag in _shared_start(self.markup.ending, self.markup.between_turns)]
        # Some templates close no answer, and their models stop by opening the user's turn.
        ends = closing[-1:] or final[:1] or ([] if self.markup.ending.strip() else earlier[:1])
        return added[ends[0]] if ends and ends[0] not in self.markup.after_reasoning else None

    @property
    def _has_tools(self) -> bool:
        return isinstance(self._kwargs.get("tools"), list | tuple)

    def _as_content(self, text: str) -> str:
        """Without special tokens, but for those that the template looks for or writes inside a message."""
        markup = self.markup
        framing = markup.opening + markup.before_answer + markup.ending + markup.between_turns + markup.after_reasoning
        for token in self._tokenizer.added_tokens_decoder.values():
            inline = token.content not in framing or (token.content in (_OPEN, _CLOSE) and not markup.after_reasoning)
            if token.special and token.content in text and not (inline and token.content in self._source):
                text = text.replace(token.content, "")
        return text

    def _apply(self, messages: Sequence[Message], **options: Any) -> Any:
        options = self._kwargs | options | ({} if self._pinned == self._source else {"chat_template": self._pinned})
        knows_developer = "'developer'" in self._source or '"developer"' in self._source
        messages = [_spelt(message, self.markup.wants_parts, knows_developer) for message in messages]
        try:
            try:
                return self._tokenizer.apply_chat_template(messages, **options)
            except TypeError:  # DeepSeek's templates add a call's arguments to a string.
                return self._tokenizer.apply_chat_template(list(map(_with_json_text, messages)), **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise SpecloopError(f"the chat template of {self._name} refused it: {error}") from error


def end_of_turn_ids(tokenizer: Any) -> list[int]:
    """The tokenizer's EOS, and the token with which its chat template ends an answer."""
    ids = [tokenizer.eos_token_id]
    if tokenizer.chat_template:
        with suppress(SpecloopError):
            ids.append(ChatTemplate(tokenizer, {}).end_of_turn_id())
    return [token for token in ids if token is not None]


def closing_tag(text: str) -> str | None:
    """The tag that would close the reasoning in which `text` ends: `</think>` after `<think>`."""
    tags = list(_REASONING_TAG.finditer(text))
    if not tags or tags[-1][1]:
        return None
    opening = tags[-1][0]
    return f"{opening[0]}/{opening[1:]}"


def _pin(source: str, date: str | None) -> str:
    """Fix the template's date and its `random` filter. transformers passes no functions, so a macro sets the date."""
    source = re.sub(r"(\{[{%][^{}]*\|\s*)random\b", r"\1first", source)
    if date is None:
        return source
    try:
        now = datetime.fromisoformat(date)
    except ValueError:
        raise SpecloopError(f"template_kwargs.{DATE_KEY} must be a date such as {PINNED_DATE}, not {date!r}") from None
    codes = sorted(set(re.findall(r"%-?[aAbBcCdDeFGHIjklmMpRSTuUVwWxXyYzZ]", source)))
    filters = "".join(f"|replace({json.dumps(code)}, {json.dumps(now.strftime(code))})" for code in codes)
    return f"{{% macro {DATE_KEY}(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{source}"


_markups: WeakKeyDictionary[Any, dict[bytes, Markup]] = WeakKeyDictionary()
_markups_lock = Lock()


def _cached_markup(tokenizer: Any, source: str, variables: str) -> Markup:
    """The template's markup, cached. A server's clients choose the variables, so the cache is bounded in bytes."""
    key = hashlib.sha256(json.dumps([source, variables]).encode()).digest()
    with _markups_lock:
        known = _markups.setdefault(tokenizer, {})
        markup = known.get(key)
    if markup is None:
        markup = _read_markup(tokenizer, source, variables)
        if _markup_bytes(markup) <= _MARKUP_CACHE_BYTES:
            with _markups_lock:
                if sum(map(_markup_bytes, [markup, *known.values()])) > _MARKUP_CACHE_BYTES:
                    known.clear()
                known[key] = markup
    return markup


def _markup_bytes(markup: Markup) -> int:
    return sum(map(sys.getsizeof, markup))


def _read_markup(tokenizer: Any, source: str, variables: str) -> Markup:
    def render(*messages: Message, asking: bool = False, parts: bool) -> str:
        chat, options = [_spelt(message, parts, False) for message in messages], json.loads(variables)
        with suppress(Exception):
            return tokenizer.apply_chat_template(
                chat, chat_template=source, add_generation_prompt=asking, tokenize=False, **options
            )
        return ""

    question, follow_up = ({"role": "user", "content": mark} for mark in (_QUESTION, _FOLLOW_UP))
    answer = {"role": "assistant", "content": _ANSWER}
    parts = _QUESTION not in render(question, parts=False) and _QUESTION in render(question, parts=True)
    opening, _, asking = render(question, asking=True, parts=parts).rpartition(_QUESTION)
    before_answer, _, ending = _after(render(question, answer, parts=parts), _QUESTION).partition(_ANSWER)
    before_earlier, _, later = _after(
        render(question, answer, follow_up, asking=True, parts=parts), _QUESTION
    ).partition(_ANSWER)
    reasoned = _after(render(question, answer | {"reasoning_content": _THOUGHT}, parts=parts), _QUESTION)
    before_reasoning, found, after_reasoning = reasoned.partition(_ANSWER)[0].partition(_THOUGHT)
    header = re.split(f"{_OPEN}|{_CLOSE}", _shared_start(asking, before_earlier))[0]
    between_turns = later.partition(_FOLLOW_UP)[0]
    return Markup(
        parts,
        opening,
        asking,
        header,
        before_answer,
        ending,
        between_turns,
        found and before_reasoning,
        after_reasoning,
    )


@cache
def _reserved_names(kind: Any) -> set[str]:
    return {*inspect.signature(kind.apply_chat_template).parameters, "messages"} - {"tools", "documents"}


def _spelt(message: Message, as_parts: bool, knows_developer: bool) -> Message:
    """Rewrite messages for a template. Templates differ in their reasoning field and in the form of content."""
    message = dict(message)
    if "reasoning_content" in message:
        message |= dict.fromkeys(REASONING_FIELDS, message["reasoning_content"])
    if as_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    if message["role"] == "developer" and not knows_developer:
        message["role"] = "system"
    return message


def _with_json_text(message: Message) -> Message:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    calls = [
        call | {"function": call["function"] | {"arguments": text(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    content = {"content": text(message["content"])} if message["role"] == "tool" else {}
    return message | content | ({"tool_calls": calls} if calls else {})


def _after(text: str, mark: str) -> str:
    return text.rpartition(mark)[2] if mark in text else ""


def _shared_start(first: str, second: str) -> str:
    return _HALF_A_TAG.sub("", commonprefix([first, second]))  # noqa: RUF071


def _starting_with(markup: str, text: str) -> int | None:
    """Where `markup` ends, if `text` starts with it. A model's spacing may differ from its template's."""
    match = re.match(r"\s*" + r"\s*".join(map(re.escape, markup.split())), text)
    return match.end() if match and markup.strip() else None
