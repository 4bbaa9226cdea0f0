"""The union of two drafters: each part keeps its own taps, limits and hooks."""

import pytest
import torch

import specloop
from specloop import Chain, DraftTree, Eagle3, Engine, Merged, NGram, Sampling, SpecloopError, StaticTree
from specloop.engine.policies import Policy
from tests.models import quick_first, random_prompts, tiny_target, tokens_of

PROMPTS = random_prompts([1, 5, 17, 2, 9], vocab=6)


def small_target(device="cpu"):
    return tiny_target(vocab_size=6, device=device)


def paths_of(tokens, parents):
    """The tokens on the way to each live node but the root."""
    paths = {0: ()}
    for node, (token, parent) in list(enumerate(zip(tokens, parents, strict=True)))[1:]:
        if token >= 0:
            paths[node] = (*paths[parent], token)
    return list(paths.values())[1:]


def heads():
    return Eagle3(load_format="dummy", taps=[0, 1, 2]), specloop.DFlash(load_format="dummy", taps=[2, 1])


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1.5, seed=3)], ids=["greedy", "sampled"])
def test_merged_heads_give_plain_decodings_tokens(sampling):
    target, options = small_target(), dict(max_new_tokens=12, sampling=sampling)
    merged = Engine(target, drafter=Merged(*heads()), tree=StaticTree(), batch_size=4, max_num_tokens=8)
    assert tokens_of(merged.generate(PROMPTS, **options)) == tokens_of(Engine(target).generate(PROMPTS, **options))


def test_merged_heads_catch_up_after_steps_without_drafts():
    class Resting(Policy):
        steps = 0

        def choose(self, batch_size):
            self.steps += 1
            return self.shape if self.steps > 40 else None

    def last_draft(drafter):
        engine = Engine(small_target(), drafter=drafter, tree=Chain(2), policy=Resting())
        tree = engine.generate(PROMPTS[1:2], max_new_tokens=45, trace=True)[0].trees[40]
        return set(paths_of(tree["tokens"], tree["parents"]))

    first, second = heads()
    assert first.backlog is not None
    merged = last_draft(Merged(first, second))
    assert merged and merged in (last_draft(first), last_draft(second))


@pytest.mark.slow
@pytest.mark.simulated_gpu
def test_merged_heads_run_in_a_graph():
    eager, captured = (
        Engine(small_target(device), drafter=Merged(*heads()), tree=Chain(2), batch_size=2)
        for device in ("cpu", "cuda")
    )
    found, expected = (engine.generate(PROMPTS[:3], max_new_tokens=8) for engine in (captured, eager))
    assert [output.accepted_per_step for output in found] == [output.accepted_per_step for output in expected]
    assert not captured.notes


def test_each_part_keeps_its_own_context_limit():
    class Limited(specloop.Drafter):
        def __init__(self, token, limit):
            self.token, self.context_limit = token, limit

        def propose(self, sequences, budget):
            return DraftTree.from_chain(sequences.roots, torch.where(budget.depth > 0, self.token, -1)[:, None])

    def proposed(*limits):
        engine = Engine(tiny_target(), drafter=Merged(*map(Limited, [7, 8], limits)), tree=Chain(1))
        trees = engine.generate([[1]], max_new_tokens=7, trace=True)[0].trees
        return [paths_of(tree["tokens"], tree["parents"]) for tree in trees]

    assert proposed(4, 6) == [[(7,)]] * 2 + [[(8,)]] * 2 + [[]] * 2
    assert proposed(3, None) == [[(7,)]] + [[(8,)]] * 4 + [[]]


def test_every_hook_is_forwarded():
    hooks = [name for name, value in vars(specloop.Drafter).items() if callable(value) and not name.startswith("_")]
    # Merged offers the prefix cache no pools, so both drafters are shown a cached prefix by `observe_prompt`.
    assert set(hooks) - set(vars(Merged)) == {"prompt_pools", "skip_prompt"}
    calls, parts = [], (NGram(), NGram())
    for part in parts:
        part.end_request = lambda sequences, row, part=part: calls.append(part)
    Engine(tiny_target(), drafter=Merged(*parts)).generate([[1]], max_new_tokens=2)
    assert calls == list(parts)


@pytest.mark.parametrize("verifier", quick_first([specloop.Rejection, specloop.Match, specloop.Traversal]))
def test_a_merged_sampler_is_lossless(verifier):
    drafter = Merged(specloop.DraftModel(specloop.audit.draft_model()), NGram())
    assert specloop.audit_verifier(verifier(), drafter=drafter, tree=Chain(2), samples=4000, length=4).lossless


def test_the_parts_must_be_two_distinct_drafters():
    for second in (same := NGram(), lambda history, max_tokens: []):
        with pytest.raises(SpecloopError, match="two distinct Drafters"):
            Merged(same, second)
