from collections import Counter
from itertools import product

import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import specloop
from specloop import Chain, DraftModel, Engine, NGram, Sampling, StaticTree
from tests.models import last_sibling_is_right, perturbed, random_prompts, scripted, static, tiny_target, tokens_of

PROMPTS = random_prompts([1, 5, 17, 8, 3])
MIXED = [
    Sampling(temperature=0.7, seed=1),
    Sampling(),
    Sampling(temperature=1.3, top_k=5, seed=2),
    Sampling(temperature=1.0, top_p=0.6, seed=3),
    Sampling(temperature=0.9, top_k=20, top_p=0.9, min_p=0.2, seed=4),
]


@pytest.fixture(scope="module")
def plain():
    engine = Engine(tiny_target())
    return [
        engine.generate([p], max_new_tokens=16, sampling=s)[0].token_ids for p, s in zip(PROMPTS, MIXED, strict=True)
    ]


@pytest.mark.parametrize("shape", [Chain(depth=3), StaticTree()], ids=["chain", "static"])
@pytest.mark.parametrize("drafter", ["ngram", "user", "draft_model"])
@pytest.mark.parametrize(("batch_size", "mode"), [(1, None), (3, None), (4, static)])
def test_sampled_output_equals_plain_decoding(plain, shape, drafter, batch_size, mode):
    target = tiny_target()
    drafters = {
        "ngram": NGram(),
        "user": scripted(PROMPTS, plain, last_sibling_is_right),
        "draft_model": DraftModel(perturbed(target.model)),
    }
    engine = Engine(target, drafter=drafters[drafter], tree=shape, batch_size=batch_size)
    assert tokens_of((mode(engine) if mode else engine).generate(PROMPTS, max_new_tokens=16, sampling=MIXED)) == plain


@pytest.mark.parametrize("drafter", [NGram, lambda: DraftModel(perturbed(tiny_target().model))], ids=["ngram", "model"])
@pytest.mark.sample(1)
def test_the_triton_back_end_gives_the_same_tokens_and_counts(drafter):
    pytest.importorskip("triton")
    by_torch, by_triton = (
        Engine(tiny_target(), drafter=drafter(), tree=StaticTree(), batch_size=3, backend=backend).generate(
            [prompt * 2 for prompt in PROMPTS], max_new_tokens=6, sampling=MIXED
        )
        for backend in ("torch", "triton")
    )
    assert by_triton == by_torch


def test_seeds_and_repeats_differ_and_order_does_not_matter():
    engine = Engine(tiny_target(), batch_size=4)

    def run(prompts, seed):
        return tokens_of(engine.generate(prompts, max_new_tokens=12, sampling=Sampling(temperature=1.0, seed=seed)))

    a, b = PROMPTS[:2]
    first, repeat, other = run([a, a, b], seed=1)
    assert first != repeat
    assert run([b, a, a], seed=1) == [other, first, repeat]
    assert run([a], seed=2) != [first]


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        (dict(top_k=3), [TopKLogitsWarper(3)]),
        (dict(top_p=0.7), [TopPLogitsWarper(0.7)]),
        (dict(min_p=0.3), [MinPLogitsWarper(0.3)]),
        (dict(top_k=4, top_p=0.85, min_p=0.15), [TopKLogitsWarper(4), TopPLogitsWarper(0.85), MinPLogitsWarper(0.15)]),
    ],
    ids=["temperature", "top_k", "top_p", "min_p", "all"],
)
@torch.inference_mode()
@pytest.mark.sample(2)
def test_whole_sequences_follow_transformers_distribution(settings, warpers):
    vocab, length, draws, prompt = 5, 3, 4000, [1, 2, 1]
    target = tiny_target(vocab_size=vocab)
    texts = torch.tensor([[*prompt, *tail] for tail in product(range(vocab), repeat=length)])
    scores = target.model(texts).logits[:, len(prompt) - 1 : -1].flatten(0, 1)
    for warper in [TemperatureLogitsWarper(1.6), *warpers]:
        scores = warper(None, scores)
    exact = scores.softmax(-1).view(-1, length, vocab).gather(2, texts[:, len(prompt) :, None]).prod(1)[:, 0]

    engine = Engine(target, drafter=DraftModel(perturbed(target.model, 0.1)), tree=StaticTree(), batch_size=1000)
    outputs = engine.generate([prompt] * draws, max_new_tokens=length, sampling=Sampling(temperature=1.6, **settings))
    seen = Counter(tuple(output.token_ids) for output in outputs)
    observed = torch.tensor([seen[tuple(text[len(prompt) :])] for text in texts.tolist()], dtype=torch.float64)
    assert observed[exact == 0].sum() == 0

    common = exact * draws >= 5
    common[exact.masked_fill(~common, 1).argmin()] = False  # so that the pooled cell is never empty
    pooled = [torch.cat([x[common], x[~common].sum()[None]]) for x in (observed, exact * draws)]
    assert common.sum() >= 4
    assert chisquare(*pooled).pvalue > 1e-4


def test_the_greedy_verifier_refuses_a_temperature():
    with pytest.raises(specloop.SpecloopError, match="use verifier=match"):
        Engine(tiny_target(), verifier=specloop.Greedy()).generate([[1]], sampling=Sampling(temperature=0.5))
