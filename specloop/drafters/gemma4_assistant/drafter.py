"""A Gemma 4 assistant's settings."""

from typing import Any

from specloop.drafters.cacheless import CachelessDrafter
from specloop.drafters.gemma4_assistant.config import fresh_config
from specloop.drafters.gemma4_assistant.head import Gemma4AssistantHead
from specloop.errors import SpecloopError, require_int
from specloop.target import Target


class Gemma4Assistant(CachelessDrafter):
    """A Gemma 4 assistant: a few query-only layers that attend to the target's KV cache.

    It loads a published assistant, or trains that design for any target with attention layers. A fresh head has
    `layers` layers (default: 2). `CachelessDrafter` describes the other options.

    For a Gemma 4 target, `save` writes transformers' layout, which has no reduced vocabulary. After training with
    `vocab_size`, other programs therefore also score tokens that the head never learned. For any other target, only
    specloop reads the export.
    """

    head_class = Gemma4AssistantHead

    def __init__(self, *, layers: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        if layers is not None:
            require_int("drafter.layers", layers, 1)
        self._layers = layers

    def fresh_config(self, target: Target) -> dict[str, Any]:
        return fresh_config(target, self._layers or 2)

    def check_config(self, stored: dict[str, Any]) -> None:
        count = stored["text_config"]["num_hidden_layers"]
        if self._layers not in (None, count):
            raise SpecloopError(f"drafter.layers is {self._layers}, but the checkpoint's is {count}; leave it unset")
