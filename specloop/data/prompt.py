"""`Prompt`, which every reader produces, and the record of bad rows."""

import reprlib
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import Any

from specloop.errors import SpecloopError, require_choice
from specloop.findings import Finding

Message = dict[str, Any]

_ROWS_IN_A_NOTE = 3


@dataclass(frozen=True)
class Prompt:
    """One row of prompt data: a single request, or several turns of one conversation."""

    id: str | int
    """The row's own id, else its 0-based index."""
    category: str
    """The row's category, else "all"."""
    turns: tuple[str, ...]
    """User turns, which the model answers one after another."""
    context: tuple[Message, ...] = field(default=(), hash=False)
    """The messages that come before the first turn."""
    chat: bool = True
    """False for text to be continued without a chat template."""
    source: str = field(default="", compare=False)
    """Where the row starts, as "file:line"."""
    reply: str | None = field(default=None, compare=False)
    """The row's own answer to its last turn, if it has one as text. Only training on given answers reads it."""
    reply_messages: tuple[Message, ...] = field(default=(), compare=False)
    """The row's own answer as messages, with their reasoning and tool calls."""
    exchange: tuple[Message, ...] = field(default=(), hash=False)
    """The first turn as messages, if it is more than text: the user's message, then tool calls and their results."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Variables for the chat template, `tools` among them."""
    max_new_tokens: int | None = None
    """The row's own output limit, which overrides the run's."""
    input_ids: tuple[int, ...] = ()
    """The token ids of a tokenised row, used instead of `turns`."""
    loss_mask: tuple[bool, ...] = ()
    """Which of `input_ids` are the answer."""
    may_be_rendered: bool = field(default=False, compare=False)
    """Whether text already in the template's markup is used as it is. True for a file's rows if `chat` is unset."""
    unread: tuple[str, ...] = field(default=(), compare=False)
    """The run's settings that do not apply to this row: `system`, for text to continue."""
    reference: str | None = field(default=None, compare=False)
    """The right answer to the last turn, for task metrics: the row's reference field if it has one, else `reply`."""
    sampling: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The row's own fields of `Sampling`, each of which overrides the run's."""
    other_references: tuple[str, ...] = field(default=(), compare=False)
    """The other answers that are right, where the row lists several."""


class Prompts(list[Prompt]):
    """A list of prompts, and in `skipped_rows` the `source` and `reason` of each row that was left out.

    `loaded_with` holds the arguments of the `load_prompts` call that returned it, if one did.
    """

    def __init__(
        self,
        prompts: Iterable[Prompt] = (),
        skipped_rows: Iterable[dict[str, str]] = (),
        loaded_with: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(prompts)
        self.loaded_with = loaded_with
        self.skipped_rows = list(skipped_rows)


class BadRows:
    """Refuses the first bad row, or keeps a record of each. `earlier` are prompts whose skipped rows count too."""

    def __init__(self, policy: str, earlier: object = None, *, key: str = "data.bad_rows") -> None:
        require_choice(key, policy, ["refuse", "skip"])
        self._skips, self._key = policy == "skip", key
        self.skipped = list(earlier.skipped_rows) if isinstance(earlier, Prompts) else []

    def add(self, source: str, error: SpecloopError) -> None:
        if not self._skips:
            raise SpecloopError(f"{source}: {error} ({self._key}=skip skips and counts such rows)") from None
        self.skipped.append({"source": source, "reason": str(error)})

    def require_some(self, kept: Sized) -> None:
        if self.skipped and not len(kept):
            raise SpecloopError(f"no row is left. {self.findings()[0].message}")

    def findings(self) -> list[Finding]:
        if not (count := len(self.skipped)):
            return []
        first = "; ".join(f"{row['source']}: {row['reason']}" for row in self.skipped[:_ROWS_IN_A_NOTE])
        more = f"; and {count - _ROWS_IN_A_NOTE} more" if count > _ROWS_IN_A_NOTE else ""
        rows = "row was" if count == 1 else "rows were"
        return [Finding("skipped_rows", f"{count} bad {rows} skipped ({self._key}=skip): {first}{more}.")]


def check_chat_options(group: str, system: object, template_kwargs: object) -> None:
    if system is not None and not isinstance(system, str):
        raise SpecloopError(f"{group}system must be text or null, not {reprlib.repr(system)}")
    if template_kwargs is not None and not (
        isinstance(template_kwargs, Mapping) and all(isinstance(name, str) for name in template_kwargs)
    ):
        raise SpecloopError(
            f"{group}template_kwargs must be a mapping such as {{enable_thinking: false}}, "
            f"not {reprlib.repr(template_kwargs)}"
        )


def with_defaults(prompt: Prompt, system: str | None, template_kwargs: Mapping[str, Any] | None) -> Prompt:
    """Add the run's system message and template variables, where the row has none of its own."""
    if template_kwargs:
        prompt = replace(prompt, template_kwargs={**template_kwargs, **prompt.template_kwargs})
    if system is None or any(each["role"] in ("system", "developer") for each in (*prompt.context, *prompt.exchange)):
        return prompt
    if not prompt.chat:
        return replace(prompt, unread=(*prompt.unread, "system"))
    return replace(prompt, context=({"role": "system", "content": system}, *prompt.context))
