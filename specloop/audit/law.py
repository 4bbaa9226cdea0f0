"""The exact probability of every sequence, from transformers alone: no code of the engine or the kernels runs here."""

from functools import cache, reduce
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from specloop.audit.models import PROMPT, VOCAB_SIZE, target_model
from specloop.core.sampling import Sampling

Table = NDArray[np.float64]

_TEXTS_PER_PASS = 4096


def next_token_tables(sampling: Sampling, length: int) -> list[Table]:
    """Entry [x0, ..., xi] of table i is the probability of xi after the prompt and the tokens before it."""
    return [_next_token_table(sampling, known) for known in range(length)]


def sequence_law(tables: list[Table]) -> Table:
    """The probability of each whole sequence, with an axis for each token."""
    return reduce(lambda law, table: law[..., None] * table, tables)


def _next_token_table(sampling: Sampling, known: int) -> Table:
    texts, logits = _scored_texts(known)
    scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(texts, logits)
    outputs = texts[:, len(PROMPT) :].tolist()
    counts = torch.tensor([[output.count(token) for token in range(VOCAB_SIZE)] for output in outputs]).double()
    scores = scores - sampling.frequency_penalty * counts - sampling.presence_penalty * counts.sign()
    return _warpers(sampling)(texts, scores).softmax(1).numpy().reshape([VOCAB_SIZE] * (known + 1))  # type: ignore[arg-type]


def _warpers(sampling: Sampling) -> LogitsProcessorList:
    if sampling.temperature == 0:
        return LogitsProcessorList([TopKLogitsWarper(1)])
    warpers = LogitsProcessorList([TemperatureLogitsWarper(float(sampling.temperature))])
    if sampling.top_k > 0:
        warpers.append(TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        warpers.append(TopPLogitsWarper(sampling.top_p))
    if sampling.min_p > 0:
        warpers.append(MinPLogitsWarper(sampling.min_p))
    return warpers


@cache
@torch.no_grad()
def _scored_texts(known: int) -> tuple[Tensor, Tensor]:
    """The prompt with every continuation of this length, and the logits after each."""
    model = target_model()
    texts = torch.tensor([[*PROMPT, *output] for output in product(range(VOCAB_SIZE), repeat=known)])
    return texts, torch.cat([model(part, use_cache=False).logits[:, -1] for part in texts.split(_TEXTS_PER_PASS)])
