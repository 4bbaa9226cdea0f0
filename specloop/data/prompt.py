"""What every reader and layout comes down to."""

from dataclasses import dataclass, field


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
