"""Rollouts for training, made shard by shard so that an interrupted job loses one at most."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from specloop.core.memory import free_memory
from specloop.core.ranks import ALONE, Ranks
from specloop.core.sampling import Sampling
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, Chain, TreeShape
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters import Drafter
from specloop.engine import Engine
from specloop.engine.request import Request
from specloop.errors import SpecloopError
from specloop.released import rollout_settings
from specloop.rollouts.store import Store
from specloop.rollouts.text import Text, compute_features, storage_dtype
from specloop.storage import digest
from specloop.target import Target, TargetOutput

Item = TypeVar("Item", Request, Text)

# Enough requests that slots refill, and few enough tokens that a shard's features fit in memory.
REQUESTS_PER_SLOT, _SHARD_TOKENS = 2, 2**16
_USABLE_DISK = 0.8
_HOST = torch.device("cpu")


class Shard:
    """Requests for the target to answer, or finished texts for it to read."""

    def __init__(self, requests: Sequence[Request] = (), texts: Sequence[Text] = ()) -> None:
        self.requests, self.texts = requests, texts
        lengths = [request.limit for request in requests] + list(map(len, texts))
        self.most_tokens, self.longest = sum(lengths), max(lengths)
        self.key = digest(list(map(_asked, requests)), [text.tokens.tolist() for text in texts])


def _asked(request: Request) -> tuple[object, ...]:
    """A row's further settings count only where they are set, so that stored shards keep their names."""
    sampling = request.sampling
    asked = (request.prompt_ids, request.limit, float(sampling.temperature), request.stream)
    fields = rollout_settings(sampling)
    is_plain = fields == rollout_settings(Sampling(temperature=sampling.temperature, seed=sampling.seed))
    return asked if is_plain else (*asked, fields)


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
        if not groups or count >= REQUESTS_PER_SLOT * batch_size or count * length(item) >= _SHARD_TOKENS:
            groups.append([])
        groups[-1].append(item)
    return groups


def roll_out(
    engine: Engine,
    shards: Sequence[Shard],
    taps: Sequence[int],
    store: Store,
    say: Callable[[str], None],
    *,
    batch_size: int,
    features: str = "auto",
    ranks: Ranks = ALONE,
) -> tuple[list[list[Text]], int]:
    """The texts of each shard, and the number of shards that the cache had whole. Those are not made again.

    The ranks make a shard each at a time, and all get every text.
    """
    target, taps = engine.target, sorted(set(taps))

    def has_disk() -> bool:
        need = sum(shard.most_tokens * feature_bytes(target, _missing(shard, taps, store)) for shard in shards)
        return keeps_features(need, store.folder, features, say)

    def make(own: Sequence[Shard]) -> int:
        return sum(_complete(engine, shard, kept, batch_size, store) for shard in own)

    kept = taps if ranks.first(has_disk) else []
    ranks.each(_require_memory, target, shards[ranks.rank :: ranks.size], kept, batch_size, store)
    cached, started = len(shards), time.perf_counter()
    for first in range(0, len(shards), ranks.size):
        together = shards[first : first + ranks.size]
        if made := sum(ranks.each(make, together[ranks.rank : ranks.rank + 1])):
            cached -= made
            say(f"Rollouts: shard {first + len(together)} of {len(shards)}, {time.perf_counter() - started:.0f} s")
    files = [store.answers(shard.key) for shard in shards if shard.requests]
    files += [store.features(shard.key, tap) for shard in shards for tap in kept]
    if not all(ranks.each(lambda: all(path.exists() for path in files))):
        raise SpecloopError(f"{store.folder} lacks rollouts just made; cache_dir must be one folder that all ranks see")
    return [_stored_texts(shard, kept, store) for shard in shards], cached


def _missing(shard: Shard, taps: Sequence[int], store: Store) -> list[int]:
    return [tap for tap in taps if not store.features(shard.key, tap).exists()]


def _require_memory(
    target: Target, shards: Sequence[Shard], taps: Sequence[int], batch_size: int, store: Store
) -> None:
    for shard in shards:
        if shard.requests and not store.answers(shard.key).exists():
            slots = min(batch_size, len(shard.requests))
            require_memory(target, taps, slots=slots, positions=shard.longest, tokens=shard.most_tokens)
        elif missing := _missing(shard, taps, store):
            require_memory(target, missing, slots=1, positions=shard.longest, tokens=shard.most_tokens)


def _complete(engine: Engine, shard: Shard, taps: Sequence[int], batch_size: int, store: Store) -> bool:
    """Make what the cache lacks of a shard, and say whether it lacked anything."""
    with store.making(shard.key):
        if shard.requests and not store.has(store.answers(shard.key)):
            _answer(engine, shard, taps, batch_size, store)
            return True
        if missing := [tap for tap in taps if not store.has(store.features(shard.key, tap))]:
            texts = shard.texts or _answered(shard, store)
            features = [compute_features(engine.target, text.tokens, missing) for text in texts]
            _write_features(shard, missing, features, store)
        return bool(missing)


def _stored_texts(shard: Shard, taps: Sequence[int], store: Store) -> list[Text]:
    texts, stored = shard.texts or _answered(shard, store), {tap: store.features(shard.key, tap) for tap in taps}
    offsets = accumulate((len(text) - 1 for text in texts), initial=0)
    return [replace(text, stored=stored, offset=at) for text, at in zip(texts, offsets, strict=False)]


def _answer(engine: Engine, shard: Shard, taps: Sequence[int], batch_size: int, store: Store) -> None:
    capture = FeatureCapture(taps)
    recording = Engine(
        engine.target,
        drafter=capture,
        tree=Chain(depth=1),
        batch_size=batch_size,
        max_num_tokens=engine.config.max_num_tokens,
        backend=engine.config.backend,
        prefix_cache=False,
    )
    outputs = recording.run(shard.requests).outputs
    for output in outputs:
        if output.error:
            raise SpecloopError(f"the target failed on training prompt {output.id}: {output.error}")
    # Features of other taps belong to the answers that were here before, which rounding may have made differently.
    for stale in store.folder.glob(f"{shard.key}.tap*"):
        stale.unlink()
    features = []
    for request, output in zip(shard.requests, outputs, strict=True):
        count = len(request.prompt_ids) + len(output.token_ids) - 1  # under overlap, a step runs past a stop string
        features.append([tap[:count] for tap in capture.captured[request.stream]])
    _write_features(shard, taps, features, store)
    # Last, so that a job killed before this starts the shard again: a second pass would round the features otherwise.
    store.write(
        store.answers(shard.key),
        tokens=torch.tensor([token for output in outputs for token in output.token_ids]),
        lengths=torch.tensor([len(output.token_ids) for output in outputs]),
    )


def _write_features(shard: Shard, taps: Sequence[int], features: Sequence[Sequence[Tensor]], store: Store) -> None:
    for index, tap in enumerate(taps):
        store.write(store.features(shard.key, tap), features=torch.cat([text[index] for text in features]))


def _answered(shard: Shard, store: Store) -> list[Text]:
    stored, texts = store.read(store.answers(shard.key)), []
    for request, answer in zip(shard.requests, stored["tokens"].split(stored["lengths"].tolist()), strict=True):
        tokens = torch.cat([torch.tensor(request.prompt_ids), answer])
        texts.append(Text(tokens, torch.arange(len(tokens)) >= len(request.prompt_ids)))
    return texts


class FeatureCapture(Drafter):
    """`captured` maps each finished request's stream to its taps, each [tokens - 1, H], on the host."""

    def __init__(self, taps: Sequence[int]) -> None:
        self.taps = tuple(taps)
        self.captured: dict[int, Sequence[Tensor]] = {}

    def attach(self, target: Target, shape: TreeShape) -> None:
        self._sizes, self._dtype = list(map(target.feature_size, self.taps)), storage_dtype(target)

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        size = (len(sequences), sequences.max_length, sum(self._sizes))
        self._features = sequences.tokens.new_zeros(size, dtype=self._dtype)

    def observe_prompt(self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        if features is not None:
            self._features[rows, span] = features

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        return DraftTree.from_roots(sequences.roots)

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        if output.features is not None:
            rows = torch.arange(len(sequences), device=verdict.count.device)
            self._features[rows, sequences.lengths - verdict.count - 1] = output.features[:, 0].to(self._dtype)

    def end_request(self, sequences: Sequences, row: int) -> None:
        features = self._features[row, : int(sequences.lengths[row]) - 1].to("cpu", copy=True)
        self.captured[int(sequences.params.stream[row])] = features.split(self._sizes, dim=1) if self.taps else ()


def feature_bytes(target: Target, taps: Sequence[int]) -> int:
    """The bytes that one token's stored features take."""
    return storage_dtype(target).itemsize * sum(map(target.feature_size, taps))


def keeps_features(need: int, folder: Path, choice: str, say: Callable[[str], None]) -> bool:
    free = shutil.disk_usage(folder).free
    sizes = f"hidden states need up to {need / 1e9:.2f} GB more in {folder}, which has {free / 1e9:.1f} GB free"
    fits = need <= _USABLE_DISK * free
    if choice == "disk" and not fits:
        raise SpecloopError(f"{sizes}; move cache_dir, lower train.data.limit, or set train.data.features=recompute")
    keeps = fits and choice != "recompute"
    say(f"Rollouts: {sizes}." + ("" if keeps else " They are not kept: each epoch computes them again."))
    return keeps


def require_memory(target: Target, taps: Sequence[int], *, slots: int, positions: int, tokens: int) -> None:
    """For a shard of `tokens`, with `slots` texts of `positions` in flight. Activations are not counted."""
    features = feature_bytes(target, taps)
    needs = {target.device: slots * positions * (target.kv_bytes_per_token + features)}
    needs[_HOST] = needs.get(_HOST, 0) + 2 * tokens * features  # by text, and joined to be written
    for device, need in needs.items():
        if need > (free := free_memory(device)):
            raise SpecloopError(
                f"rollouts of {slots} texts of up to {positions} tokens at a time need {need / 1e9:.2f} GB, and "
                f"{device} has {free / 1e9:.2f} GB free; lower train.data.batch_size, train.data.max_new_tokens or "
                "train.data.max_length"
            )
