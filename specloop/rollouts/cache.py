"""The target's answers and features in `cache_dir`. A file's name is a hash of all that shaped it."""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from specloop import released
from specloop.engine import Engine, Output
from specloop.engine.request import Request
from specloop.errors import SpecloopError
from specloop.rollouts.replay import Recording
from specloop.rollouts.store import Store
from specloop.storage import digest
from specloop.target import Target
from specloop.target.fingerprint import require_unedited, stale_weights

# Naming a target's folder takes a pass over its weights, which a sweep should pay for once.
_opened: WeakKeyDictionary[Target, dict[object, tuple[Store, str]]] = WeakKeyDictionary()


class RolloutCache:
    def __init__(self, target: Target, cache_dir: str | os.PathLike[str] | None) -> None:
        require_unedited(target)
        opened = {} if target.unknown_code else _opened.setdefault(target, {})
        place = (cache_dir, os.environ.get("XDG_CACHE_HOME"), tuple(target.eos_ids), target.weights_version)
        if place not in opened or not opened[place][0].folder.is_dir():
            opened[place] = Store(cache_dir, target), digest(target.tokenizer and target.tokenizer.get_vocab())
        self._target, (self.store, self._vocabulary) = target, opened[place]
        self.key = self.store.target_key
        self._weights_version = target.weights_version

    def require_current(self) -> None:
        """Refuse once the target has other weights than those that name this cache's folder."""
        if self._target.is_stale():
            raise stale_weights(self._target.name)
        if self._target.weights_version != self._weights_version:
            raise SpecloopError(f"the weights of {self._target.name} were refreshed after this rollout; make a new one")

    def answers(self, plain: Engine, requests: Sequence[Request]) -> list[Output]:
        """Plain decoding's outputs. The key holds what moves their rounding too, so that no job sees another's."""
        self.require_current()
        store, asked = self.store, list(map(_asked, requests))
        backend, parts = plain.config.backend, (asked, self._vocabulary, plain.config.batch_size)
        # Version 0.1 stored the answers of the C kernels under "torch" too, so nothing new is written under its key.
        key = self._key((*parts, released.backend_name(backend)), store.answers)
        if not store.has(store.answers(key)):
            key = self._key((*parts, "backend", backend), store.answers)
        with store.making(key):
            if not store.has(store.answers(key)):
                text = json.dumps(list(map(_stored, plain.run(requests).outputs)))
                store.write(store.answers(key), json=torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8))
            rows = json.loads(store.read(store.answers(key))["json"].numpy().tobytes())
        return [_restored(request, row) for request, row in zip(requests, rows, strict=True)]

    def recording(self, request: Request, answer: Sequence[int], taps: Sequence[int]) -> Recording:
        """Features always come from a pass over the finished text, so they do not depend on who asked first."""
        store, target = self.store, self._target
        bare = Recording.read(target, request, answer, ())
        if not taps:
            return bare
        text = ("evaluation", request.prompt_ids, answer)
        files = {tap: store.features(self._key(text, partial(store.features, tap=tap)), tap) for tap in sorted(taps)}
        if missing := [tap for tap, file in files.items() if not store.has(file)]:
            features = Recording.read(target, request, answer, missing).features
            with store.making(digest(*text, target.matmul)):
                for tap, part in zip(missing, features.split(list(map(target.feature_size, missing)), 1), strict=True):
                    store.write(files[tap], features=part.contiguous())
        parts = [store.read(files[tap])["features"] for tap in taps]
        return bare._replace(features=torch.cat(parts, dim=1))

    def _key(self, parts: Sequence[object], file: Callable[[str], Path]) -> str:
        """The target's own key, unless only a job without the native matmul has stored this file."""
        own = digest(*parts, self._target.matmul)
        if "native" not in self._target.matmul or file(own).exists():
            return own
        earlier = released.rollout_keys(parts, self._target.matmul, len(own))
        return next((key for key in earlier if file(key).exists()), own)


def _asked(request: Request) -> tuple[object, ...]:
    return request.prompt_ids, request.limit, released.rollout_settings(request.sampling), request.stream


def _stored(output: Output) -> dict[str, object]:
    if output.error:
        raise SpecloopError(f"the target failed on prompt {output.id}, so it has no rollout: {output.error}")
    return {"token_ids": output.token_ids, "text": output.text, "finish_reason": output.finish_reason}


def _restored(request: Request, row: dict) -> Output:
    steps = len(row["token_ids"]) - 1
    counts = {f"{name}_per_step": [0] * steps for name in ("accepted", "proposed", "tried")}
    about = dict(id=request.id, category=request.category, prompt_ids=request.prompt_ids)
    return Output(**{**row, **about, **counts, "emitted_per_step": [1] * steps})
