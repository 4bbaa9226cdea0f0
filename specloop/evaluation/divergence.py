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
from specloop.evaluation.likelihood import TeacherForcing
from specloop.guided import mask_logits, start_grammar
from specloop.target import Target

_COMPARED = 16  # the likeliest tokens of a position, which are those that sampling chooses among
_WINDOW = 192  # eager attention holds every score of its text at once


def likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """[..., V] -> the values and ids that `gap_errors` compares."""
    values, ids = logits.topk(min(_COMPARED, logits.shape[-1]))
    return values, ids


def gap_errors(values: Tensor, ids: Tensor, logits: Tensor) -> Tensor:
    """[n]: the most by which the gap between two of a position's `likeliest` tokens is another in `logits` [n, V]."""
    other = logits.gather(1, ids).double()
    errors = torch.where(values == other, 0, values - other)  # equal infinities agree
    return (errors.amax(1) - errors.amin(1)).nan_to_num(math.inf, math.inf)


@torch.inference_mode()
def measure_rounding(target: Target, text: Sequence[int]) -> float:
    """The largest `gap_errors` between specloop's plain pass over the text's end and transformers' own.

    Neither has a tree or an accepted path, so a fault in those cannot widen it. It is 0 if the two differ by more than
    any rounding could, so that nothing is excused. It is 0 with integer blocks too: their passes must be bit-equal.
    """
    if target.integer_blocks:
        return 0.0
    text = text[-_WINDOW:]
    ours = torch.cat([logits for _, logits in TeacherForcing(target, text[:1], len(text)).logits([*text[1:], 0])])
    theirs = target.reference_logits(torch.tensor([text], device=target.device))[0]
    finite, reference = (logits.float().nan_to_num(0, 0, 0) for logits in (ours, theirs))
    relative = (finite - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30)
    if relative.median() > target.rounding_bound:
        return 0.0
    # transformers does norms in fp32 even for a float64 model.
    last_place = max(torch.finfo(target.dtype).eps, 2**-23) * float(reference.abs().max())
    return max(float(gap_errors(*likeliest(theirs), ours).max()), last_place)


def ignores_shapes(target: Target, prompt: Sequence[int], tokens: Sequence[int]) -> bool:
    """Whether plain passes over the tokens give the same bits one token at a time as in chunks."""
    chunks = TeacherForcing(target, prompt, len(tokens)).logits(tokens)
    singles = TeacherForcing(target, prompt, len(tokens)).logits(tokens, most_tokens=1)
    together = (logits for _, chunk in chunks for logits in chunk)
    return all(torch.equal(ours, alone[0]) for ours, (_, alone) in zip(together, singles, strict=True))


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
    target: Target, request: Request, tokens: Sequence[int], baseline: Sequence[int], rounding: float | None = None
) -> Divergence | None:
    """`rounding` is in logits. By default it is measured on the text that the outputs share."""
    pairs = enumerate(zip([*tokens, None], [*baseline, None], strict=False))
    first = next(((position, ours, theirs) for position, (ours, theirs) in pairs if ours != theirs), None)
    if first is None:
        return None
    position, ours, theirs = first
    if ours is None or theirs is None:
        return Divergence(position=position, token=ours, baseline_token=theirs)

    text = [*request.prompt_ids, *tokens[:position]]
    rounding = measure_rounding(target, text) if rounding is None else rounding
    raw = target.read(torch.tensor(text)).logits[0, 0]
    scores, tolerance, explained = could_win(target, request, text, raw, [ours, theirs], rounding)
    margin = abs(scores[0] - scores[1])
    explained &= not target.integer_blocks  # equal logits break even an exact tie alike
    return Divergence(
        position=position,
        token=ours,
        baseline_token=theirs,
        margin=margin if math.isfinite(margin) else None,
        tolerance=tolerance,
        kind="fault" if not explained else "near_tie" if margin <= tolerance else "truncation_tie",
    )


def could_win(
    target: Target, request: Request, text: list[int], raw: Tensor, tokens: list[int], rounding: float
) -> tuple[list[float], float, bool]:
    """The tokens' noised scores after `text`, the tolerance, and whether logits that near `raw` could give each."""
    raw = raw.cpu().double()
    logits = _penalised(raw, request, text)
    # The repetition penalty scales a logit, and its rounding error with it.
    scaled = (_penalised(raw + rounding, request, text) - logits)[tokens]
    tolerance = max(rounding, float(scaled.nan_to_num(0, 0, 0).max()))
    scores = logits = _masked(logits, target, request, text)
    if temperature := request.sampling.temperature:
        noise = specloop_kernels.gumbel_noise(torch.tensor([request.stream]), torch.tensor([len(text)]), len(logits))
        scores = logits + temperature * noise[0].double()
    surely_kept = (logits >= _threshold(logits, request, -tolerance) + tolerance) | (logits == logits.max())
    maybe_kept = logits >= _threshold(logits, request, tolerance) - tolerance
    wins = maybe_kept & scores.isfinite() & (scores >= scores.masked_fill(~surely_kept, -math.inf).max() - tolerance)
    return scores[tokens].tolist(), tolerance, bool(wins[tokens].all())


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
