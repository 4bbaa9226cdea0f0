"""The check that a drafter's files give back the drafter that was trained."""

import torch
from torch import Tensor

from specloop.core.batch import TrainingBatch, shifted
from specloop.core.seeding import seeded
from specloop.core.user_code import blamed_on
from specloop.core.vocabulary import DraftVocabulary
from specloop.drafters.base import TrainableDrafter
from specloop.errors import SpecloopError
from specloop.target import Target

_TOKENS = 16
_TOLERANCE = 0.05  # an export rounds the weights to bf16


@torch.no_grad()
def probe(drafter: TrainableDrafter, target: Target) -> list[Tensor]:
    """The logits that its loss distils on a fixed text, and the rest of that loss."""
    tokens = (
        torch.arange(min(_TOKENS, target.context_limit), device=target.device)[None] * 37 + 101
    ) % target.vocab_size
    dtype, seen = torch.promote_types(target.dtype, torch.float32), []
    features = target.read(tokens[0], drafter.taps).features
    features = tokens.new_zeros(*tokens.shape, 0, dtype=dtype) if features is None else features.to(dtype, copy=True)

    def distil(logits: Tensor, *_: object) -> Tensor:
        seen.append(logits.double())
        return logits.new_zeros(())

    def teach(predicted: Tensor, vocabulary: DraftVocabulary | None) -> Tensor:
        return features.new_zeros(int(predicted.sum()), len(vocabulary) if vocabulary else target.vocab_size)

    batch = TrainingBatch(tokens, features, shifted(tokens >= 0, -1), distil, teach)
    with seeded(0, target.device), blamed_on(f"the loss of drafter {drafter.name}"):
        return [drafter.eval().loss(batch).double(), *seen]


def require_same_after_reload(drafter: TrainableDrafter, target: Target, expected: list[Tensor]) -> None:
    for after, before in zip(probe(drafter, target), expected, strict=True):
        after, before = after.nan_to_num(0, 0, 0), before.nan_to_num(0, 0, 0)
        if (error := (after - before).norm()) > _TOLERANCE * before.norm():
            raise SpecloopError(
                f"drafter {drafter.name} changes when it is saved and loaded, by {error / before.norm():.0%}. "
                "Keep each of its tensors in a module, a parameter or a persistent buffer"
            )
