"""What a drafter can see and say, and the trees that are grown from its scores."""

from itertools import product

import pytest
import torch

import specloop
from specloop import BestFirstTree, Drafter, Engine, Sampling, Scores, SpecloopError, draft_tree
from tests.models import DEVICES, random_prompts, static, tiny_target

PROMPTS = random_prompts([3, 8], vocab=6)


class Table(Drafter):
    """The logits of a token given its depth and its parent."""

    def __init__(self, seed=0, answer=lambda logits: logits, **options):
        self.table = 2 * torch.randn(5, 6, 6, generator=torch.Generator().manual_seed(seed))
        self.answer, self.options, self.trees = answer, options, []

    def propose(self, sequences, budget):
        def score(level):
            return self.answer(self.table[level.depth][level.tree.tokens[:, level.nodes]])

        return draft_tree(sequences, budget, score, **self.options)

    def observe(self, sequences, output, verdict):
        self.trees.append(sequences.tree)


def first_tree(drafter, tree, mode=lambda engine: engine, sampling=None, **parts):
    engine = mode(Engine(tiny_target(vocab_size=6), drafter=drafter, tree=tree, **parts))
    return engine.generate(PROMPTS[:1], max_new_tokens=9, sampling=sampling, trace=True)[0].trees[0]


def paths_of(tree):
    paths = [(tree["tokens"][0],)]
    for token, parent in zip(tree["tokens"][1:], tree["parents"][1:], strict=True):
        paths.append((*paths[parent], token))
    return paths


def likelihood(table, path):
    return sum(float(table[depth, path[depth]].log_softmax(0)[token]) for depth, token in enumerate(path[1:]))


@pytest.mark.parametrize("mode", [lambda engine: engine, static])
@pytest.mark.parametrize(("seed", "nodes"), list(product(range(4), [2, 5, 16, 100])))
def test_best_first_equals_a_search_through_every_path(seed, nodes, mode):
    shape = BestFirstTree(nodes=nodes, depth=4, beam=1)
    found = paths_of(first_tree(drafter := Table(seed), shape.for_block_drafter(), mode))
    every = [(*found[0], *path) for depth in range(5) for path in product(range(6), repeat=depth)]
    assert found == sorted(every, key=lambda path: -likelihood(drafter.table, path))[:nodes]


@pytest.mark.parametrize("sampling", [None, Sampling(temperature=1, seed=1)])
@pytest.mark.parametrize("shape", [specloop.StaticTree(), BestFirstTree(nodes=7, depth=3)])
def test_candidates_draft_as_dense_logits_that_allow_nothing_else(shape, sampling):
    def candidates(logits):
        values, ids = logits.topk(3)
        return Scores(values.flip(2), ids=ids.where(ids != 2, -1).flip(2))

    def dense(logits):
        return logits.masked_fill((logits < logits.topk(3).values[..., -1:]) | (torch.arange(6) == 2), -torch.inf)

    found, expected = (first_tree(Table(answer=answer), shape, sampling=sampling) for answer in (candidates, dense))
    assert found == expected and len(found["tokens"]) > 4


class KeepsAll(specloop.Policy):
    def choose(self, batch_size):
        return self.shape

    def prune_tree(self, sequences, tree):
        return tree.live


@pytest.mark.parametrize("shape", [specloop.StaticTree(), specloop.DynamicTree(), BestFirstTree(nodes=9, depth=3)])
def test_survival_is_the_draft_probability_of_each_path(shape):
    paths = paths_of(first_tree(drafter := Table(), shape, policy=KeepsAll()))
    tree = drafter.trees[0]
    expected = torch.tensor([likelihood(drafter.table, path) for path in paths]).exp()
    torch.testing.assert_close(tree.survival(shape.depth)[tree.live], expected)


def test_a_stated_confidence_is_the_first_childs():
    drafter = Table(answer=lambda logits: Scores(logits, confidence=torch.full(logits.shape[:2], 0.75)))
    first_tree(drafter, specloop.Chain(depth=2), policy=KeepsAll())
    assert drafter.trees[0].survival(2).tolist() == [[1, 0.75, 0.5625]]


def test_a_stop_rule_ends_each_row_by_itself():
    drafter = Table(stop=lambda logits, _states: logits.softmax(-1).amax(-1) < 0.6)
    engine, lengths = Engine(tiny_target(vocab_size=6), drafter=drafter, batch_size=2), set()
    for output in engine.generate(PROMPTS, max_new_tokens=30, sampling=Sampling(temperature=5), trace=True):
        for tokens in (tree["tokens"] for tree in output.trees[:-4]):
            sure = [bool(drafter.table[depth, token].softmax(0).max() >= 0.6) for depth, token in enumerate(tokens)]
            assert all(sure[:-1]) and (len(tokens) == 5 or not sure[-1])
            lengths.add(len(tokens))
    assert len(lengths) > 2
    with pytest.raises(SpecloopError, match="a stop rule returns a bool tensor"):
        first_tree(Table(stop=lambda logits, _states: logits), specloop.Chain())


def test_observe_sees_the_roots_after_a_step_without_a_draft():
    first_tree(drafter := Table(), specloop.Chain(), max_concurrency=0)
    assert {tree.tokens.shape for tree in drafter.trees} == {(1, 1)}


@pytest.mark.parametrize("device", DEVICES)
def test_logged_values_come_back_by_request_and_step(device):
    class Logging(specloop.NGram):
        capturable = True

        def observe(self, sequences, output, verdict):
            sequences.log("emitted", verdict.count)

    engine = Engine(tiny_target(vocab_size=6, device=device), drafter=Logging(), batch_size=2)
    for output in engine.generate([*PROMPTS, [1]], max_new_tokens=[20, 9, 12]):
        assert output.logged == {"emitted": output.emitted_per_step}
