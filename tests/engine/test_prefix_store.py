"""The radix tree, against a list of the texts that it was given."""

import random

import numpy as np
import pytest
import torch

from specloop.engine import prefix_store
from specloop.engine.prefix_store import PrefixStore

TOKEN_BYTES = 16  # the id, and one entry in float64


def entries_of(text):
    """As in a model, each position's entry depends on all the tokens up to it."""
    values = [hash(tuple(text[: end + 1])) % 10007 for end in range(len(text))]
    return torch.tensor(values, dtype=torch.float64)[:, None]


def held_bytes(store):
    segments, total = list(store._roots.values()), 0
    for segment in segments:
        segments += segment.children.values()
        total += segment.tokens.nbytes
        total += sum(tensor.untyped_storage().nbytes() for tensor in segment.entries + segment.snapshot)
    return total


@pytest.mark.parametrize("capacity", [10**9, 40 * TOKEN_BYTES, 5 * TOKEN_BYTES, 0])
def test_it_gives_back_what_it_was_given_within_its_capacity(monkeypatch, capacity):
    monkeypatch.setattr(prefix_store, "_SEGMENT_TOKENS", 4)
    rng, store, added = random.Random(capacity), PrefixStore(), []
    for _ in range(200):
        namespace, text = rng.choice("ab"), rng.choices(range(2), k=rng.randint(1, 12))
        found, restored = store.find(namespace, np.array(text)), torch.zeros(len(text), 1, dtype=torch.float64)
        earlier = [other for own, other in added if own == namespace]
        longest = max(end for end in range(len(text) + 1) if any(text[:end] == other[:end] for other in [[], *earlier]))
        assert found.length == longest if capacity == 10**9 else found.length <= longest
        found.copy_to([restored], found.length)
        assert torch.equal(restored[: found.length], entries_of(text)[: found.length])
        if found.snapshot_length:
            assert text[: found.snapshot_length] in earlier
            assert found.snapshot[0] == entries_of(text)[found.snapshot_length - 1]

        store.add(namespace, np.array(text), [entries_of(text)], [entries_of(text)[-1]], capacity=capacity)
        added.append((namespace, text))
        assert store.nbytes == held_bytes(store) <= capacity
        if capacity >= 40 * TOKEN_BYTES:
            assert store.find(namespace, np.array(text)).snapshot_length == len(text)


def test_the_least_recently_used_text_goes_first():
    store, texts = PrefixStore(), [[token] * 10 for token in range(3)]
    for text in texts:
        store.find("", np.array(texts[0]))
        store.add("", np.array(text), [entries_of(text)], capacity=20 * TOKEN_BYTES)
    assert [store.find("", np.array(text)).length for text in texts] == [10, 0, 10]


def test_an_earlier_revision_shows_nothing_that_was_added_or_rewritten_later():
    store, tokens, entries = PrefixStore(), np.arange(30), [torch.zeros(30, 1)]
    store.add("", tokens[:20], entries, capacity=10**6)
    earlier = store.revision
    for length in (10, 30):
        store.add("", tokens[:length], entries, [torch.ones(1)], capacity=10**6)
    prefix = store.find_as_of("", tokens, earlier)
    assert (prefix.length, prefix.snapshot_length) == (20, 0)
    store.shrink(0)
    store.add("", tokens, entries, capacity=10**6)
    assert store.find_as_of("", tokens, earlier).length == 0
