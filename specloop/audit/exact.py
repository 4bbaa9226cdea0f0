"""The audit's small float64 Llamas, and what is known exactly of their outputs.

The probabilities come from transformers alone: no code of the engine or the kernels runs here.
"""

from functools import cache, reduce
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    LogitsProcessorList,
    MinPLogitsWarper,
    PreTrainedTokenizerFast,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from specloop.core.sampling import Sampling
from specloop.errors import require_choice

VOCAB_SIZE = 4
LONG_TAIL = 800  # the vocabulary of the second test
PROMPT = (0, 2, 1, 3, 1, 0)  # it holds every token, so an n-gram drafter always has a match

_TARGET_SEED, _DRAFT_SEED = 3, 103  # no token dominates, and the two models overlap by about 0.7
_DRAFT_ERROR = 0.5
_HEAD_GAIN = 0.7  # leaves two or three likely tokens after most texts
_LONG_TAIL_GAIN = 0.6  # at the default settings, top-p keeps most tokens, each of about 1e-3
_TEXTS_PER_PASS = 4096

Table = NDArray[np.float64]


def letter_tokenizer() -> PreTrainedTokenizerFast:
    """Tokens 0 to 3 are the letters a to d, by which a draft model with a tokenizer of its own is matched."""
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate("abcd")}, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def target_model(*, device: str = "cpu", vocab_size: int = VOCAB_SIZE) -> LlamaForCausalLM:
    return _llama(0, device, vocab_size)


def draft_model(*, device: str = "cpu", vocab_size: int = VOCAB_SIZE) -> LlamaForCausalLM:
    """The audit's default draft model: its target, with noise added to the weights.

    It is often wrong, but right often enough to reach deep nodes.
    """
    return _llama(_DRAFT_ERROR, device, vocab_size)


@torch.no_grad()
def _llama(error: float, device: str, vocab_size: int) -> LlamaForCausalLM:
    require_choice("audit.device", device, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=512,
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.random.fork_rng(devices=[]):
        model = LlamaForCausalLM(config).double().eval()
    # Eager attention rounds its softmax to float32, which could move a token across the edge of top-p.
    model.set_attn_implementation("sdpa")
    # RandomState's numbers are frozen for good, so the law is the same with every version of torch and NumPy.
    shared, own = np.random.RandomState(_TARGET_SEED), np.random.RandomState(_DRAFT_SEED)
    for _, weight in sorted(model.named_parameters()):
        if weight.ndim == 2:
            values = shared.standard_normal(weight.shape) + error * own.standard_normal(weight.shape)
            weight.copy_(torch.from_numpy(values / np.sqrt(weight.shape[1] * (1 + error**2))))
    model.lm_head.weight *= _HEAD_GAIN if vocab_size == VOCAB_SIZE else _LONG_TAIL_GAIN
    return model.to(device)


def next_token_tables(sampling: Sampling, length: int) -> list[Table]:
    """Entry [x0, ..., xi] of table i is the probability of xi after the prompt and the tokens before it."""
    return [_next_token_table(sampling, known) for known in range(length)]


def sequence_probabilities(tables: list[Table]) -> Table:
    """The probability of each whole sequence, with an axis for each token."""
    return reduce(lambda law, table: law[..., None] * table, tables)


def _next_token_table(sampling: Sampling, known: int) -> Table:
    return probabilities_after(*_scored_texts(known), sampling).numpy().reshape([VOCAB_SIZE] * (known + 1))


def probabilities_after(texts: Tensor, logits: Tensor, sampling: Sampling) -> Tensor:
    """Texts [n, length] that begin with the prompt, and the raw logits [n, V] after each -> p [n, V]."""
    scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(texts, logits)
    outputs = texts[:, len(PROMPT) :]
    counts = torch.zeros_like(logits).scatter_add_(1, outputs, logits.new_ones(outputs.shape))
    scores = scores - sampling.frequency_penalty * counts - sampling.presence_penalty * counts.sign()
    return _warpers(sampling)(texts, scores).softmax(1)  # type: ignore[arg-type]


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


def chain_optimum(target: list[Table], draft: list[Table]) -> float:
    """The most tokens that a step can emit on average, if the text up to its end must have the target's law.

    Let a(x) be the chance that a step accepts a draft that begins with x. It is at most q(x), the chance of drafting x.
    A step that accepts x emits one more token t, which must follow p, so a(xt) is at most a(x) p(t | x). Taking the
    smaller bound at every x gives the optimum, and block verification attains it.

    Both lists are next-token tables. The step follows the first token, so the draft's begin with two axes.
    """
    accepted = drafted = target[0]
    emitted = 1.0
    for p, q in zip(target[1:], draft, strict=False):
        drafted = drafted[..., None] * q
        accepted = np.minimum(drafted, accepted[..., None] * p)
        emitted += accepted.sum()
    return float(emitted)
