"""A researcher's own head, loss and whole family, trained with no edit to specloop."""

import pytest
import torch
from torch import nn

import specloop
from examples.entropy_stop import stop
from examples.gated_eagle3 import GatedHead
from specloop import Chain, Eagle3, Engine, SpecloopError, Training, TrainingData
from specloop.evaluation import Rollout
from specloop.planning import plan
from tests.models import random_prompts, reference, tiny_target, tokens_of

PROMPTS = random_prompts([4, 7] * 40, vocab=6)
HELD_OUT = "held_out_acceptance_length"


def target():
    return tiny_target(vocab_size=6, dtype=torch.float32)


@pytest.fixture
def train(tmp_path, tmp_path_factory):
    def run(drafter, name="run", **options):
        engine, data = (
            Engine(target(), drafter=drafter, tree=Chain(depth=3)),
            TrainingData(prompts=PROMPTS, max_new_tokens=12),
        )
        places = dict(folder=tmp_path / name, cache_dir=tmp_path_factory.getbasetemp())
        return engine, specloop.train_drafter(engine, data=data, training=Training(**{"epochs": 4} | options), **places)

    return run


def decoded(drafter):
    return Engine(target(), drafter=drafter, tree=Chain(depth=3)).generate(PROMPTS[:6], max_new_tokens=12, trace=True)


class Negated(specloop.Eagle3Head):
    def fuse(self, features):
        return self.fc(-features)


class BiasedMTP(specloop.MTPHead):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.bias = nn.Parameter(torch.zeros(1, 6))

    def logits(self, states):
        return super().logits(states) + self.bias[0]


class Squashed(specloop.DSparkHead):
    def fuse(self, features):
        return super().fuse(features).tanh()


@pytest.mark.parametrize(
    ("kind", "head"), [(Eagle3, GatedHead), (Eagle3, Negated), (specloop.MTP, BiasedMTP), (specloop.DSpark, Squashed)]
)
@pytest.mark.sample(2)
def test_a_changed_head_is_evaluated_as_it_was_trained(train, tmp_path, kind, head):
    engine, result = train(kind(head=head))
    assert type(engine.drafter.head) is head and engine.drafter.name == head.__name__ and result[HELD_OUT] > 1.5
    assert decoded(kind(checkpoint=tmp_path / "run/drafter", head=head)) == decoded(engine.drafter)
    with pytest.raises(SpecloopError, match=f"set drafter.head=file.py:{head.__name__}"):
        decoded(kind(checkpoint=tmp_path / "run/drafter"))


def test_a_subclass_that_builds_its_own_head_is_reloaded_with_it(train):
    class Mine(Eagle3):
        def _fresh(self, target):
            head = super()._fresh(target)
            head.__class__ = Negated
            return head

    assert type(train(Mine())[0].drafter.head) is Negated


def test_a_changed_head_can_start_from_a_stock_checkpoint(train, tmp_path):
    class Shifted(specloop.Eagle3Head):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.shift = nn.Parameter(torch.zeros(1, self.fc.out_features))

        def fuse(self, features):
            return super().fuse(features) + self.shift

    stock = train(Eagle3(layers=2))[0].drafter
    assert len(stock.head.layers) == 2
    assert decoded(Eagle3(checkpoint=tmp_path / "run/drafter", head=Shifted)) == decoded(stock)


def test_a_head_that_cannot_be_saved_fails_before_training(train, tmp_path):
    class Hidden(specloop.Eagle3Head):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.unregistered = [nn.Linear(self.fc.in_features, self.fc.out_features)]

        def fuse(self, features):
            return self.unregistered[0](features)

    with pytest.raises(SpecloopError, match="changes when it is saved and loaded"):
        train(Eagle3(head=Hidden))
    assert not (tmp_path / "run").exists()


def test_a_loss_function_trains_as_the_built_in_one(train):
    def soft_ce(draft_logits, target_logits):
        return -(target_logits.softmax(1) * draft_logits.log_softmax(1)).sum(1)

    histories = [
        train(Eagle3(), str(i), loss=loss, max_steps=12, precision="full")[1]
        for i, loss in enumerate(["soft_ce", soft_ce])
    ]
    built_in, own = (result["history"][0] for result in histories)
    assert own == pytest.approx(built_in, rel=0.02) and "accuracy_depth_3" in own and histories[1]["steps"] == 12
    with pytest.raises(SpecloopError, match=r"other settings \(train.loss\)"):
        train(Eagle3(), "1", loss=lambda draft, wanted: 2 * soft_ce(draft, wanted), max_steps=12, precision="full")
    with pytest.raises(SpecloopError, match="one loss for each row"):
        train(Eagle3(), "2", loss=lambda draft, wanted: soft_ce(draft, wanted).mean())


@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (lambda: specloop.DSpark(markov_head_type="gated", vocab_size=5), "ce_l1"),
        (lambda: specloop.DSpark(markov_head_type="rnn", layout="specforge"), "soft_ce"),
        (lambda: specloop.DFlash2(selector_top_k=3, vocab_size=5), "soft_ce"),
        (lambda: specloop.DFlash2(layout="specforge"), "soft_ce"),
        (lambda: Eagle3(stop=stop), "examples/reverse_kl.py:loss"),
    ],
)
@pytest.mark.sample(2)
def test_each_family_learns_and_replays(train, tmp_path, make, loss):
    engine, result = train(make(), loss=loss)
    first, last = (entry["loss"] for entry in (result["history"][0], result["history"][-1]))
    assert last < first and result[HELD_OUT] > 1.5
    rollout = Rollout(target(), PROMPTS[:6], max_new_tokens=12, cache_dir=tmp_path)
    assert rollout.replay(engine, trace=True) == decoded(engine.drafter)


class Bigram(specloop.TrainableDrafter):
    """A whole family: a table of logits for each token."""

    def attach(self, target, shape):
        if not hasattr(self, "table"):
            self.table = nn.Embedding.from_pretrained(torch.zeros(target.vocab_size, target.vocab_size), freeze=False)

    def loss(self, batch):
        return batch.distil(self.table(batch.ahead(1)[batch.rows(1)]), depth=1)

    def propose(self, sequences, budget):
        return specloop.draft_tree(
            sequences, budget, lambda level: self.table(level.tree.tokens[:, level.nodes].clamp(min=0))
        )


def test_a_family_from_outside_trains_saves_reloads_replays_and_plans(train, tmp_path):
    engine, result = train(Bigram())
    again = Engine(target(), drafter=Bigram(), tree=Chain(depth=3))
    again.drafter.load(tmp_path / "run/drafter")
    live = again.generate(PROMPTS[:6], max_new_tokens=12)
    assert tokens_of(live) == [reference(target().model, prompt, 12) for prompt in PROMPTS[:6]]
    rollout = Rollout(target(), PROMPTS[:6], max_new_tokens=12, cache_dir=tmp_path)
    assert rollout.replay(engine) == live and result[HELD_OUT] > 1.2
    assert "Chain" in str(plan(again, rollout, repeats=1)) or "chain" in str(plan(again, rollout, repeats=1))
