"""One attention, convolution or scan, computed again in fp32 from the same inputs, and the kernel's distance from that.

The distance is in ulps of the op's own type, so it does not grow with the depth of the model as a logit's error does.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# A sound attention rounds its weights and its output, by half an ulp each at most. This leaves as much again.
MOST_ULPS = 2.0
# Wider types are held to fp16's ulp, which is also TF32's: a GPU may multiply fp32 as that.
_FINEST_ULP = 2**-10
_SCORE_ROUNDINGS = 4  # of a dot product's accumulator, relative to the product of its operands' norms
_MOST_SCORES = 2**24  # held at once
_MOST_PATHS = 16  # each has a copy of the recurrent state

# (each input [paths, n, ...], a state for each path, which it advances, and the paths' lengths) -> [paths, n, ...]
TextOp = Callable[..., Tensor]


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def attention_ulps(
    output: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    *,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> float:
    """The largest error of any node and head, relative to the weighted mean size of the values that it mixes.

    output, queries  [n, heads, size]
    keys, values     [KV heads, entries, size]
    visible          [n, entries] bool
    """
    ulp, smallest = _ulp(output.dtype), torch.finfo(output.dtype).smallest_normal
    as_tf32 = output.is_cuda and output.dtype == torch.float32
    score_ulp = _FINEST_ULP if as_tf32 else torch.finfo(torch.float32).eps
    keys, values = widened(keys), widened(values)
    longest_key = keys.norm(dim=2).amax(1)[:, None]
    step = max(_MOST_SCORES // (queries.shape[1] * keys.shape[1]), 1)
    errors = []
    for found, query, seen in zip(output.split(step), queries.split(step), visible.split(step), strict=True):
        query = widened(query).unflatten(1, (len(keys), -1))
        scores = scale * torch.einsum("nghd,gcd->nghc", query, keys)
        if softcap is not None:
            scores = softcap * (scores / softcap).tanh()
        seen = seen[:, None, None]
        scores = scores.masked_fill(~seen, -math.inf)
        total = scores.logsumexp(3, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.to(total.dtype).view(len(keys), -1, 1))
        weights = (scores - total).exp()
        expected = torch.einsum("nghc,gcd->nghd", weights, values)

        # Below the smallest normal number, fp16 rounds by a fixed step.
        size = torch.einsum("nghc,gcd->nghd", weights.clamp(min=smallest) * seen, values.abs()).clamp(min=smallest)
        largest_score = scale * query.norm(dim=3) * longest_key + (softcap or 0)
        one_ulp = (ulp + _SCORE_ROUNDINGS * score_ulp * largest_score) * size.norm(dim=3)
        errors.append(_largest(widened(found).view_as(expected) - expected, one_ulp))
    return max(errors)


def recurrence_ulps(
    output: Tensor, op: TextOp, inputs: Sequence[Tensor], state: Tensor, paths: Sequence[Sequence[int]]
) -> float:
    """The largest error of any node, when each path from the root is read as text after `state`.

    `output` and the `inputs` are [n, ...], and the paths index their nodes.
    """
    ulp, smallest = _ulp(output.dtype), torch.finfo(output.dtype).smallest_normal
    errors = []
    for start in range(0, len(paths), _MOST_PATHS):
        some = paths[start : start + _MOST_PATHS]
        outputs, _ = _read_as_text(op, inputs, state, some)
        expected = torch.cat([each[: len(path)] for each, path in zip(outputs, some, strict=True)]).flatten(1)
        found = widened(output[[node for path in some for node in path]]).flatten(1)
        errors.append(_largest(found - expected, ulp * expected.abs().clamp(min=smallest).norm(dim=1)))
    return max(errors)


def commit_ulps(committed: Tensor, op: TextOp, inputs: Sequence[Tensor], state: Tensor, path: Sequence[int]) -> float:
    """The error of the state that a commit left, when the accepted path is read as text after `state`."""
    _, expected = _read_as_text(op, inputs, state, [path])
    return _largest((committed - expected).flatten(), _ulp(state.dtype) * expected.norm())


def _read_as_text(
    op: TextOp, inputs: Sequence[Tensor], state: Tensor, paths: Sequence[Sequence[int]]
) -> tuple[Tensor, Tensor]:
    """Each path's outputs, and its state after them."""
    longest = max(map(len, paths))
    nodes = torch.tensor([[*path, *[0] * (longest - len(path))] for path in paths], device=state.device)
    states = torch.stack([state] * len(paths))
    return op(*(widened(x)[nodes] for x in inputs), states, nodes.new_tensor(list(map(len, paths)))), states


def _ulp(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps, _FINEST_ULP)


def _largest(differences: Tensor, one_ulp: Tensor) -> float:
    """Over vectors along the last dimension. A NaN is infinitely far."""
    distances = differences.norm(dim=-1)
    return float((distances / one_ulp).where(distances != 0, 0).nan_to_num(math.inf, math.inf).max())
