"""Hidden states for drafters that learn from the target's features."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from specloop.errors import SpecloopError


class Taps:
    """Tap i is transformers' `hidden_states[i]`: the input of layer i, or for i = L the output of the final norm."""

    def __init__(self, model: nn.Module, layer_count: int) -> None:
        self._count = layer_count
        stacks = (
            (parent, child)
            for parent in model.modules()
            for child in parent.children()
            if isinstance(child, nn.ModuleList) and len(child) == layer_count
        )
        self._stack = max(stacks, key=lambda pair: sum(p.numel() for p in pair[1].parameters()), default=None)

    @contextmanager
    def capture(self, taps: Sequence[int]) -> Iterator[dict[int, Tensor]]:
        """Yields a dict that the forward pass fills with [T, hidden] for each tap."""
        states: dict[int, Tensor] = {}

        def before_layer(tap: int, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            states[tap] = (args[0] if args else kwargs["hidden_states"]).flatten(0, -2)

        def after_decoder(_module: nn.Module, _args: tuple[Any, ...], output: Any) -> None:
            states[self._count] = output[0].flatten(0, -2)

        with ExitStack() as hooks:
            for tap in set(taps):
                if self._stack is None or not 0 <= tap <= self._count:
                    raise SpecloopError(f"tap {tap} is not one of the target's hidden states, 0 to {self._count}")
                decoder, layers = self._stack
                if tap == self._count:
                    hooks.enter_context(decoder.register_forward_hook(after_decoder))
                else:
                    hooks.enter_context(
                        layers[tap].register_forward_pre_hook(partial(before_layer, tap), with_kwargs=True)
                    )
            yield states
