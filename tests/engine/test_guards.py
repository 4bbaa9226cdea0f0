"""A user's part may read the requests' settings and the target's weights, and is refused if it changes them."""

from dataclasses import replace

import pytest
import torch

import specloop
from specloop import Engine, Match, NGram, Sampling, SpecloopError, Target
from specloop.engine import guards
from specloop.engine.user_parts import runs_user_code
from specloop.evaluation.live import LiveEvaluation
from tests.models import random_prompts, static, tiny_model

PROMPTS = [[1, 2, 3, 1, 2], [4, 4], [5, 6, 5]]


def decode(engine):
    return engine.generate(PROMPTS, max_new_tokens=[3, 6, 4], sampling=Sampling(temperature=0.73))


def meddler(edit):
    class Meddler(specloop.Drafter):
        def propose(self, sequences, budget):
            edit(sequences)
            return specloop.DraftTree.from_roots(sequences.roots)

    return Meddler()


def replace_params(sequences):
    sequences.params = sequences.params._replace(top_p=sequences.params.top_p / 2)


EDITS = {
    "temperature": lambda sequences: sequences.params.temperature.clamp_(max=0.7),
    "stream": lambda sequences: sequences.params.stream.data.add_(1),
    "min_p": lambda sequences: sequences.params.min_p.numpy().fill(0.5),
    "presence_penalty": lambda sequences: sequences.penalties.presence_penalty[:1].fill_(1),
    "limits": lambda sequences: sequences.limits.sub_(1),
    "top_p": replace_params,
    "sampling": lambda sequences: [object.__setattr__(each, "top_k", 2) for each in sequences.sampling.values()],
}


@pytest.fixture(scope="module")
def target():
    return Target(tiny_model(num_hidden_layers=1))


@pytest.mark.parametrize("mode", [lambda engine: engine, static])
@pytest.mark.parametrize("setting", EDITS)
def test_a_drafter_that_changes_a_setting_is_refused(target, setting, mode):
    with pytest.raises(SpecloopError, match=f"drafter Meddler changed a request's `{setting}`"):
        decode(mode(Engine(target, drafter=meddler(EDITS[setting]), batch_size=2)))


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("setting", ["temperature", "stream"])
def test_it_is_refused_on_a_gpu_too(setting):
    target = Target(tiny_model(dtype=torch.float32, num_hidden_layers=1).cuda())
    with pytest.raises(SpecloopError, match=f"changed a request's `{setting}`"):
        decode(Engine(target, drafter=meddler(EDITS[setting]), backend="torch"))


def test_a_verifier_and_a_policy_are_refused_too(target):
    class Cooling(Match):
        def __call__(self, logits, tree, sequences, depths):
            sequences.params.temperature.mul_(0.5)
            return super().__call__(logits, tree, sequences, depths)

    class Greedy(specloop.Policy):
        def choose(self, batch_size):
            return self.shape

        def allot(self, sequences, budget):
            sequences.sampling.update({row: replace(each, temperature=0) for row, each in sequences.sampling.items()})
            return budget

    with pytest.raises(SpecloopError, match="verifier Cooling changed"):
        decode(Engine(target, drafter=NGram(), verifier=Cooling()))
    with pytest.raises(SpecloopError, match="policy Greedy changed"):
        decode(Engine(target, drafter=NGram(), policy=Greedy()))


def test_a_part_that_changes_a_copy_is_served(target):
    drafter = meddler(lambda sequences: sequences.params.temperature.clone().clamp_(max=0.7))
    ours, plain = decode(Engine(target, drafter=drafter, batch_size=2)), decode(Engine(target))
    assert [each.token_ids for each in ours] == [each.token_ids for each in plain]


@pytest.mark.parametrize("route", [lambda weight: weight.detach(), lambda weight: weight.data])
@pytest.mark.parametrize("name", ["lm_head.weight", "model.norm.weight"])
def test_a_part_that_changes_one_weight_is_refused(name, route):
    model = tiny_model(dtype=torch.float32, num_hidden_layers=1)

    def propose(history, max_tokens):
        route(model.get_parameter(name)).view(-1)[3] = 0.25
        return []

    with pytest.raises(SpecloopError, match=r"weights of .* changed .* drafter propose"):
        decode(Engine(Target(model), drafter=propose))


def test_an_evaluation_checks_a_large_target_after_every_round(monkeypatch):
    monkeypatch.setattr(guards, "_SMALL_TARGET_BYTES", 0)
    model, armed = tiny_model(num_hidden_layers=1), []
    drafter = meddler(lambda sequences: armed and model.lm_head.weight.data.mul_(1.01))
    engine = Engine(Target(model), drafter=drafter)
    rounds = iter(LiveEvaluation(engine, random_prompts([3, 4]), max_new_tokens=3, sampling=Sampling()))
    armed.append(next(rounds))
    with pytest.raises(SpecloopError, match="weights of"):
        next(rounds)


def test_a_loss_that_changes_the_weights_is_refused(tmp_path):
    model = tiny_model(dtype=torch.float32)

    def loss(logits, wanted):
        model.lm_head.weight.data.mul_(0.9)
        return (logits - wanted).square().mean(1)

    engine = Engine(Target(model), drafter=specloop.Eagle3())
    data = specloop.TrainingData(prompts=random_prompts([4] * 6), max_new_tokens=6)
    training = specloop.Training(loss=loss, max_steps=1, epochs=1)
    with pytest.raises(SpecloopError, match="perhaps by the loss"):
        specloop.train_drafter(engine, folder=tmp_path, data=data, training=training, cache_dir=tmp_path / "cache")


def test_only_a_users_code_is_guarded(target):
    model = specloop.DraftModel(target)
    decode(Engine(target, drafter=model))
    built_in = [model, NGram(), Match(), specloop.Adaptive(), specloop.StaticTree(), specloop.Merged(model, NGram())]
    assert not any(map(runs_user_code, built_in))
    assert runs_user_code(specloop.Merged(NGram(), meddler(print)))
