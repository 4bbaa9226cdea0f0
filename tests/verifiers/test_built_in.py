import pytest
import torch

from specloop import (
    BlockVerification,
    Chain,
    DraftModel,
    Engine,
    Match,
    Rejection,
    Relaxed,
    Sampling,
    SpecloopError,
    StaticTree,
    Traversal,
    Typical,
)
from tests.host_reads import guard_steps
from tests.models import VOCAB, perturbed, random_prompts, reference, static, tiny_target, tokens_of

PROMPTS = random_prompts([2, 5, 3])
MIXED = [Sampling(temperature=0.8, top_k=9, top_p=0.9), Sampling(), Sampling(temperature=1.2, seed=1)]
RULES = [Rejection(), BlockVerification(), Traversal(), Typical(), Relaxed(span=(PROMPTS[0][0], 60))]


def engine(rule, **options):
    tree = Chain(depth=3) if isinstance(rule, BlockVerification) else StaticTree(depth=2)
    drafter = DraftModel(perturbed(tiny_target().model))
    return Engine(tiny_target(), drafter=drafter, tree=tree, verifier=rule, **options)


def decode(engine):
    return engine.generate(PROMPTS, max_new_tokens=7, sampling=MIXED)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_static_steps_read_nothing_on_the_host_and_the_batch_does_not_matter(monkeypatch, rule):
    alone = decode(engine(rule))
    steps = guard_steps(monkeypatch)
    assert decode(static(engine(rule, batch_size=2))) == alone and steps
    assert sum(sum(output.accepted_per_step) for output in alone) > 0


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
@pytest.mark.sample(2)
def test_the_triton_back_end_gives_the_same_tokens(rule):
    pytest.importorskip("triton")
    assert decode(engine(rule, batch_size=3, backend="triton")) == decode(engine(rule, batch_size=3, backend="torch"))


@pytest.mark.parametrize("rule", RULES[:4], ids=lambda rule: rule.name)
def test_a_greedy_request_gets_greedy_tokens_alone_and_in_a_sampled_batch(rule):
    expected = reference(tiny_target().model, PROMPTS[1], 7)
    assert decode(engine(rule, batch_size=3))[1].token_ids == expected
    assert engine(rule).generate(PROMPTS[1:2], max_new_tokens=7)[0].token_ids == expected


def next_probabilities(history):
    with torch.no_grad():
        return tiny_target().model(torch.tensor([history])).logits[0, -1].softmax(0)


def first_guesses_accepted(rule, sampling):
    """For each token: p, and whether it is accepted as the guess after one text."""
    prompts = [[*PROMPTS[0], 7]] * VOCAB
    guesses = iter(range(VOCAB))
    engine = Engine(tiny_target(), drafter=lambda *_: [next(guesses)], verifier=rule, batch_size=VOCAB)
    outputs = engine.generate(prompts, max_new_tokens=3, sampling=sampling)
    p = torch.stack([next_probabilities(prompts[0] + output.token_ids[:1]) for output in outputs])
    return p, torch.tensor([output.accepted_per_step[0] == 1 for output in outputs])


def test_typical_accepts_by_its_threshold():
    sampling = Sampling(temperature=1)
    p, accepted = first_guesses_accepted(Typical(epsilon=0.02, delta=0.2), sampling)
    _, matched = first_guesses_accepted(Match(), sampling)
    typical = p.diagonal() > (0.2 * (p * p.log()).sum(1).exp()).clamp(max=0.02)
    assert accepted.tolist() == (typical | matched).tolist() and 5 < typical.sum() < VOCAB - 5


@pytest.mark.parametrize(("top_k", "delta"), [(4, 1.0), (VOCAB, 0.1)])
def test_relaxed_accepts_by_rank_and_distance(top_k, delta):
    p, accepted = first_guesses_accepted(Relaxed(top_k=top_k, delta=delta), Sampling())
    near = (p[0] >= p[0].topk(top_k).values[-1]) & (p[0] >= p[0].max() - delta)
    assert accepted.tolist() == near.tolist() and 1 < near.sum() < VOCAB


BEGIN, END, FILLER = 50, 51, 52


@pytest.mark.parametrize(
    ("prompt", "inside"),
    [([1, 2], False), ([BEGIN, 2], True), ([BEGIN, 2, END], False), ([BEGIN, END, BEGIN], True), ([END, 2], False)],
)
def test_relaxed_holds_only_inside_its_span(prompt, inside):
    rule = Relaxed(top_k=VOCAB, delta=1, span=(BEGIN, END))
    engine = Engine(tiny_target(), drafter=lambda history, most: [FILLER] * most, verifier=rule)
    plain = reference(tiny_target().model, prompt, 5)
    assert not {BEGIN, END, FILLER} & set(plain)
    (tokens,) = tokens_of(engine.generate([prompt], max_new_tokens=5))
    assert tokens[:4] == ([plain[0], FILLER, FILLER, FILLER] if inside else plain[:4])


def test_relaxed_is_exact_again_after_the_step_that_ends_its_span():
    rule = Relaxed(top_k=VOCAB, delta=1, span=(BEGIN, END))
    engine = Engine(tiny_target(), drafter=lambda history, most: [END][:most], verifier=rule)
    (tokens,) = tokens_of(engine.generate([[BEGIN, 2]], max_new_tokens=7))
    assert tokens[1] == END and tokens[2:] == reference(tiny_target().model, [BEGIN, 2, *tokens[:2]], 5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Typical(epsilon=2), "verifier.epsilon"),
        (lambda: Relaxed(top_k=0), "verifier.top_k"),
        (lambda: Relaxed(span=(3, 3)), "two different tokens"),
        (lambda: Relaxed(span=(3, VOCAB)), "not a single token"),
        (lambda: Relaxed(span=("<think>", "</think>")), "not a single token"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(SpecloopError, match=message):
        Engine(tiny_target(), verifier=make())
