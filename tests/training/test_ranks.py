"""Several processes over gloo must train what one does."""

import contextlib
import io
import signal
from functools import partial

import pytest
import torch
from torch import nn

from examples.medusa import Medusa
from specloop import MTP, DFlash, Eagle3, SpecloopError
from specloop.rollouts import shards as rollouts
from specloop.training import trainer
from tests.models import random_prompts, tiny_target
from tests.training.processes import await_each_save, needs_fork, on_ranks, signal_at

pytestmark = needs_fork

# 13 texts in steps of 6, 6 and 1, and 2 held out: with 3 ranks, some have nothing to learn or to validate.
DATA = dict(prompts=random_prompts([3, 4, 9, 122, 125] * 3), held_out=2, batch_size=2)
OPTIONS = dict(data=DATA, epochs=2, batch_size=3, accumulation=2)


class Patchy(Medusa):
    """One parameter that only some batches use, one that none does, and one that starts apart on each rank."""

    def attach(self, target, shape):
        super().attach(target, shape)
        self.lm_head, self.layers = self.lm_head.double(), self.layers.double()
        self.rare, self.unused = (nn.Parameter(torch.ones(2, 2).double()) for _ in range(2))
        if torch.distributed.is_initialized():
            self.layers[0].bias.data += torch.distributed.get_rank()

    def logits(self, states, depth):
        return self.layers[depth - 1](states) @ self.lm_head.T

    def loss(self, batch):
        long = int(batch.supervised[:, 124:].any(1).sum())
        return super().loss(batch) + (long * self.rare.square().sum() if long else 0)


DRAFTERS = {
    "eagle3": partial(Eagle3, vocab_size=40),
    "mtp": MTP,
    "dflash": partial(DFlash, anchors=3),
    "user": Patchy,
}


def assert_same_run(tmp_path, folder, expected):
    found, wanted = (torch.load(tmp_path / name / "training_state.pt") for name in (folder, expected))
    for key in ("weights", "best_weights"):
        torch.testing.assert_close(found[key], wanted[key], rtol=0, atol=1e-6)
    for ours, theirs in zip(found["history"], wanted["history"], strict=True):
        assert ours == {**theirs, "loss": pytest.approx(theirs["loss"], rel=1e-5)}


@pytest.mark.parametrize(("count", "kinds"), [(2, list(DRAFTERS)), (3, ["dflash", "user"])])
@pytest.mark.sample(1)
def test_ranks_train_what_one_process_does(train, tmp_path, count, kinds):
    for kind in kinds:
        train(DRAFTERS[kind](), folder=f"one/{kind}", **OPTIONS)

    def work(group):
        answered, real = [], rollouts._answer
        rollouts._answer = lambda *given: (answered.append(given[1].key), real(*given))
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            runs = [train(DRAFTERS[kind](), folder=kind, cache="shared", group=group, **OPTIONS) for kind in kinds]
        weights = [engine.drafter.state_dict() for engine, _ in runs]
        return [result for _, result in runs], weights, answered, printed.getvalue()

    results, weights, answered, printed = zip(*on_ranks(count, work), strict=True)
    for kind in kinds:
        assert_same_run(tmp_path, kind, f"one/{kind}")
    for rank in range(1, count):
        assert results[rank] == results[0] and not printed[rank]
        torch.testing.assert_close(weights[rank], weights[0], rtol=0, atol=0)
    assert "Training: step 6 of 6" in printed[0]
    assert all(answered) and sum(map(len, answered)) == results[0][0]["shards"] == 5
    assert weights[0][-1]["unused"].eq(1).all() and weights[0][-1]["rare"].lt(1).all()


def test_a_killed_rank_ends_the_job_and_another_number_of_ranks_carries_on(train, tmp_path):
    make, options = DRAFTERS["dflash"], {**OPTIONS, "epochs": 3}
    train(make(), folder="one", **options)

    def dying(group):
        await_each_save()
        if group.rank() == group.size() - 1:
            signal_at(trainer.Trainer, "_backward", 5, signal.SIGKILL)
        return train(make(), group=group, **options)[1]

    for count, step in [(2, 3), (3, 6)]:
        *others, last = on_ranks(count, dying)
        assert last == signal.SIGKILL
        assert all(isinstance(error, SpecloopError) and "lost contact with another" in str(error) for error in others)
        assert torch.load(tmp_path / "run/training_state.pt")["step"] == step
    train(make(), **{**options, "batch_size": 6, "accumulation": 1})
    assert_same_run(tmp_path, "run", "one")


def test_what_is_wrong_on_one_rank_is_refused_on_all(train):
    class Failing(Medusa):
        def loss(self, batch):
            return super().loss(batch) * (1 / (1 - torch.distributed.get_rank()))

    def work(group):
        rank, messages = group.rank(), []
        for change in [
            dict(drafter=Failing()),
            dict(folder=f"own{rank}"),
            dict(cache=f"cache{rank}"),
            dict(target=tiny_target(rms_norm_eps=0.1 + rank)),
            dict(clip=1.0 + rank),
        ]:
            with pytest.raises(SpecloopError) as caught:
                train(**{"drafter": Medusa(), "group": group, **change})
            messages.append(str(caught.value))
        return messages

    causes = ["ZeroDivisionError", "one run folder", "cache_dir must be", "differ in target", "differ in train.clip"]
    for messages in on_ranks(2, work):
        for cause, message in zip(causes, messages, strict=True):
            assert cause in message
