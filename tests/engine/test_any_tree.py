"""Whatever tree a drafter returns, the output is plain decoding's."""

import random

import pytest

from specloop import Chain, Engine, Sampling
from tests.models import VOCAB, random_prompts, scripted, static, tiny_target, tokens_of

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


@hypothesis.settings(max_examples=25, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    family=st.sampled_from(["llama", "mistral", "gpt_oss"]),
    seed=st.integers(0, 1000),
    depth=st.integers(1, 8),
    guesses=st.sampled_from([0, 1, 3, 30]),
    batch_size=st.integers(1, 4),
    max_num_tokens=st.integers(1, 20),
    temperature=st.sampled_from([0.0, 0.8]),
    padded=st.booleans(),
)
def test_random_trees(family, seed, depth, guesses, batch_size, max_num_tokens, temperature, padded):
    rng = random.Random(seed)
    target, prompts = tiny_target(family), random_prompts(rng.sample(range(1, 14), 3), seed)
    options = dict(max_new_tokens=rng.randint(1, 14), sampling=Sampling(temperature=temperature, top_p=0.9, seed=seed))
    plain = tokens_of(Engine(target).generate(prompts, **options))

    def guess(truth, position):
        return [[token if rng.random() < 0.6 else rng.randrange(VOCAB) for token in truth] for _ in range(guesses)]

    drafter = scripted(prompts, plain, guess)
    engine = Engine(target, drafter=drafter, tree=Chain(depth), batch_size=batch_size, max_num_tokens=max_num_tokens)
    outputs = (static(engine) if padded else engine).generate(prompts, **options)
    assert tokens_of(outputs) == plain
    assert all(sum(output.emitted_per_step) == len(output.token_ids) - 1 for output in outputs)
