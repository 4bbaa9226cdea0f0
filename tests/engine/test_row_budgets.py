"""A policy sets each row's depth and nodes on the device."""

from dataclasses import replace

import pytest
import torch

from specloop import Engine, Policy, SpecloopError, StaticTree
from tests.engine.parts import DRAFTERS, drafts_by_position, prompts, target
from tests.models import reference, tokens_of
from tests.simulated_cuda import simulated_cuda

TREE, PROMPTS = StaticTree(depth=3), prompts([2, 3, 4, 5])


class ByPrompt(Policy):
    """Prompts of 2, 3, 4 and 5 tokens get depths of 0, 1, 2 and 3, and at most 2 to 5 nodes."""

    capturable = True

    def choose(self, batch_size):
        return self.shape

    def allot(self, sequences, budget):
        return replace(budget, depth=sequences.prompt_lengths - 2, nodes=sequences.prompt_lengths)


def cut(tokens, parents, depth, nodes):
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    return [token for token, level in zip(tokens, depths, strict=True) if level <= depth][:nodes]


@pytest.mark.parametrize("name", ["draft_model", "eagle3", "dflash"])
def test_each_row_scores_the_first_nodes_of_its_whole_tree(name):
    parts, call = dict(drafter=DRAFTERS[name](), tree=TREE, batch_size=4), dict(max_new_tokens=24, trace=True)
    whole = Engine(target(), **parts).generate(PROMPTS, **call)
    outputs = Engine(target(), **parts, policy=ByPrompt()).generate(PROMPTS, **call)
    assert tokens_of(outputs) == [reference(target().model, prompt, 24) for prompt in PROMPTS]
    assert [max(output.proposed_per_step) for output in outputs] == [0, 2, 3, 4]
    for depth in (1, 2, 3):
        found, full = drafts_by_position(outputs[depth]), drafts_by_position(whole[depth])
        assert (shared := found.keys() & full.keys())
        assert all(found[position][0] == cut(*full[position], depth, depth + 2) for position in shared)
    with simulated_cuda():
        engine = Engine(target("cuda"), **parts | dict(drafter=DRAFTERS[name]("cuda")), policy=ByPrompt())
        assert engine.generate(PROMPTS, **call) == outputs and engine.notes == []


def test_a_policy_cannot_allot_more_than_the_engine_allows():
    class Greedy(ByPrompt):
        def allot(self, sequences, budget):
            return replace(budget, depth=budget.depth + 50, nodes=budget.depth + 50)

    parts, call = dict(drafter=DRAFTERS["draft_model"](), tree=TREE), dict(max_new_tokens=5, trace=True)
    expected = Engine(target(), **parts).generate(PROMPTS, **call)
    assert Engine(target(), **parts, policy=Greedy()).generate(PROMPTS, **call) == expected


@pytest.mark.parametrize("depth", [2, torch.tensor(2), torch.ones(1)])
def test_a_malformed_budget_names_the_policy(depth):
    class Careless(ByPrompt):
        def allot(self, sequences, budget):
            return replace(budget, depth=depth)

    with pytest.raises(SpecloopError, match=r"policy Careless must allot a Budget.*int64 tensors of shape \[1\]"):
        Engine(target(), drafter=DRAFTERS["ngram"](), policy=Careless()).generate(PROMPTS[:1], max_new_tokens=4)
