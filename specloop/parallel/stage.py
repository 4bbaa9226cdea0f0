"""One pipeline stage of an unmodified model.

Every rank calls the model's own `forward`. The layers of other stages are replaced by modules without weights, and
hooks put the previous stage's states in their place. Whatever a rank cannot know is NaN, so a family that reads such
a value fails the check at load and cannot go wrong in silence.

The first stage holds the embedding table, and the leader holds `lm_head`. The leader also reads the embedding table if
it is tied, or when a draft head borrows it.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from specloop.compat.transformers import ignore_unexpected_keys
from specloop.errors import SpecloopError
from specloop.parallel.replica import Replica
from specloop.target.taps import AbsentLayer, Taps


def stage_layers(layers: int, stages: int, stage: int) -> range:
    """The first stages take the remainder, because the last also holds the drafter."""
    if stages > layers:
        raise SpecloopError(f"parallel.pipeline is {stages}, but the target has only {layers} layers")
    each, extra = divmod(layers, stages)
    start = stage * each + min(stage, extra)
    return range(start, start + each + (stage < extra))


def layers_of(model: PreTrainedModel) -> nn.ModuleList:
    layers = Taps(model, model.config.get_text_config().num_hidden_layers).layer_list
    if layers is None:
        raise SpecloopError(f"{type(model).__name__} cannot be split: its layers are not in one list")
    return layers


def name_of(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)


def keep_only(model: PreTrainedModel, own: range, *, embedding: bool, head: bool) -> None:
    """Remove the other layers and the tables not named. Norms and position tables are small, and stay."""
    layers = layers_of(model)
    for index, layer in enumerate(layers):
        if index not in own:
            layers[index] = AbsentLayer(layer)
    tied = bool(model.all_tied_weights_keys)
    if not (tied and (embedding or head)):  # a checkpoint may store a tied table under either name
        model.all_tied_weights_keys = {}
        if not embedding:
            model.set_submodule(name_of(model, table := model.get_input_embeddings()), AbsentEmbedding(table))
        if not head:
            drop_head(model)
    # The other ranks' tensors. A checkpoint may spell their names without the model's prefix.
    absent = [name for name, module in model.named_modules() if isinstance(module, AbsentLayer | _AbsentTable)]
    ends = [re.search(r"[^.]+(\.\d+)?$", name) for name in absent]
    ignore_unexpected_keys(model, [rf"(^|\.){re.escape(end[0])}\." for end in ends if end])


def drop_head(model: PreTrainedModel) -> None:
    if not isinstance(head := model.get_output_embeddings(), AbsentHead):
        model.set_submodule(name_of(model, head), AbsentHead(head))


class _AbsentTable(nn.Module):
    def __init__(self, table: Any) -> None:
        super().__init__()
        self._shape = table.weight.shape
        self.register_buffer("_like", torch.empty((), dtype=table.weight.dtype), persistent=False)

    def _unknown(self, *shape: int) -> Tensor:
        return self.get_buffer("_like").new_full(shape, torch.nan)

    @property
    def weight(self) -> nn.Parameter:
        return nn.Parameter(self._unknown().expand(self._shape), requires_grad=False)


class AbsentHead(_AbsentTable):
    def forward(self, states: Tensor) -> Tensor:
        return self._unknown(*states.shape[:-1], self._shape[0])


class AbsentEmbedding(_AbsentTable):
    """A stand-in for the embedding table. It calls `fetch` to read the real table when a draft head borrows it."""

    fetch: Callable[[], nn.Parameter] | None = None

    def forward(self, tokens: Tensor) -> Tensor:
        return self._unknown(*tokens.shape, self._shape[1])

    @property
    def weight(self) -> nn.Parameter:
        return self.fetch() if self.fetch else super().weight


class Handover:
    """Carries one message over each cut: the next layer's input, and the taps that come before it."""

    def __init__(self, model: PreTrainedModel, own: range, replica: Replica) -> None:
        self.taps: Sequence[int] = ()
        self._own, self._replica, self._family = own, replica, type(model).__name__
        self._states: dict[int, Tensor] = {}
        layers = layers_of(model)
        self._last = len(layers) - 1

        # A function, which a copy of the model shares. It would copy a bound method's object, process groups and all.
        def before(index: int, _layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
            if args:
                return (self._input_of(index, args[0]), *args[1:]), kwargs
            return args, {**kwargs, "hidden_states": self._input_of(index, kwargs["hidden_states"])}

        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(before, index), with_kwargs=True)
        layers[own[-1]].register_forward_hook(lambda _layer, _args, output: self._check_output(output))

    def _carried(self, cut: int) -> list[int]:
        return sorted({cut, *(tap for tap in self.taps if 0 <= tap < cut)})

    def _input_of(self, index: int, hidden: Tensor) -> Tensor:
        start, stop = self._own.start, self._own.stop
        if index == 0:
            self._form = hidden.shape, hidden.dtype
            if start:
                carried = self._carried(start)
                message = self._replica.receive(hidden.new_empty(len(carried), *hidden.shape))
                self._states = dict(zip(carried, message, strict=True))
        if start and index <= start:
            hidden = self._states.get(index, hidden)
        elif index == stop or index in self.taps:
            self._states[index] = hidden
        if index == stop:
            self._replica.send(torch.stack([self._states[tap] for tap in self._carried(stop)]))
            hidden = torch.full_like(hidden, torch.nan)
        if index == self._last:
            self._states = {}
        return hidden

    def _check_output(self, output: object) -> None:
        if not isinstance(output, Tensor) or (output.shape, output.dtype) != self._form:
            raise SpecloopError(
                f"{self._family} cannot be split into stages: its layers hand on something other than one hidden state"
            )
