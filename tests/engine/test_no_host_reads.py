import pytest
import torch

from specloop import Chain, DraftModel, Engine, NGram, Sampling, StaticTree
from tests.host_reads import HostRead, guard_steps
from tests.models import perturbed, random_prompts, static, tiny_target, tokens_of

PROMPTS = [prompt * 2 for prompt in random_prompts([2, 5, 3])]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=0.8, top_k=9, top_p=0.9, min_p=0.05)])
@pytest.mark.parametrize("shape", [Chain(depth=3), StaticTree()], ids=["chain", "static"])
@pytest.mark.parametrize("drafter", [lambda: None, NGram, lambda: DraftModel(perturbed(tiny_target("gemma2").model))])
def test_the_step_reads_nothing_on_the_host(monkeypatch, drafter, shape, sampling):
    engine = Engine(tiny_target("gemma2"), drafter=drafter(), tree=shape, batch_size=2)
    trimmed = engine.generate(PROMPTS, max_new_tokens=7, sampling=sampling)
    steps = guard_steps(monkeypatch)
    padded = static(engine).generate(PROMPTS, max_new_tokens=7, sampling=sampling)
    assert steps and padded == trimmed and len(tokens_of(padded)[0]) == 7


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: int(x[0]),
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: torch.masked_select(x, x > 0),
    ],
)
def test_the_guard_catches_each_kind_of_read(monkeypatch, read):
    class Reading(NGram):
        def propose(self, sequences, budget):
            read(sequences.lengths)
            return super().propose(sequences, budget)

    guard_steps(monkeypatch)
    with pytest.raises(HostRead):
        static(Engine(tiny_target(), drafter=Reading())).generate(PROMPTS, max_new_tokens=3)
