"""The target's answers and hidden states, made shard by shard so that an interrupted job loses one at most."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from specloop.core.shapes import Chain
from specloop.engine import Engine
from specloop.engine.request import Request
from specloop.errors import SpecloopError
from specloop.training.corpus import Text, compute_features, storage_dtype
from specloop.training.recorder import Recorder
from specloop.training.settings import TrainingData
from specloop.training.store import Store, digest

Item = TypeVar("Item", Request, Text)

# Enough requests that slots refill, and few enough tokens that a shard's features fit in memory.
_REQUESTS_PER_SLOT, _SHARD_TOKENS = 2, 2**16
_USABLE_DISK = 0.8


class Shard:
    """Requests for the target to answer, or finished texts for it to read."""

    def __init__(self, requests: Sequence[Request] = (), texts: Sequence[Text] = ()) -> None:
        self.requests, self.texts = requests, texts
        self.most_tokens = sum(request.limit for request in requests) + sum(map(len, texts))
        asked = [(each.prompt_ids, each.limit, float(each.sampling.temperature), each.stream) for each in requests]
        self.key = digest(asked, [text.tokens.tolist() for text in texts])


def shard_requests(requests: Sequence[Request], batch_size: int) -> list[Shard]:
    ordered = sorted(requests, key=lambda request: (request.limit, request.prompt_ids))
    return [Shard(requests=group) for group in _cut(ordered, lambda request: request.limit, batch_size)]


def shard_texts(texts: Sequence[Text], batch_size: int) -> list[Shard]:
    return [Shard(texts=group) for group in _cut(sorted(texts, key=len), len, batch_size)]


def _cut(items: Sequence[Item], length: Callable[[Item], int], batch_size: int) -> list[list[Item]]:
    """The items come by length, because a batch attends as far as its longest text."""
    groups: list[list[Item]] = []
    for item in items:
        count = len(groups[-1]) if groups else 0
        if not groups or count >= _REQUESTS_PER_SLOT * batch_size or count * length(item) >= _SHARD_TOKENS:
            groups.append([])
        groups[-1].append(item)
    return groups


def roll_out(
    engine: Engine,
    shards: Sequence[Shard],
    taps: Sequence[int],
    data: TrainingData,
    store: Store,
    say: Callable[[str], None],
) -> tuple[list[list[Text]], int]:
    """The texts of each shard, and the number of shards that the cache had whole. Those are not made again."""
    taps = sorted(set(taps)) if _keeps_features(engine, shards, taps, data, store, say) else []
    results, cached, started = [], 0, time.perf_counter()
    for number, shard in enumerate(shards, start=1):
        with store.making(shard.key):
            missing = [tap for tap in taps if not store.has(store.features(shard.key, tap))]
            unanswered = shard.requests and not store.has(store.answers(shard.key))
            if unanswered:
                _answer(engine, shard, taps, data.batch_size, store)
            texts = shard.texts or _answered(shard, store)
            if missing and not unanswered:
                features = [compute_features(engine.target, text.tokens, missing) for text in texts]
                _write_features(shard, missing, features, store)
        stored = {tap: store.features(shard.key, tap) for tap in taps}
        offsets = accumulate((len(text) - 1 for text in texts), initial=0)
        results.append([replace(text, stored=stored, offset=at) for text, at in zip(texts, offsets, strict=False)])
        if missing or unanswered:
            say(f"Rollouts: shard {number} of {len(shards)}, {time.perf_counter() - started:.0f} s")
        else:
            cached += 1
    return results, cached


def _keeps_features(
    engine: Engine,
    shards: Sequence[Shard],
    taps: Sequence[int],
    data: TrainingData,
    store: Store,
    say: Callable[[str], None],
) -> bool:
    target = engine.target
    need = storage_dtype(target).itemsize * sum(
        shard.most_tokens * target.feature_size(tap)
        for shard in shards
        for tap in set(taps)
        if not store.features(shard.key, tap).exists()
    )
    free = shutil.disk_usage(store.folder).free
    sizes = f"hidden states need up to {need / 1e9:.2f} GB more in {store.folder}, which has {free / 1e9:.1f} GB free"
    fits = need <= _USABLE_DISK * free
    if data.features == "disk" and not fits:
        raise SpecloopError(f"{sizes}; move cache_dir, lower train.data.limit, or set train.data.features=recompute")
    keeps = fits and data.features != "recompute"
    say(f"Rollouts: {sizes}." + ("" if keeps else " They are not kept: each epoch computes them again."))
    return keeps


def _answer(engine: Engine, shard: Shard, taps: Sequence[int], batch_size: int, store: Store) -> None:
    recorder = Recorder(taps)
    recording = Engine(
        engine.target,
        drafter=recorder,
        tree=Chain(depth=1),
        batch_size=batch_size,
        max_num_tokens=engine.max_num_tokens,
        backend=engine.backend,
    )
    outputs = recording._run(shard.requests).outputs
    for output in outputs:
        if output.error:
            raise SpecloopError(f"the target failed on training prompt {output.id}: {output.error}")
    # Features of other taps belong to the answers that were here before, which rounding may have made differently.
    for stale in store.folder.glob(f"{shard.key}.tap*"):
        stale.unlink()
    store.write(
        store.answers(shard.key),
        tokens=torch.tensor([token for output in outputs for token in output.token_ids]),
        lengths=torch.tensor([len(output.token_ids) for output in outputs]),
    )
    _write_features(shard, taps, [recorder.recorded[request.stream] for request in shard.requests], store)


def _write_features(shard: Shard, taps: Sequence[int], features: Sequence[Sequence[Tensor]], store: Store) -> None:
    for index, tap in enumerate(taps):
        store.write(store.features(shard.key, tap), features=torch.cat([text[index] for text in features]))


def _answered(shard: Shard, store: Store) -> list[Text]:
    stored, texts = store.read(store.answers(shard.key)), []
    for request, answer in zip(shard.requests, stored["tokens"].split(stored["lengths"].tolist()), strict=True):
        tokens = torch.cat([torch.tensor(request.prompt_ids), answer])
        texts.append(Text(tokens, torch.arange(len(tokens)) >= len(request.prompt_ids)))
    return texts
