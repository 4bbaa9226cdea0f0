"""How close verification comes to reading each logit once, and how far it is from its torch twin."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import specloop_kernels as kernels
from experiments.gpu.bench import Bench, Goal, Section, microseconds, ratio


def sampling_params(batch: int, device: torch.device) -> kernels.SamplingParams:
    """Temperature 0.7, and a top-p of 0.9 for the calls that truncate."""
    streams, ones = torch.arange(batch, device=device), torch.ones(batch, dtype=torch.float64, device=device)
    return kernels.SamplingParams(0.7 * ones, 0 * streams, 0.9 * ones, 0 * ones, streams)


@torch.inference_mode()
def measure_verification(bench: Bench) -> Section:
    (batch, nodes), vocab = bench.size.verified, bench.size.vocab
    with bench.device:
        logits = (4 * torch.randn(batch, nodes, vocab)).to(bench.dtype)
        parents = ((torch.arange(nodes) - 1) // 2).repeat(batch, 1)  # a binary tree, with every node live
    tokens = logits.argmax(2).gather(1, parents.clamp(min=0))
    params, positions = sampling_params(batch, bench.device), 1000 + kernels.tree_ancestry(parents)[0]
    sampled = partial(kernels.verify_match, logits, tokens, parents, params, positions)

    def truncated(backend: str) -> tuple[Tensor, Tensor, Tensor]:
        thresholds = kernels.truncation_threshold(logits, params, use_top_k=False, backend=backend)
        return sampled(thresholds=thresholds, backend=backend)

    calls: dict[str, Callable[..., tuple[Tensor, Tensor, Tensor]]] = {
        "greedy": partial(kernels.verify_greedy, logits, tokens, parents),
        "temperature 0.7": sampled,
        "temperature 0.7, top-p 0.9": truncated,
    }
    section = Section(f"Verification by match at batch {batch}, {nodes} nodes and vocabulary {vocab}, {bench.dtype}")
    for name, call in calls.items():
        kernel, twin = (partial(call, backend=backend) for backend in ("triton", "torch"))
        kernel_time, twin_time = bench.seconds(kernel), bench.seconds(twin)
        section.rows.append(
            {
                "sampling": name,
                "Triton, µs": microseconds(kernel_time),
                "share of bandwidth": bench.share_of_bandwidth(logits.nbytes, kernel_time),
                "torch ÷ Triton": ratio(twin_time, kernel_time),
                "equal verdicts": f"{int((kernel()[1] == twin()[1]).all(1).sum())} of {batch}",
            }
        )
    greedy, sampling, _ = section.rows
    section.goals += [
        Goal("verification, greedy: share of bandwidth", 0.7, greedy["share of bandwidth"]),
        Goal("verification, sampling: share of bandwidth", 0.7, sampling["share of bandwidth"]),
        Goal("verification, sampling: torch twin ÷ Triton", 5, sampling["torch ÷ Triton"]),
    ]
    return section
