"""Turns a prompt into the model's tokens. Evaluation and training both use it, for files and Python input alike."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from specloop.data.layouts import as_prompt
from specloop.data.prompt import Message, Prompt, with_defaults
from specloop.data.template import DATE_KEY, ChatTemplate, closing_tag
from specloop.errors import SpecloopError
from specloop.findings import Finding

if TYPE_CHECKING:
    from specloop.target import Target

_KEPT_OR_REFUSED = ("the system message", "the tools", "tool calls", "tool results")
_TAIL_TOKENS = 24  # enough for an opening tag, spelt byte by byte


class Example(NamedTuple):
    """A training text, with a mask of the assistant's tokens."""

    token_ids: list[int]
    loss_mask: list[bool]


class Conversation:
    """A prompt's turns, each asked with the answers so far. `prompt` is in any form that `as_prompt` takes.

    remarks  notes on data that did not reach the model or the loss, or that was reinterpreted.
    """

    def __init__(
        self,
        target: "Target",
        prompt: Any,
        index: int = 0,
        *,
        system: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        has_reply: bool = False,
    ) -> None:
        self.prompt = with_defaults(as_prompt(prompt, index, has_reply=has_reply), system, template_kwargs)
        self.source, self.remarks = source_of(prompt, index), dict[str, None]()
        self.answers: list[Message] = []
        self._target, self._is_row = target, isinstance(prompt, Prompt)
        for name in self.prompt.unread:
            self.remark(f"{name} was not applied")

    @property
    def finished(self) -> bool:
        return len(self.answers) == len(self.prompt.turns)

    def remark(self, text: str) -> None:
        self.remarks[text] = None

    def prompt_ids(self) -> list[int]:
        """The prompt tokens of the next turn."""
        if not (ids := self._prompt_ids()):
            raise SpecloopError("it is empty")
        size = self._target.vocab_size
        if outside := [token for token in self.prompt.input_ids or ids if not 0 <= token < size]:
            raise SpecloopError(f"token id {outside[0]} is outside the vocabulary (0 to {size - 1})")
        return ids

    def reasoning_end(self, prompt_ids: Sequence[int]) -> str | None:
        """The text that ends the reasoning which this prompt opens, or None if the answer starts at once."""
        if not self.prompt.input_ids and self._template is not None and not self._is_rendered:
            return self._template.reasoning_end()
        tail = self._decode(prompt_ids[-_TAIL_TOKENS:]).rstrip()
        close = closing_tag(tail)
        return close if close and tail.endswith(close.replace("/", "")) else None

    def answer(self, token_ids: Sequence[int], text: str, stop: Sequence[str] = ()) -> None:
        """Take the model's answer to the turn just asked. Its `text` ends before a `stop` string."""
        message: Message = {"role": "assistant", "content": text}
        if len(self.answers) + 1 < len(self.prompt.turns) and self._template is not None:
            ended = bool(token_ids) and token_ids[-1] in self._target.eos_ids
            written = self._continuation(token_ids[: len(token_ids) - ended])
            written = written[: min((written.index(each) for each in stop if each in written), default=None)]
            text = text.removesuffix(self._continuation(token_ids[-1:])) if ended else text
            message, unclosed = self._template.to_message(written, text)
            if unclosed:
                self.remark("an answer ended inside its reasoning, so the next turn follows an empty reply")
        self.answers.append(message)

    def examples(self) -> list[Example]:
        """The row's own answers, each after the very prompt that asks for it, up to its end-of-turn token.

        That is one text, unless the template rewrites earlier turns, as those that drop old reasoning do. Then each
        reply that it rewrites gets a text of its own.
        """
        prompt = self.prompt
        if prompt.input_ids:
            return [Example(list(prompt.input_ids), list(prompt.loss_mask))] if any(prompt.loss_mask) else []
        if prompt.chat and not self._tokenizer.chat_template:
            raise SpecloopError(f"{self._target.name} has no chat template, which train.data.answers=given needs")
        if (template := self._template) is None or self._is_rendered:
            return self._raw_examples()
        messages = [*self._messages(), *self._replies]
        texts: list[tuple[str, list[range]]] = []
        examples = []
        for index in range(len(messages) - 1, 0, -1):
            if messages[index]["role"] != "assistant":
                continue
            if messages[index].get("weight") == 0:
                continue
            text, start, as_asked = template.with_reply(messages[: index + 1])
            if not as_asked:
                self.remark("a reply is not in the reasoning mode that the prompt opens, and was learned in its own")
            if not self._is_written(messages[index], text[start:]):
                continue
            if template.sanitizes or not self._tokenizer.is_fast:
                examples.append(self._appended(template, messages[:index], text))
                continue
            if not texts or not texts[-1][0].startswith(text):
                texts.append((text, []))
            texts[-1][1].append(range(start, len(text)))
        return examples + [self._marked(text, replies, add_special_tokens=False) for text, replies in texts]

    @property
    def _tokenizer(self) -> Any:
        if self._target.tokenizer is None:
            name = self._target.name
            raise SpecloopError(f"{name} has no tokenizer; pass token ids, or use Target(model, tokenizer=...)")
        return self._target.tokenizer

    @cached_property
    def _template(self) -> ChatTemplate | None:
        """The chat template, or None if the prompt is plain text to continue."""
        if self.prompt.chat and self._tokenizer.chat_template:
            return ChatTemplate(self._tokenizer, self.prompt.template_kwargs, self._target.name)
        if self.prompt.chat and not self._is_row:
            raise SpecloopError(f"{self._target.name} has no chat template; pass plain text (data.chat=false)")
        return None

    @cached_property
    def _any_template(self) -> ChatTemplate | None:
        """The template that may already have rendered a plain-text prompt."""
        return self._template or (ChatTemplate(self._tokenizer, {}) if self._tokenizer.chat_template else None)

    @cached_property
    def _is_rendered(self) -> bool:
        prompt, template = self.prompt, self._template
        return bool(
            template and prompt.may_be_rendered and len(prompt.turns) == 1 and template.is_rendered(prompt.turns[0])
        )

    @property
    def _replies(self) -> tuple[Message, ...]:
        prompt = self.prompt
        given = () if prompt.reply is None else ({"role": "assistant", "content": prompt.reply},)
        return (prompt.reply_messages or given) if len(prompt.turns) == 1 else ()

    def _messages(self) -> list[Message]:
        prompt = self.prompt
        first, *rest = prompt.exchange or [{"role": "user"}]
        messages = [*prompt.context, {**first, "content": prompt.turns[0]}, *rest]
        for answer, turn in zip(self.answers, prompt.turns[1:], strict=False):
            messages += [answer, {"role": "user", "content": turn}]
        return messages

    def _prompt_ids(self) -> list[int]:
        if self.prompt.input_ids:
            return self._tokenised_prompt()
        messages = self._messages()
        if (template := self._template) is None or self._is_rendered:
            self._remark_on_raw_text()
            if template is not None:
                return self._encode(self._rendered_prompt(template))
            return self._encode("\n\n".join(str(message["content"]) for message in messages))
        ids = template.prompt_ids(messages)
        if not self.answers:
            self._check_chat(template, messages)
        return ids

    def _tokenised_prompt(self) -> list[int]:
        """The tokens before the row's last answer."""
        ids, mask, (text,) = self.prompt.input_ids, self.prompt.loss_mask, self.prompt.turns
        self._remark_on_raw_text()
        if text and self._target.tokenizer is not None and min(ids) >= 0:
            words, decoded = "".join(text.split()), "".join(self._decode(ids, skip_special_tokens=True).split())
            if decoded not in words and words not in decoded and words not in "".join(self._decode(ids).split()):
                raise SpecloopError(
                    "input_ids do not decode to the row's text, so they may be another tokenizer's; remove either"
                )
        starts = (index for index, (before, now) in enumerate(pairwise(mask), 1) if now and not before)
        return list(ids[: max(starts, default=None)])

    def _rendered_prompt(self, template: ChatTemplate) -> str:
        text = self.prompt.turns[0]
        before, header, answer = text.rpartition(template.markup.header)
        if header and set(self._tokenizer.encode(answer, add_special_tokens=False)) & set(self._target.eos_ids):
            return before + template.markup.asking
        return text

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=self._lacks_special_tokens(text), verbose=False)

    def _lacks_special_tokens(self, text: str) -> bool:
        """Whether the tokenizer must add special tokens. Rendered text already has any BOS that the model expects."""
        bos = self._tokenizer.bos_token
        if bos and text.lstrip().startswith(bos):
            return False
        if not self._tokenizer.num_special_tokens_to_add() or (template := self._any_template) is None:
            return True
        return not template.is_rendered(text) or bool(bos and template.markup.opening.startswith(bos))

    def _decode(self, token_ids: Sequence[int], **options: bool) -> str:
        return self._tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False, **options)

    def _continuation(self, token_ids: Sequence[int]) -> str:
        """Decode tokens that continue a text. A word goes first, since SentencePiece drops a leading space."""
        word = self._tokenizer.encode("a", add_special_tokens=False)
        return self._decode([*word, *token_ids]).removeprefix(self._decode(word))

    def _remark_on_raw_text(self) -> None:
        if self.prompt.chat and not self.prompt.input_ids and self._template is None:
            self.remark(f"{self._target.name} has no chat template, so the prompt was continued as plain text")
        if "tools" in self.prompt.template_kwargs:
            raise SpecloopError("tools need a chat template, and none applies to this prompt")
        if unread := self._unmet(self.prompt.template_kwargs, reasons=False):
            self.remark(f"no chat template applies, so {', '.join(unread)} had no effect")
        if self.prompt.context and self._is_rendered:
            self.remark("system was not applied")

    def _check_chat(self, template: ChatTemplate, messages: Sequence[Message]) -> None:
        """Refuse what the model would not see. Templates drop earlier reasoning by design."""
        dropped = template.dropped(messages)
        if lost := [kind for kind in dropped if kind in _KEPT_OR_REFUSED]:
            raise SpecloopError(f"the chat template of {self._target.name} ignores {' and '.join(lost)}")
        if unread := self._unmet(template.unread_kwargs(), reasons=template.reasoning_end() is not None):
            raise SpecloopError(f"the chat template of {self._target.name} ignores {' and '.join(unread)}")
        for kind in dropped:
            if kind not in ("earlier reasoning", "text of assistant messages"):
                self.remark(_dropped(kind))
        if self._is_row and any(first["role"] == second["role"] == "user" for first, second in pairwise(messages)):
            self.remark('consecutive user messages were asked together; list them as "turns" to have each answered')

    def _unmet(self, unread: Iterable[str], *, reasons: bool) -> list[str]:
        """The unread template variables that matter. A prompt may rightly have no date, or open no reasoning."""
        met = [DATE_KEY]
        if self.prompt.template_kwargs.get("enable_thinking") == reasons:
            met.append("enable_thinking")
        return [name for name in unread if name not in met]

    def _is_written(self, reply: Message, written: str) -> bool:
        """Whether the template wrote anything of a reply. An empty one would teach the drafter to stop at once."""
        pieces = {
            "a reply's text": reply["content"].replace("</think>", "<think>").split("<think>"),
            "a reply's reasoning": [reply.get("reasoning_content", "")],
            "tool calls": [call["function"]["name"] for call in reply.get("tool_calls", ())],
        }
        found = [(kind, text.strip() in written) for kind, texts in pieces.items() for text in texts if text.strip()]
        for kind, is_there in found:
            if not is_there:
                self.remark(_dropped(kind))
        return not found or bool(reply["content"].strip()) or any(is_there for _, is_there in found)

    def _raw_examples(self) -> list[Example]:
        """Training examples from a text and its completion, or from a chat that is already rendered."""
        text, template = self.prompt.turns[0], self._any_template
        replies = template.rendered_replies(text) if template and template.is_rendered(text) else []
        if self._replies:
            ending = template.markup.ending if template and replies else self._tokenizer.eos_token or ""
            start, text = len(text), text + self._replies[0]["content"].removesuffix(ending) + ending
            replies.append(range(start, len(text)))
        example = self._marked(text, replies, add_special_tokens=self._lacks_special_tokens(text))
        return [example] if any(example.loss_mask) else []

    def _marked(self, text: str, replies: Iterable[range], **options: bool) -> Example:
        encoded = self._tokenizer(text, return_offsets_mapping=True, verbose=False, **options)
        ids, ends = encoded["input_ids"], list(accumulate((end for _, end in encoded["offset_mapping"]), max))
        mask = [False] * len(ids)
        for reply in replies:
            first = bisect_right(ends, reply.start)
            count = self._up_to_eos(ids[first : bisect_right(ends, reply.stop)])
            mask[first : first + count] = [True] * count
        return Example(ids, mask)

    def _appended(self, template: ChatTemplate, earlier: Sequence[Message], text: str) -> Example:
        """For a tokenizer whose offsets cannot be had: the prompt's own tokens, then the reply's."""
        asked = template.render(earlier, asking=True)
        whole, before = (self._tokenizer.encode(each, add_special_tokens=False) for each in (text, asked))
        shared, prompt_ids = len(commonprefix([whole, before])), template.prompt_ids(earlier)  # noqa: RUF071
        head, reply = prompt_ids[: len(prompt_ids) - len(before) + shared], whole[shared:]
        count = self._up_to_eos(reply)
        return Example(head + reply, [False] * len(head) + [index < count for index in range(len(reply))])

    def _up_to_eos(self, ids: Sequence[int]) -> int:
        """The number of tokens up to and including the first EOS. Decoding stops there, whatever the template adds."""
        ends = [index for index, token in enumerate(ids, 1) if token in self._target.eos_ids]
        if len(ends) > 1 and not self._is_rendered and self._decode(ids[ends[0] : ends[-1] - 1]).strip():
            self.remark("a reply holds an end-of-turn token, and what follows that was not learned")
        return ends[0] if ends else len(ids)


def source_of(prompt: Any, index: int) -> str:
    """The name of a prompt in errors and notes."""
    return f"{prompt.source or 'prompt'} (id {prompt.id})" if isinstance(prompt, Prompt) else f"prompt {index}"


def count_remarks(conversations: Sequence[Conversation], rows: str = "prompts") -> list[Finding]:
    sources: dict[str, list[str]] = {}
    for conversation in conversations:
        for remark in conversation.remarks:
            sources.setdefault(remark, []).append(conversation.source)
    counts = [
        f"In {len(found)} of {len(conversations)} {rows}, {remark}. The first is {found[0]}."
        if len(conversations) > 1
        else f"In one prompt, {remark}."  # unnamed, or a server's notes would grow with each request
        for remark, found in sources.items()
    ]
    return [Finding("partly_used_rows", count) for count in counts]


def _dropped(kind: str) -> str:
    return f"the chat template leaves out {kind}"
