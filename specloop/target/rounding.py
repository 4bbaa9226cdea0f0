"""Telling rounding from a fault in a deep model, one layer at a time.

Each layer's rounding grows through the later ones, so no fixed bound on the logits suits every depth. Here each layer
of the reference is given the checked pass's own input, and nothing builds up. The yardstick is the model's own: how
far that layer's output moves when the last bit of its input changes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from specloop.compat.transformers import is_routed
from specloop.errors import SpecloopError
from specloop.target.taps import AbsentLayer

HEADROOM = 3.0  # two right passes differ by less than this many times what they were once seen to
_DRAWS = 8
# In units of a layer's rounding. A right pass has a median near 0.4, and its worst token in any layer is under 2.
_WORST_ERROR, _MEDIAN_ERROR = 4.0, 1.25

Routes = dict[nn.Module, list[tuple[Tensor, Tensor]]]  # for each call of routed experts, its choices and their shares


@torch.inference_mode()
def layers_agree(
    layers: Sequence[nn.Module],
    checked: Callable[[], Sequence[Tensor]],
    reference: Callable[[], Tensor],
    tokens: Sequence[int] | None = None,
) -> bool:
    """Whether every layer of a pass differs from the reference's by no more than rounding, at every token.

    checked    gives its logits, and then each layer's input, [T, H].
    reference  runs `layers`, and gives the same logits.
    tokens     which of the T tokens the reference reads, in order, if not each of them once.

    It is false for a model whose layers do not simply hand on one hidden state, since nothing is then shown.
    """
    if not layers:
        return False
    try:
        errors = _layer_errors(layers, checked, reference, tokens)
    except (IndexError, KeyError, RuntimeError, SpecloopError, ValueError):
        return False
    return bool(errors.max() <= _WORST_ERROR and errors.median() <= _MEDIAN_ERROR)


def _layer_errors(
    layers: Sequence[nn.Module],
    checked: Callable[[], Sequence[Tensor]],
    reference: Callable[[], Tensor],
    order: Sequence[int] | None,
) -> Tensor:
    with _recording_routes(layers) as routes:
        logits, *inputs = checked()
    tokens = torch.tensor(order or range(len(inputs[0])), device=logits.device)
    inputs = [states[tokens] for states in inputs[: len(layers)]]
    # Quantised activations make an fp32 model as coarse as a bf16 one.
    last_bit = torch.finfo(logits.dtype if logits.itemsize < 4 else torch.bfloat16).eps
    generator = torch.Generator().manual_seed(0)

    with _following_routes(routes, tokens):
        expected = _results(layers, inputs, reference)
        draws = [_results(layers, [_shaken(x, last_bit, generator) for x in inputs], reference) for _ in range(_DRAWS)]

    errors = []
    for stage, found in enumerate([*inputs, logits]):
        if isinstance(layers[max(stage - 1, 0)], AbsentLayer):  # it is skipped, or another rank checks it
            continue
        right = _by_token(expected[stage])
        moved = [(_by_token(draw[stage]) - right).norm(dim=1) for draw in draws]
        # The result is itself rounded, and where one channel is massive, the draws may never move that channel.
        stored = [last_bit / 4 * right.norm(dim=1), last_bit * right.abs().amax(1)]
        rounding = torch.stack([*moved, *stored]).amax(0).clamp(min=1e-300)
        errors.append((_by_token(found) - right).norm(dim=1) / rounding)
    return torch.cat(errors)


def _shaken(x: Tensor, last_bit: float, generator: torch.Generator) -> Tensor:
    noise = torch.empty(x.shape).uniform_(-last_bit, last_bit, generator=generator)
    return (x.float() * (1 + noise.to(x.device))).to(x.dtype)


def _by_token(x: Tensor) -> Tensor:
    return x.double().nan_to_num(0, 0, 0).flatten(0, -2)  # some families mask a logit with -inf


def _results(layers: Sequence[nn.Module], inputs: Sequence[Tensor], reference: Callable[[], Tensor]) -> list[Tensor]:
    """What reaches each layer, where `inputs` then takes its place; and last the logits."""
    arrived: dict[int, Tensor] = {}

    def exchange(index: int, _layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        arrived[index] = args[0] if args else kwargs["hidden_states"]
        given = inputs[index].reshape_as(arrived[index]).to(arrived[index].dtype, copy=True)
        return ((given, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": given})

    with ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hook = partial(exchange, index)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
        logits = reference()
    return [*(arrived[index] for index in range(len(layers))), logits]


@contextmanager
def _recording_routes(layers: Sequence[nn.Module]) -> Iterator[Routes]:
    routes: Routes = defaultdict(list)

    def record(experts: nn.Module, args: tuple[Any, ...]) -> None:
        if len(args) == 3:
            routes[experts].append((args[1], args[2]))

    with ExitStack() as hooks:
        for module in nn.ModuleList(layers).modules():
            if is_routed(module):
                hooks.enter_context(module.register_forward_pre_hook(record))
        yield routes


@contextmanager
def _following_routes(routes: Routes, tokens: Tensor) -> Iterator[None]:
    """Rounding can change a router's choice, and that is no fault. So the reference takes the recorded choices."""

    def follow(experts: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        choices, shares = (torch.cat(parts)[tokens] for parts in zip(*routes[experts], strict=True))
        return args[0], choices, shares

    with ExitStack() as hooks:
        for experts in routes:
            hooks.enter_context(experts.register_forward_pre_hook(follow))
        yield
