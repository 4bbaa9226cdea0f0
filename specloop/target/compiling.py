"""`torch.compile` of each decoder layer. Equal layers share one compiled graph, in which attention is one opaque op.

One graph serves a single token, and is compiled on first use. Another serves any other count, and is compiled at load.
On a CPU it needs a C++ compiler, and its matmuls are `F.linear`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

# An op takes only tensors and numbers, so the cache and the layouts of the pass reach it this way.
_attention: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


def compile_layers(layers: Iterable[nn.Module]) -> None:
    """Their hooks, and so the taps, stay outside. The default mode makes no CUDA graph: the engine captures its own."""
    for layer in layers:
        vars(layer)["forward"] = torch.compile(layer.forward, dynamic=True)


@contextmanager
def as_one_op(attention: Callable[..., Tensor]) -> Iterator[Callable[..., Tensor]]:
    """Yields what compiled layers call in place of `attention`."""
    token = _attention.set(attention)
    try:
        yield _attend
    finally:
        _attention.reset(token)


def _attend(query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any) -> Tensor:
    return _attend_op(query, key, value, options.get("scaling"), options.get("softcap"), options.get("s_aux"))


@torch.library.custom_op("specloop::attend", mutates_args=())
def _attend_op(
    query: Tensor, key: Tensor, value: Tensor, scaling: float | None, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """It writes the cache, which no compiled code reads. Each call needs the last one's result, so the order holds."""
    output = _attention.get()(query, key, value, None, scaling=scaling, softcap=softcap, s_aux=sinks)
    return output.to(value.dtype).contiguous()


@_attend_op.register_fake
def _attend_shape(query: Tensor, key: Tensor, value: Tensor, *_options: Any) -> Tensor:
    return value.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
