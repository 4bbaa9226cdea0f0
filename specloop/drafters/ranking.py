"""Which tokens a trimmed drafter keeps: those that the target uses most in its answers to bundled training prompts."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import resources
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from specloop.core.tree import EMPTY
from specloop.data import load_prompts
from specloop.data.conversation import Conversation
from specloop.errors import SpecloopError
from specloop.storage import cache_root, check_format, digest, replacing, save_sealed
from specloop.target import Block, Target
from specloop.target.fingerprint import require_unedited, target_digest

log = logging.getLogger(__name__)

_FORMAT = "1"
_PROMPTS, _NEW_TOKENS = 48, 80
_LONGEST_PROMPT = 120  # characters: a prompt's token costs as much as an answer's, and is not counted
_BATCH_SIZE = 16  # a larger batch is little faster on a CPU, and its KV cache would set the run's peak memory
# Zipf's law over the ids, which in a BPE vocabulary follow the merge order. It weighs as much as this many tokens.
_PRIOR_TOKENS, _PRIOR_OFFSET = 300, 256

_cache_dir: ContextVar[str | os.PathLike[str] | None] = ContextVar("cache_dir", default=None)
_rankings: WeakKeyDictionary[Target, Tensor] = WeakKeyDictionary()


class Usage(NamedTuple):
    """How much the target's greedy answers use each token.

    counts  [V] int64: how often it was written.
    mass    [V] fp32: its probability, summed over the answers' positions.
    """

    counts: Tensor
    mass: Tensor


@contextmanager
def caching_in(cache_dir: str | os.PathLike[str] | None) -> Iterator[None]:
    """Where the drafters that are attached within this block keep the target's counts."""
    token = _cache_dir.set(cache_dir)
    try:
        yield
    finally:
        _cache_dir.reset(token)


def commonest_rows(target: Target, ids: Tensor, size: int, *, random: bool) -> Tensor:
    """The indices, in rising order, of the `size` among the target's `ids` that it uses most.

    A drafter with `random` weights is only ever timed, so any rows serve, and the target is not asked.
    """
    if random or target.device.type == "meta":  # a projection prices shapes alone
        return torch.arange(size, device="cpu")
    return token_ranks(target)[ids.cpu()].argsort()[:size].sort().values


def token_ranks(target: Target) -> Tensor:
    """[V]: each token's rank, from 0. A target is ranked once, so a refresh of its weights changes no vocabulary."""
    if target not in _rankings and target.replica.is_split:
        raise SpecloopError("on a split target, a drafter that holds a trimmed one must declare ranks_tokens = True")
    if target not in _rankings:
        _rankings[target] = rank(_cached_usage(target), target.eos_ids)
    return _rankings[target]


def rank_together(target: Target) -> None:
    """Every rank of a split target calls it. None holds all the weights, so there is no fingerprint to cache under."""
    if target not in _rankings:
        _rankings[target] = rank(count_usage(target, *_questions(target)), target.eos_ids)


def rank(usage: Usage, eos_ids: Sequence[int]) -> Tensor:
    """EOS comes first, and then the counts decide. Most tokens were never written, and go by how likely they were."""
    size = len(usage.counts)
    prior = 1 / (torch.arange(size, device="cpu") + _PRIOR_OFFSET)
    order = (usage.mass + _PRIOR_TOKENS * prior / prior.sum()).argsort(descending=True, stable=True)
    counts = usage.counts.clone()
    counts[[token for token in eos_ids if token < size]] = int(counts.max()) + 1
    return order[counts[order].argsort(descending=True, stable=True)].argsort()


def _cached_usage(target: Target) -> Usage:
    prompts, new_tokens = _questions(target)
    if target.unknown_code:  # no fingerprint covers all that it computes
        return count_usage(target, prompts, new_tokens)
    key = digest(_FORMAT, target_digest(target, as_packed=True), prompts, new_tokens)
    path = cache_root(_cache_dir.get()) / "token_counts" / f"{key}.safetensors"
    if os.path.exists(path):  # noqa: PTH110 - pathlib raises for a folder that cannot be read
        return _read(path)
    require_unedited(target)
    log.info("Ranking tokens for drafter.vocab_size: %s answers %d prompts, once.", target.name, len(prompts))
    usage = count_usage(target, prompts, new_tokens)
    try:
        with replacing(path) as scratch:
            save_sealed(save_file, usage._asdict(), scratch, {"specloop_format": _FORMAT})
    except SpecloopError as error:
        log.warning("The target's token counts are not cached, so the next run makes them again: %s", error)
    return usage


def _read(path: Path) -> Usage:
    try:
        check_format(path, _FORMAT)
    except SpecloopError as error:
        raise SpecloopError(f"{error}; delete this cache file, and it is made again") from error
    return Usage(**load_file(path))


def _questions(target: Target) -> tuple[list[list[int]], int]:
    """The prompts' tokens and the answers' length, cut to the target's context."""
    context = min([target.context_limit, *(target.exact_length or ())[:1]])
    new_tokens = min(_NEW_TOKENS, context // 2)
    if target.tokenizer is None:  # it reads no text, so it continues single tokens
        return [[index * target.vocab_size // _PROMPTS] for index in range(_PROMPTS)], new_tokens
    bundled = load_prompts(str(resources.files("specloop.data") / "prompts" / "training.jsonl"))
    short = [prompt for prompt in bundled if len(prompt.turns[0]) <= _LONGEST_PROMPT]
    chosen = [short[index * len(short) // _PROMPTS] for index in range(_PROMPTS)]
    try:
        return [Conversation(target, prompt).prompt_ids()[new_tokens - context :] for prompt in chosen], new_tokens
    except SpecloopError as error:
        raise SpecloopError(f"drafter.vocab_size needs {target.name} to answer some prompts, but {error}") from error


def count_usage(target: Target, prompts: Sequence[list[int]], new_tokens: int) -> Usage:
    counts = torch.zeros(target.vocab_size, dtype=torch.int64, device="cpu")
    mass = torch.zeros(target.vocab_size, dtype=torch.float32, device="cpu")
    for first in range(0, len(prompts), _BATCH_SIZE):
        for logits in _answer_logits(target, prompts[first : first + _BATCH_SIZE], new_tokens):
            counts += logits.argmax(1).cpu().bincount(minlength=len(counts))
            mass += logits.float().softmax(1).nan_to_num(0).sum(0).cpu()
    return Usage(counts, mass)


@torch.inference_mode()
def _answer_logits(target: Target, prompts: Sequence[list[int]], new_tokens: int) -> Iterator[Tensor]:
    """Yield the logits [rows, V] of the unfinished greedy answers, position by position.

    An engine gives no logits, and the one that asks for the ranking is still being built.
    """
    texts = [torch.tensor([prompt], device=target.device) for prompt in prompts]
    lengths = torch.tensor(list(map(len, prompts)), device=target.device)
    eos = lengths.new_tensor(target.eos_ids)
    cache = target.new_cache(slots=len(prompts), positions=max(map(len, prompts)) + new_tokens)
    blocks = [Block.prompt(text, row=row, start=0, score_last=True) for row, text in enumerate(texts)]
    logits = torch.cat([target.forward(cache, [block])[0].logits[:, 0] for block in blocks])
    running = torch.ones_like(lengths, dtype=torch.bool)
    for position in range(new_tokens):
        yield logits[running]
        tokens = logits.argmax(1)
        running = running & ~torch.isin(tokens, eos)
        if position + 1 == new_tokens or not running.any():
            return
        block = Block.text(tokens.where(running, EMPTY)[:, None], lengths + position)
        logits = target.forward(cache, [block])[0].logits[:, 0]
