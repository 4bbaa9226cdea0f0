"""A prompt's turns, each asked with the answers so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from specloop.data import Prompt


@dataclass
class Conversation:
    index: int  # in the input
    prompt: Prompt
    templated: bool
    answers: list[str] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return len(self.answers) == len(self.prompt.turns)

    @property
    def source(self) -> str:
        turn = f", turn {len(self.answers) + 1}" if len(self.prompt.turns) > 1 else ""
        return f"{self.prompt.source or 'prompt'} (id {self.prompt.id}{turn})"

    def next_turn(self) -> str | Sequence[dict[str, str]]:
        """The chat so far; without a template, its messages with blank lines between them."""
        messages = list(self.prompt.context)
        for turn, answer in zip(self.prompt.turns, self.answers, strict=False):
            messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": answer}]
        messages.append({"role": "user", "content": self.prompt.turns[len(self.answers)]})
        return messages if self.templated else "\n\n".join(message["content"] for message in messages)
