"""How close verification comes to reading each logit once, and how far it is from its torch twin."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import specloop_kernels as kernels
from experiments.gpu.bench import Bench, microseconds, ratio
from experiments.gpu.findings import Figure, Findings, Goal, Row, Title
from specloop_kernels.ancestry import tree_mask


def sampling_params(batch: int, device: torch.device) -> kernels.SamplingParams:
    """Temperature 0.7, and a top-p of 0.9 for the calls that truncate."""
    streams, ones = torch.arange(batch, device=device), torch.ones(batch, dtype=torch.float64, device=device)
    return kernels.SamplingParams(0.7 * ones, 0 * streams, 0.9 * ones, 0 * ones, streams)


@torch.inference_mode()
def measure_verification(bench: Bench) -> Findings:
    (batch, nodes), vocab = bench.size.verified, bench.size.model.vocab
    with bench.device:
        logits = (4 * torch.randn(batch, nodes, vocab)).to(bench.dtype)
        parents = ((torch.arange(nodes) - 1) // 2).repeat(batch, 1)  # a binary tree, with every node live
    tokens = logits.argmax(2).gather(1, parents.clamp(min=0))
    params, positions = sampling_params(batch, bench.device), 1000 + tree_mask(parents)[0]
    sampled = partial(kernels.verify_match, logits, tokens, parents, params, positions)

    def truncated(backend: str) -> tuple[Tensor, Tensor, Tensor]:
        thresholds = kernels.truncation_threshold(logits, params, use_top_k=False, backend=backend)
        return sampled(thresholds=thresholds, backend=backend)

    calls: dict[str, Callable[..., tuple[Tensor, Tensor, Tensor]]] = {
        "greedy": partial(kernels.verify_greedy, logits, tokens, parents),
        "temperature 0.7": sampled,
        "temperature 0.7, top-p 0.9": truncated,
    }
    yield Title(f"Verification by match at batch {batch}, {nodes} nodes and vocabulary {vocab}, {bench.dtype}")
    rows: list[Row] = []
    for name, call in calls.items():
        kernel, twin = (partial(call, backend=backend) for backend in ("triton", "torch"))
        kernel_time, twin_time = bench.seconds([kernel], [twin])
        rows.append(
            {
                "sampling": name,
                "Triton, µs": microseconds(kernel_time),
                "share of bandwidth": bench.share_of_bandwidth(logits.nbytes, kernel_time),
                "torch ÷ Triton": ratio(twin_time, kernel_time),
                "equal verdicts": f"{int((kernel()[1] == twin()[1]).all(1).sum())} of {batch}",
            }
        )
        yield rows[-1]
    greedy, sampling, _ = rows
    yield Figure(Goal.GREEDY_SHARE, greedy["share of bandwidth"])
    yield Figure(Goal.SAMPLED_SHARE, sampling["share of bandwidth"])
    yield Figure(Goal.SAMPLED_GAIN, sampling["torch ÷ Triton"])
