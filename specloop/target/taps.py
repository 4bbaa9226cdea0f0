"""Hidden states for drafters that learn from the target's features."""

from collections.abc import Callable, Iterator, Sequence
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
            for parent in getattr(model, "get_decoder", lambda: model)().modules()
            for child in parent.children()
            if isinstance(child, nn.ModuleList) and len(child) == layer_count
        )
        self._stack = max(stacks, key=lambda pair: sum(p.numel() for p in pair[1].parameters()), default=None)

    @property
    def layer_list(self) -> nn.ModuleList | None:
        """The model's own list of decoder layers, if they are in one."""
        return self._stack[1] if self._stack else None

    @property
    def layers(self) -> Sequence[nn.Module]:
        return list(self._stack[1]) if self._stack else []

    @property
    def all(self) -> range:
        return range(self._count + 1 if self._stack else 0)

    def check(self, taps: Sequence[int]) -> None:
        for tap in taps:
            if tap not in self.all:
                raise SpecloopError(f"tap {tap} is not one of the target's hidden states, 0 to {self._count}")

    @contextmanager
    def watching(self, taps: Sequence[int], keep: Callable[[int, Tensor], None]) -> Iterator[None]:
        """Meanwhile, a forward pass calls `keep` with each of these taps and its state."""

        def before_layer(tap: int, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            keep(tap, args[0] if args else kwargs["hidden_states"])

        def after_decoder(_module: nn.Module, _args: tuple[Any, ...], output: Any) -> None:
            keep(self._count, output[0])

        with ExitStack() as hooks:
            for tap in set(taps):
                assert self._stack is not None
                decoder, layers = self._stack
                if tap == self._count:
                    hooks.enter_context(decoder.register_forward_hook(after_decoder))
                else:
                    hooks.enter_context(
                        layers[tap].register_forward_pre_hook(partial(before_layer, tap), with_kwargs=True)
                    )
            yield


class AbsentLayer(nn.Module):
    """Stands in for a decoder layer that is skipped, or that another rank holds."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        # Some models pick a layer's mask by one of its attributes.
        vars(self).update({key: value for key, value in vars(layer).items() if isinstance(value, str | int)})

    def forward(self, hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        return hidden_states
