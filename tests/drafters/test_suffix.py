"""Suffix decoding against a search through every substring."""

import copy
import random
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specloop import BestFirstTree, Chain, Engine, SuffixDecoding, SuffixIndex
from specloop.evaluation import Rollout
from specloop_kernels import native
from specloop_kernels.drafting.suffix import END, DraftRule, SuffixScan, SuffixTrie
from tests.models import random_prompts, tiny_target

texts = st.lists(st.integers(0, 2), min_size=1, max_size=25)


def count(corpus, run):
    return sum(text[start : start + len(run)] == run for text in corpus for start in range(len(text)))


def expected_tokens(corpus, match, most, depth, width, floor):
    """Under the best draft after this match. A path's probability is its count over the match's."""
    paths, level = [], [match] if count(corpus, match) else []
    for _ in range(depth):
        ranked = (sorted(([*path, token] for token in range(3)), key=lambda run: -count(corpus, run)) for path in level)
        level = [run for children in ranked for run in children[:width] if count(corpus, run)]
        paths += [Fraction(count(corpus, run), count(corpus, match)) for run in level]
    return sum(sorted((each for each in paths if each >= floor), reverse=True)[:most])


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    texts,
    st.lists(texts, max_size=3),
    st.sampled_from([Chain(depth=3), BestFirstTree(nodes=6, depth=3)]),
    st.sampled_from([4, 24]),
)
def test_the_draft_has_the_most_expected_tokens(text, outputs, shape, max_depth):
    drafter = SuffixDecoding(max_depth=max_depth, max_spec_factor=2, min_token_prob=0.1001)
    for output in outputs:
        drafter._outputs.add_text(np.array(output), most_tokens=100)
    draft = drafter._draft(SuffixIndex(max_depth), np.array(text), shape, 3)
    best = max(
        expected_tokens(
            corpus, text[-length:], min(2 * length, shape.nodes - 1), min(3, max_depth - length), shape.width, 0.1001
        )
        for corpus in ([text], outputs)
        for length in range(1, min(len(text), max_depth - 1) + 1)
    )
    assert abs(sum(node.probability for node in draft) - best) < 1e-9
    paths = [[text[-1]]]
    for node in draft:
        paths.append([*paths[node.parent], node.token])
    assert any(all(count(corpus, path) for path in paths[1:]) for corpus in ([text], outputs))


def accepted(outputs):
    return [sum(output.accepted_per_step) for output in outputs]


def test_earlier_outputs_help_until_they_are_evicted():
    first, other = random_prompts([4, 5])
    for cached, helped in ((42, True), (41, False)):  # each output takes 21
        engine = Engine(tiny_target(), drafter=SuffixDecoding(max_cached_tokens=cached))
        before, _, after = accepted(engine.generate([first, other, first], max_new_tokens=20))
        assert (after > before + 5) == helped and len(engine.drafter._outputs) <= cached


def test_each_replay_starts_from_nothing(tmp_path):
    prompts, engine = random_prompts([4, 5, 6]), Engine(tiny_target(), drafter=SuffixDecoding())
    live = engine.generate(prompts, max_new_tokens=20)
    rollout = Rollout(tiny_target(), prompts, max_new_tokens=20, cache_dir=tmp_path)
    assert rollout.replay(engine) == rollout.replay(engine) == live


@pytest.mark.skipif(not native.available(), reason="no C compiler")
@pytest.mark.parametrize("seed", range(12))
def test_the_trie_drafts_what_its_twin_does_as_texts_come_and_go(seed):
    rng = random.Random(seed)
    max_depth, vocabulary = rng.choice([2, 5, 24]), rng.choice([1, 2, 4, 40])
    trie, twin, text = SuffixTrie(max_depth), SuffixScan(max_depth), [0]
    for step in range(120):
        loop = [rng.randrange(vocabulary) for _ in range(rng.choice([1, 3, 30]))]
        tokens = rng.choice([loop, loop * 9, [*loop, END], text[-rng.randrange(1, 60) :]])
        dropped = rng.randrange(len(trie) + 1) if rng.random() < 0.1 else 0
        text += [token for token in tokens if token != END]
        for counts in (trie, twin):
            counts.drop(dropped)
            counts.append(np.array(tokens))
        if step == 60:
            trie = copy.deepcopy(trie)
        sizes = rng.choice([1, 4, 15, 40]), rng.randint(1, 6), rng.choice([1, 3, 50])
        rule = DraftRule(*sizes, rng.choice([0.5, 1, 9]), rng.choice([-1, 0, 2]), rng.choice([0, 0.1]))
        tail = np.array(text[: len(text) - rng.choice([0, 0, rng.randrange(len(text))])][-30:])
        assert len(trie) == len(twin) and trie.draft(tail, rule) == twin.draft(tail, rule)
