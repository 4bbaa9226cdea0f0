"""Each layer's state, against transformers' own cache; and the KV pool, against a dict."""

import random

import pytest
import torch

from specloop import DraftModel, Engine, SpecloopError, StaticTree
from specloop.target import KVCache, KVSpec
from tests.models import perturbed, random_prompts, static, tiny_target


@pytest.mark.parametrize("mode", [lambda engine: engine, static], ids=["trimmed", "padded"])
def test_a_drafter_reads_the_targets_keys_and_values_by_layer(mode):
    target, seen = tiny_target(), []

    class Reading(DraftModel):
        def propose(self, sequences, budget):
            for row in sequences.active.nonzero()[:, 0].tolist():
                text = sequences.history(row)[:-1]
                seen.append((text, [sequences.target_state[i].read(slice(row, row + 1), len(text)) for i in (0, 1)]))
            with pytest.raises(SpecloopError, match="layer 2 keeps no state; these do: 0, 1"):
                sequences.target_state[2]
            return super().propose(sequences, budget)

    engine = mode(Engine(target, drafter=Reading(perturbed(target.model)), tree=StaticTree(), batch_size=2))
    outputs = engine.generate(random_prompts([3, 11, 5]), max_new_tokens=9)
    assert len(seen) > 6 and any(sum(output.accepted_per_step) for output in outputs)
    for text, layers in seen:
        cache = target.model(torch.tensor([text]), use_cache=True).past_key_values
        torch.testing.assert_close(layers, [(each.keys, each.values) for each in cache.layers], atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_rows_keep_their_entries_while_others_open_and_close_and_the_pool_moves(seed):
    rng, held, tokens = random.Random(seed), {}, 40
    specs = [KVSpec(2, 3, 2, layer=0), KVSpec(1, 2, 2, layer=1), KVSpec(2, 3, 2, layer=2, shares=0)]
    sizes = dict(slots=5, max_length=30, margin=2)
    cache = KVCache(specs, **sizes, dtype=torch.float32, device=torch.device("cpu"), backend="torch")
    cache.resize(tokens)
    for _ in range(80):
        row, length = rng.randrange(5), rng.randint(1, 30)
        if row in held:
            cache.close(row)
            del held[row]
        elif length + sum(each[0].shape[2] for each in held.values()) <= tokens:
            cache.open(row, length)
            held[row] = torch.randn(1, 2, length, 3), torch.randn(1, 2, length, 2)
            cache.layers[0].write(slice(row, row + 1), torch.arange(length)[None], *held[row])
        elif rng.random() < 0.1:
            cache.resize(tokens := tokens + 5)
        elif rng.random() < 0.1:
            cache.widen(cache.margin + 1)
        assert cache.store.shape[::2] == (2, 2 + tokens + 5 * cache.margin)
        for row, expected in held.items():
            for layer in (0, 2):
                found = cache.layers[layer].read(slice(row, row + 1), expected[0].shape[2])
                torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_long_run_starts_as_zeros_and_spares_its_neighbours():
    sizes = dict(slots=3, max_length=5000, margin=3, dtype=torch.bfloat16, device=torch.device("cpu"))
    cache = KVCache([KVSpec(2, 5, 6)] * 2, backend="torch", **sizes)
    cache.resize(6000)
    cache.open(0, 7)
    cache.store.fill_(1)
    cache.open(1, 4001)
    expected = torch.ones_like(cache.store)
    expected[:, :, cache.runs[1].start : cache.runs[1].stop] = 0
    assert torch.equal(cache.store, expected)
