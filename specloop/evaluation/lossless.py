"""Telling a near-tie from a fault, where two outputs that should be equal are not.

Rounding changes with the shape of a forward pass, so two equally right runs can part where two tokens score almost
the same. The position is scored afresh, with its penalties and its grammar mask: a divergence is a near-tie only if
logits within the tolerance of these could have given either token.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

import specloop_kernels
from specloop.core.sequences import Penalties
from specloop.core.tree import DraftTree
from specloop.engine.request import Request
from specloop.guided import mask_logits, start_grammar
from specloop.target import Target
from specloop.verifiers import Verifier

Fidelity = Literal["identical", "lossless", "unproven", "lossy"]


def fidelity_of(verifier: Verifier) -> Fidelity:
    """What the verifier declares: plain decoding's tokens, its distribution, nothing, or another distribution."""
    if verifier.lossless is False:
        return "lossy"
    if verifier.identical:
        return "identical"
    return "lossless" if verifier.lossless else "unproven"


# As a share of the largest logit's size. transformers does norms in fp32 even for a float64 model.
RELATIVE_TOLERANCE = {torch.float64: 1e-6, torch.float32: 3e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """The first new token at which an output leaves the baseline's.

    margin  how far apart the two tokens score, in logits, with the sampling noise added; None if one output just ends.
    kind    "near_tie" (within `tolerance`), "truncation_tie" (a token lies at the edge of top-k, top-p or min-p),
            or "fault".
    """

    position: int
    token: int | None
    baseline_token: int | None
    margin: float | None = None
    tolerance: float | None = None
    kind: Literal["near_tie", "truncation_tie", "fault"] = "fault"


@torch.inference_mode()
def find_divergence(
    target: Target, request: Request, tokens: Sequence[int], baseline: Sequence[int]
) -> Divergence | None:
    pairs = enumerate(zip([*tokens, None], [*baseline, None], strict=False))
    first = next(((position, ours, theirs) for position, (ours, theirs) in pairs if ours != theirs), None)
    if first is None:
        return None
    position, ours, theirs = first
    if ours is None or theirs is None:
        return Divergence(position=position, token=ours, baseline_token=theirs)

    text = [*request.prompt_ids, *tokens[:position]]
    raw = target.read(torch.tensor(text)).logits[0, 0].cpu().double()
    rounding = RELATIVE_TOLERANCE[target.dtype] * float(raw.nan_to_num(0, 0, 0).abs().max())
    logits = _penalised(raw, request, text)
    # The repetition penalty scales a logit, and its rounding error with it.
    scaled = (_penalised(raw + rounding, request, text) - logits)[[ours, theirs]]
    tolerance = max(rounding, float(scaled.nan_to_num(0, 0, 0).max()))
    logits = _masked(logits, target, request, text)
    noise = specloop_kernels.gumbel_noise(torch.tensor([request.stream]), torch.tensor([len(text)]), len(logits))[0]
    scores = logits + request.sampling.temperature * noise.double()
    margin = abs(float(scores[ours] - scores[theirs]))

    surely_kept = (logits >= _threshold(logits, request, -tolerance) + tolerance) | (logits == logits.max())
    maybe_kept = logits >= _threshold(logits, request, tolerance) - tolerance
    could_win = maybe_kept & (scores >= scores.masked_fill(~surely_kept, -math.inf).max() - tolerance)
    explained = math.isfinite(margin) and bool(could_win[ours] & could_win[theirs])
    return Divergence(
        position=position,
        token=ours,
        baseline_token=theirs,
        margin=margin if math.isfinite(margin) else None,
        tolerance=tolerance,
        kind="fault" if not explained else "near_tie" if margin <= tolerance else "truncation_tie",
    )


def _penalised(logits: Tensor, request: Request, text: list[int]) -> Tensor:
    sampling, root = request.sampling, DraftTree.from_roots(torch.tensor(text[-1:]))
    length, prompt_length = torch.tensor([[len(text)], [len(request.prompt_ids)]])
    penalties = logits.new_tensor([[getattr(sampling, name)] for name in Penalties._fields])
    return specloop_kernels.apply_penalties(
        logits[None, None], torch.tensor([text]), length, prompt_length, root.tokens, root.parents, *penalties
    )[0, 0]


def _masked(logits: Tensor, target: Target, request: Request, text: list[int]) -> Tensor:
    if request.sampling.guide is None:
        return logits
    state = start_grammar(target, request.sampling)
    for token in text[len(request.prompt_ids) :]:
        state = state and state.after(token)
    if state is None:  # both outputs have already left the grammar
        return torch.full_like(logits, -math.inf)
    return mask_logits({0: state}, len(logits), logits[None, None], DraftTree.from_roots(torch.tensor(text[-1:])))[0, 0]


def _threshold(logits: Tensor, request: Request, slack: float) -> Tensor:
    """The lowest kept logit, if rounding by `slack` logits had shifted the mass that top-p counts."""
    sampling = request.sampling
    top_p = sampling.top_p
    if sampling.truncates and top_p < 1:
        top_p = float(torch.sigmoid(torch.tensor(top_p, dtype=torch.float64).logit() + slack / sampling.temperature))
    params = specloop_kernels.SamplingParams(
        temperature=logits.new_tensor([sampling.temperature]),
        top_k=torch.tensor([min(sampling.top_k, len(logits))]),
        top_p=logits.new_tensor([top_p]),
        min_p=logits.new_tensor([sampling.min_p]),
        stream=torch.tensor([request.stream]),
    )
    return specloop_kernels.truncation_threshold(logits[None, None], params)[0, 0]
