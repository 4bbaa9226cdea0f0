"""A hybrid's convolution, scans and commits beside their torch twins. At size 8b the shapes are Qwen3.5's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from experiments.gpu.bench import Bench
from experiments.gpu.findings import Findings, Title
from specloop_kernels.ancestry import tree_mask_torch
from specloop_kernels.layers import convolution, scan


@torch.inference_mode()
def measure_recurrent(bench: Bench) -> Findings:
    size = bench.size
    yield Title(
        f"One recurrent layer of {size.model.heads} heads of {size.model.head_size}, {bench.dtype}, on binary trees. "
        "Small inputs stay in the GPU's cache"
    )
    cases = [*((batch, nodes, False) for batch, nodes in size.attended), (1, size.prompt, True)]
    for batch, tokens, prefill in cases:
        for name, call in _calls(bench, batch, tokens, prefill).items():
            yield {"op": f"`{name}`", "batch": batch, "tokens": tokens, **bench.beside_twin(call)}


def _calls(bench: Bench, batch: int, tokens: int, prefill: bool) -> dict[str, Callable[..., Any]]:
    """Calls that lack only `backend`. A commit keeps the leftmost path."""
    heads, groups, size = bench.size.model.heads, bench.size.model.heads // 2, bench.size.model.head_size
    with bench.device:
        x = torch.randn(batch, tokens, (2 * groups + heads) * size, dtype=bench.dtype)
        weight, gates = torch.randn(x.shape[2], 4, dtype=bench.dtype).T, torch.rand(batch, tokens, heads)
        windows, states = torch.zeros(1, batch, 3, x.shape[2]), torch.zeros(1, batch, heads, size, size)
        order = torch.arange(tokens).repeat(batch, 1)
    filtered = x, weight, None, windows[0]
    queries, keys, values = x.unflatten(2, (-1, size)).split([groups, groups, heads], dim=2)
    scanned = queries, keys, values, -gates, gates, states[0]
    rules = {"delta": scan.Rule(True, True, size**-0.5), "Mamba2": scan.Rule(False)}
    if prefill:
        counts = order[:, -1] + 1
        return {"prefill_convolution": partial(convolution.prefill_convolution, *filtered, counts, silu=True)} | {
            f"prefill_scan({name})": partial(scan.prefill_scan, *scanned, counts, rule=rule)
            for name, rule in rules.items()
        }
    inputs, visible = windows.new_zeros(1, *x.shape), tree_mask_torch((order - 1) // 2)
    factors = scan.Factors(*(states.new_zeros(1, *each.shape) for each in scanned[1:4]))
    depth = tokens.bit_length()
    verdict = 2 ** order[:, :depth] - 1, order[:, 0] + depth
    tree_scan = partial(scan.tree_scan, *scanned, scan.Factors(*(each[0] for each in factors)), visible)
    return {
        "tree_convolution": partial(convolution.tree_convolution, *filtered, inputs[0], visible, silu=True),
        "commit_convolution": partial(convolution.commit_convolution, windows, inputs, *verdict),
        **{f"tree_scan({name})": partial(tree_scan, rule=rule) for name, rule in rules.items()},
        "commit_scan": partial(scan.commit_scan, states, factors, *verdict),
    }
