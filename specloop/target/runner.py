"""The ways to run a model over flat tokens: by its own modules, compiled, or as a flattened trace."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from specloop.errors import SpecloopError
from specloop.target.compiling import as_one_op, compile_layers
from specloop.target.flat import attend_without_cache, flatten
from specloop.target.matmul import pack_linears, require_used
from specloop.target.taps import Taps
from specloop.target.tracing import Untraceable


class Runner:
    """execution  "traced", "compiled" or "modules", the last with the reason if a trace was tried.
    matmul     the linear layers, counted by product.
    """

    def __init__(self, model: PreTrainedModel, taps: Taps, *, matmul: str, compile: bool) -> None:
        self._model, self._taps = model, taps
        self._flat: Callable[..., Tensor] | None = None
        self.execution = "compiled" if compile else "modules"
        if compile:
            if matmul not in ("auto", "torch"):
                raise SpecloopError(f"target.compile uses torch's own products, so target.matmul cannot be {matmul!r}")
            if not taps.layers:
                raise SpecloopError(f"target.compile needs the layers of {type(model).__name__} to be in one list")
            compile_layers(taps.layers)
        elif matmul != "torch" and model.device.type == "cpu":
            try:
                self._flat, used = flatten(model, partial(self._by_modules, taps.all), self._example, matmul)
            except Untraceable as reason:
                self.execution = f"modules, because {reason}"
            else:
                self.execution, self.matmul = "traced", require_used(matmul, used)
                return
        self.matmul = pack_linears(model, "torch" if compile else matmul)

    def __call__(
        self, tokens: Tensor, positions: Tensor, scored: Tensor, attend: Callable[..., Tensor], taps: Sequence[int]
    ) -> tuple[Tensor, Tensor | None]:
        """[T], [T] and [S] -> the logits [S, V] of the scored tokens, and the taps side by side [T, taps * hidden]."""
        self._taps.check(taps)
        states: dict[int, Tensor] = {}

        def keep(tap: int, state: Tensor) -> None:
            if tap in taps:
                states[tap] = state.flatten(0, -2)

        inputs = tokens[None], positions[None], scored
        if self._flat:
            logits = self._flat(*inputs, attend, keep)
        elif self.execution == "compiled":
            with as_one_op(attend) as op:
                logits = self._by_modules(taps, *inputs, op, keep)
        else:
            logits = self._by_modules(taps, *inputs, attend, keep)
        return logits[0], torch.cat([states[tap] for tap in taps], dim=-1) if taps else None

    def _by_modules(
        self,
        taps: Sequence[int],
        tokens: Tensor,
        positions: Tensor,
        scored: Tensor,
        attend: Callable[..., Tensor],
        keep: Callable[[int, Tensor], None],
    ) -> Tensor:
        with self._taps.watching(taps, keep):
            return self._model(
                input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=scored, specloop=attend
            ).logits

    def _example(self, count: int) -> tuple[Any, ...]:
        order = torch.arange(count)
        known = len(self._model.get_input_embeddings().get_parameter("weight"))
        return (order[None] * 37 + 101) % known, order[None] // 2 + 1, order[::2], attend_without_cache, lambda *_: None
