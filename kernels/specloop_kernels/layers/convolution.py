"""A causal depthwise convolution over a tree: a node's window is its nearest ancestors, then the text's end.

The tree op only reads the committed state. The commit then advances that state along the accepted path, in one launch
for all layers. An idle request's state is not changed.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import native
from ..backend import state_backend
from ..checks import FLOATS, STATE_FLOATS, check, check_path, check_rows, check_visible
from ..runtime import block_size, cdiv, jit, launch, next_power_of_2, tl, token_rows


def tree_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    inputs: Tensor,
    visible: Tensor,
    *,
    silu: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The outputs [B, n, C] of the last n of a tree's m nodes.

    x        [B, n, C]
    weight   [W, C], with the node's own tap last; `bias` is [C].
    state    [B, W - 1, C], fp32 or fp64: the text's last inputs, oldest first. It is only read.
    inputs   [B, M, C] holds the earlier nodes' x, and gains the new ones. M is at least m.
    visible  [B, n, m] bool: each new node's ancestors and itself. One that sees nothing is absent, and outputs 0.
    """
    _check(x, weight, bias, state)
    check("inputs", inputs, (len(x), "M", x.shape[2]), state.dtype, state.device)
    check_rows("inputs", inputs, 1)
    check_visible(visible, x, inputs.shape[1])
    return _convolve(x, weight, bias, state, inputs, visible, silu, backend)


def prefill_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    counts: Tensor,
    *,
    silu: bool = False,
    backend: str = "auto",
) -> Tensor:
    """`tree_convolution` of the first `counts` [B] of n tokens of text. `state` advances past them, in place."""
    _check(x, weight, bias, state)
    check("counts", counts, state.shape[:1], device=state.device)
    output = _convolve(x, weight, bias, state, None, counts, silu, backend)
    _commit(state[None], token_rows(x).unflatten(0, x.shape[:2])[None], None, counts, backend)
    return output


def commit_convolution(states: Tensor, inputs: Tensor, path: Tensor, count: Tensor, *, backend: str = "auto") -> None:
    """Advance every layer's state [L, B, W - 1, C] along the first `count` [B] nodes of `path` [B, N], in place.

    `inputs` [L, B, M, C] are those that `tree_convolution` left.
    """
    check("states", states, "LBWC", STATE_FLOATS)
    check_rows("states", states, 2)
    check("inputs", inputs, (*states.shape[:2], "M", states.shape[3]), states.dtype, states.device)
    check_rows("inputs", inputs, 2)
    check_path(path, count, states)
    _commit(states, inputs, path.contiguous(), count, backend)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> None:
    check("state", state, "BWC", STATE_FLOATS)
    check_rows("state", state, 1)
    (batch, held, channels), device = state.shape, state.device
    check("x", x, (batch, "n", channels), FLOATS, device)
    check("weight", weight, (held + 1, channels), FLOATS, device)
    if bias is not None:
        check("bias", bias, (channels,), FLOATS, device)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    inputs: Tensor | None,
    extent: Tensor,
    silu: bool,
    backend: str,
) -> Tensor:
    """With `inputs`, `extent` is a tree's `visible`. Without, it is the `counts` of text."""
    (batch, new, channels), way = x.shape, state_backend(backend, state)
    if way == "torch":
        return _convolve_torch(x, weight, bias, state, inputs, extent, silu)
    rows, nodes = token_rows(x), new if inputs is None else extent.shape[2]
    if way == "native":
        rows, weight, bias = rows.float(), weight.float(), None if bias is None else bias.float()
    output, bias = rows.new_empty(x.shape), None if bias is None else bias.contiguous()
    held = state, state.stride(0), inputs, 0 if inputs is None else inputs.stride(0)
    arguments = rows, rows.stride(0), weight, *weight.stride(), bias, *held, extent.contiguous(), output, new, nodes
    if way == "native":
        native.call("convolve", *arguments, batch, channels, len(weight), int(silu), torch.get_num_threads())
    else:
        block, padded = block_size(x.device, channels, gpu=512), next_power_of_2(max(nodes, 32))
        shape = dict(C=channels, W=len(weight), SILU=silu, BLOCK=block, NODES=32 if inputs is None else padded)
        launch(_convolution_kernel, (batch * new, cdiv(channels, block)), *arguments, **shape)
    return output.to(x.dtype)


def _convolve_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, inputs: Tensor | None, extent: Tensor, silu: bool
) -> Tensor:
    (batch, new, _), width = x.shape, len(weight)
    if inputs is None:
        line, live = torch.cat([state, x], dim=1), torch.arange(new, device=x.device) < extent[:, None]
        taps = [line[:, tap : tap + new] for tap in range(width)]
    else:
        nodes, live = extent.shape[2], extent.any(2)
        inputs[:, nodes - new : nodes] = x
        line, rows = torch.cat([state, inputs[:, :nodes]], dim=1), torch.arange(batch, device=x.device)[:, None]
        seen = pad(extent, (width - 1, 0), value=True) * torch.arange(line.shape[1], device=x.device)
        taps = [line[rows, sources] for sources in reversed(seen.topk(width).values.unbind(2))]
    output = taps[0] * weight[0] if bias is None else taps[0] * weight[0] + bias
    for tap, factor in zip(taps[1:], weight[1:], strict=True):
        output = output + tap * factor
    return (torch.nn.functional.silu(output) if silu else output).where(live[..., None], 0).to(x.dtype)


def _commit(states: Tensor, inputs: Tensor, path: Tensor | None, count: Tensor, backend: str) -> None:
    """Without a path, the nodes are taken in order."""
    (layers, batch, held, channels), room = states.shape, inputs.shape[2]
    way, nodes = state_backend(backend, states), room if path is None else path.shape[1]
    if not (states.numel() and nodes):
        return
    if way == "torch":
        rows = torch.arange(batch, device=states.device)[:, None]
        places = torch.arange(held, device=states.device)
        source = count[:, None].clamp(0, nodes) + places  # in the state, then the path
        step = (source - held).clamp(min=0)
        new = inputs[:, rows, step if path is None else path.gather(1, step).clamp(min=0)]
        states.copy_(new.where((source >= held)[..., None], states[:, rows, source.clamp(max=held - 1)]))
        return
    inputs = inputs.float() if way == "native" else inputs
    # Text's outer strides follow its length, and Triton would compile again for some. Its kernel derives them.
    strides = (0, 0, inputs.stride(2)) if way == "triton" and path is None else inputs.stride()[:3]
    arguments = states, *states.stride()[:2], inputs, *strides, path, count.contiguous(), nodes, room, batch
    if way == "triton":
        block = block_size(states.device, channels, gpu=512)
        launch(
            _commit_convolution_kernel,
            (layers * batch, cdiv(channels, block)),
            *arguments,
            C=channels,
            HELD=held,
            BLOCK=block,
        )
    elif failed := native.call("commit_convolution", *arguments, layers, held, channels):
        raise IndexError(f"the path of request {failed - 1} leaves the {room} nodes that were scored")


@jit
def _convolution_kernel(
    x: tl.tensor,
    token_stride: tl.tensor,
    weight: tl.tensor,
    tap_stride: tl.tensor,
    channel_stride: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    inputs: tl.tensor,
    input_stride: tl.tensor,
    extent: tl.tensor,
    output: tl.tensor,
    new_nodes: tl.tensor,
    node_count: tl.tensor,
    C: tl.constexpr,
    W: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    """One program for each token and block of channels. New nodes are read from `x`, so none waits for another."""
    token = tl.program_id(0).to(tl.int64)
    request, first = token // new_nodes, node_count - new_nodes
    node, channel = first + token % new_nodes, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = channel < C, tl.zeros((BLOCK,), tl.float32)
    if inputs is None:
        live = node < tl.load(extent + request)
    else:
        order = tl.arange(0, NODES)
        seen = tl.load(extent + token * node_count + order, mask=order < node_count, other=0) != 0
        live = tl.load(extent + token * node_count + node) != 0
        inputs += request * input_stride + channel
    if live:
        if bias is not None:
            total += tl.load(bias + channel, mask=inside).to(tl.float32)
        for back in tl.static_range(W):  # a negative node is an input of the text
            if node >= first:
                tap = tl.load(x + (request * new_nodes + node - first) * token_stride + channel, inside).to(tl.float32)
            else:
                tap = tl.load(states + request * state_stride + (W - 1 + tl.minimum(node, -1)) * C + channel, inside)
            if inputs is None:
                node -= 1
            else:
                if back == 0:
                    tl.store(inputs + node * C, tap, mask=inside)
                if (node >= 0) & (node < first):
                    tap = tl.load(inputs + node * C, mask=inside)
                node = tl.minimum(tl.max(tl.where(seen & (order < node), order, -1), axis=0).to(tl.int64), node - 1)
            factor = tl.load(weight + (W - 1 - back) * tap_stride + channel * channel_stride, inside)
            total += tap * factor.to(tl.float32)
        if SILU:
            total = total / (1 + tl.exp(-total))
    tl.store(output + token * C + channel, total.to(output.dtype.element_ty), mask=inside)


@jit
def _commit_convolution_kernel(
    states: tl.tensor,
    state_layer: tl.tensor,
    state_stride: tl.tensor,
    inputs: tl.tensor,
    input_layer: tl.tensor,
    input_stride: tl.tensor,
    token_stride: tl.tensor,
    path: tl.tensor,
    count: tl.tensor,
    node_count: tl.tensor,
    capacity: tl.tensor,
    request_count: tl.tensor,
    C: tl.constexpr,
    HELD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    layer, request = (tl.program_id(0) // request_count).to(tl.int64), (tl.program_id(0) % request_count).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    steps = tl.minimum(tl.load(count + request), node_count)
    states += layer * state_layer + request * state_stride + channel
    inputs += layer * input_layer + request * input_stride + channel
    if path is None:
        inputs += request * node_count * token_stride
    if steps > 0:
        for place in tl.static_range(HELD):  # in rising order, since the state shifts down
            node = steps + place - HELD
            if node < 0:
                value = tl.load(states + (steps + place) * C, mask=channel < C)
            else:
                if path is not None:
                    node = tl.minimum(tl.maximum(tl.load(path + request * node_count + node), 0), capacity - 1)
                value = tl.load(inputs + node * token_stride, mask=channel < C).to(tl.float32)
            tl.store(states + place * C, value, mask=channel < C)
            tl.debug_barrier()
