"""Smallest and oversized trees, drafts that come to nothing, and rounding."""

import pytest
import torch

from specloop import (
    Chain,
    Drafter,
    DraftModel,
    DraftTree,
    DynamicTree,
    Engine,
    NGram,
    Proposal,
    Sampling,
    SpecloopError,
    StaticTree,
    Target,
)
from specloop.data import Prompt
from specloop.evaluation.conditions import findings
from specloop.evaluation.divergence import find_divergence
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.rounds import in_input_order
from specloop.findings import messages
from tests.models import (
    VOCAB,
    WINDOW,
    perturbed,
    random_prompts,
    reference,
    scripted,
    static,
    tiny_model,
    tiny_target,
    wrong,
)

PROMPT = random_prompts([7], seed=3)[0]


@pytest.mark.parametrize("mode", [lambda engine: engine, static], ids=["trimmed", "padded"])
@pytest.mark.parametrize(
    ("shape", "proposed"),
    [
        (Chain(depth=1), 1),
        (StaticTree([[0], [1]]), 2),
        (DynamicTree(nodes=2, depth=1, top_k=1), 1),
        (DynamicTree(nodes=50, depth=2, top_k=2), 2 + 4),
        (DynamicTree(nodes=100, depth=1, top_k=VOCAB + 2), VOCAB),
    ],
    ids=repr,
)
def test_a_degenerate_tree_proposes_only_the_nodes_that_exist(shape, proposed, mode):
    target = tiny_target()
    engine = mode(Engine(target, drafter=DraftModel(perturbed(target.model)), tree=shape))
    (output,) = engine.generate([PROMPT], max_new_tokens=10)
    assert output.token_ids == reference(target.model, PROMPT, 10)
    assert output.proposed_per_step[0] == proposed and sum(output.accepted_per_step) > 0


@pytest.mark.parametrize("mode", [lambda engine: engine, static], ids=["trimmed", "padded"])
@pytest.mark.parametrize("depth", [1, WINDOW + 3])
def test_the_right_guess_lies_behind_a_wrong_one(depth, mode):
    """At depth 1 it is the least that moves in the cache. Deeper, its first nodes leave the window of its last."""
    target = tiny_target("mistral")
    truth = reference(target.model, PROMPT, 1 + 3 * (depth + 1))
    drafter = scripted([PROMPT], [truth], lambda right, position: [list(map(wrong, right)), right])
    (output,) = mode(Engine(target, drafter=drafter, tree=Chain(depth))).generate([PROMPT], max_new_tokens=len(truth))
    assert (output.token_ids, output.accepted_per_step) == (truth, [depth] * 3)


@pytest.mark.parametrize("prompt", [[9], [4, 8, 15, 16]])
def test_an_ngram_without_a_match_takes_an_ordinary_step(prompt):
    expected = reference(tiny_target().model, prompt, 3)
    assert expected[0] not in prompt
    (output,) = Engine(tiny_target(), drafter=NGram()).generate([prompt], max_new_tokens=3)
    assert (output.token_ids, output.emitted_per_step, output.proposed_per_step[0]) == (expected, [1, 1], 0)


@pytest.mark.parametrize("shape", [(2, VOCAB), (2, 2, VOCAB), (1, 3, VOCAB), (1, 2, VOCAB + 1)])
def test_a_q_of_the_wrong_shape_names_its_drafter(shape):
    class Misshapen(Drafter):
        def propose(self, sequences, budget):
            chain = DraftTree.from_chain(sequences.roots, torch.tensor([[5]]))
            return DraftTree(chain.tokens, chain.parents, Proposal(torch.zeros(shape), drawn="with_replacement"))

    with pytest.raises(SpecloopError, match=rf"drafter Misshapen .* of shape .*; expected \[1, 2, {VOCAB}\]"):
        Engine(tiny_target(), drafter=Misshapen()).generate([PROMPT])


def test_an_evaluation_says_how_many_outputs_outgrew_the_drafter():
    target = Target.from_pretrained("tiny", device="cpu")
    engine = Engine(target, drafter=DraftModel(tiny_model(vocab_size=target.vocab_size, max_position_embeddings=32)))
    prompts = [Prompt(index, "all", (text,)) for index, text in enumerate(["Hi", "A prompt that is past the limit"])]
    evaluation = LiveEvaluation(engine, prompts, max_new_tokens=4, sampling=Sampling())
    said = messages(findings(evaluation, in_input_order(list(evaluation))))
    assert any(note.startswith("1 output") and "drafter's context limit of 32 tokens" in note for note in said)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=0.8, top_k=12)], ids=["greedy", "sampled"])
def test_in_bfloat16_outputs_part_only_at_ties(sampling):
    model = tiny_model(dtype=torch.bfloat16)
    target = Target(model)
    engine = Engine(target, drafter=DraftModel(perturbed(model)), tree=StaticTree(), batch_size=6)
    requests = engine.make_requests(random_prompts([2, 3, 5, 8, 13, 21]), max_new_tokens=16, sampling=sampling)
    plain, outputs = Engine(target).run(requests).outputs, engine.run(requests).outputs
    for request, expected, output in zip(requests, plain, outputs, strict=True):
        divergence = find_divergence(target, request, output.token_ids, expected.token_ids)
        assert (divergence is None) == (output.token_ids == expected.token_ids)
        assert divergence is None or divergence.kind != "fault"
    assert sum(sum(output.accepted_per_step) for output in outputs) > 10
