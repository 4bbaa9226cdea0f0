"""Whole training runs on tiny targets."""

from functools import partial

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from examples.medusa import Medusa
from specloop import MTP, Chain, DFlash, Eagle3, Engine, NGram, SpecloopError, Training, TrainingData, train_drafter
from specloop.training import CosineSchedule, LinearSchedule, Muon, trainer
from specloop.training.validation import Validator
from tests.models import random_prompts, reference, tiny_target, tokens_of

DRAFTERS = {"eagle3": Eagle3, "mtp": MTP, "mtp by depth": partial(MTP, modules=3), "dflash": DFlash}


def acceptance_length(engine, prompts):
    steps = [count for output in engine.generate(prompts, max_new_tokens=16) for count in output.emitted_per_step]
    return sum(steps) / len(steps)


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("eagle3", "soft_ce"),
        ("mtp", "lk_hybrid"),
        ("mtp by depth", "soft_ce"),
        ("dflash", "lk_log"),
        ("user", "soft_ce"),
    ],
)
@pytest.mark.sample(2)
def test_acceptance_length_rises_on_unseen_prompts(train, kind, loss):
    target = tiny_target(vocab_size=16, dtype=torch.float32, initializer_range=0.08)
    unseen = random_prompts([9] * 12, seed=5, vocab=16)
    untrained = Medusa() if kind == "user" else DRAFTERS[kind](load_format="dummy")
    before = acceptance_length(Engine(target, drafter=untrained, tree=Chain(depth=3), batch_size=12), unseen)
    engine, result = train(
        Medusa() if kind == "user" else DRAFTERS[kind](vocab_size=15),
        target=target,
        data=dict(prompts=random_prompts([5, 6, 7, 8] * 50, vocab=16), max_new_tokens=16),
        epochs=3,
        loss=loss,
        temperature=0.1,
        precision="full",
        optimizer=partial(Muon, lr=0.02),
    )
    engine = engine.variant(batch_size=12)
    assert acceptance_length(engine, unseen) > before + (0.1 if kind == "user" else 0.3)
    assert tokens_of(engine.generate(unseen[:1], max_new_tokens=16)) == [reference(target.model, unseen[0], 16)]
    first, last = result["history"][0], result["history"][-1]
    assert last["loss"] < first["loss"]
    assert last["accuracy_depth_1"] > first["accuracy_depth_1"]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_killed_run_resumes_to_the_same_result(train, tmp_path, monkeypatch, kind):
    make = partial(DRAFTERS[kind], vocab_size=40, **({"anchors": 3} if kind == "dflash" else {}))
    options = dict(epochs=3, batch_size=4, schedule=CosineSchedule())
    _, whole = train(make(), folder="whole", **options)
    real, taken = trainer.Trainer._step, []

    def dying(self, step, batches):
        taken.append(step)
        if len(taken) == 7:
            raise Killed
        return real(self, step, batches)

    monkeypatch.setattr(trainer.Trainer, "_step", dying)
    with pytest.raises(Killed):
        train(make(), **options)
    _, resumed = train(make(), **options)
    assert taken == [*range(7), *range(4, 12)]
    assert resumed["history"] == whole["history"]
    weights = [torch.load(tmp_path / name / "training_state.pt")["weights"] for name in ("whole", "run")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_best_checkpoint_is_the_one_that_accepts_most_also_after_a_resume(train, tmp_path, monkeypatch):
    lengths, seen = iter([2.0, 2.4, None, 2.1]), []

    def scripted(validator):
        seen.append(validator._engine.drafter.head.norm.weight.detach().clone())
        if (length := next(lengths)) is None:
            raise Killed
        return length

    monkeypatch.setattr(Validator, "acceptance_length", scripted)
    options = dict(epochs=3, optimizer=partial(Muon, lr=0.1), schedule=LinearSchedule(final=1.0))
    with pytest.raises(Killed):
        train(Eagle3(), **options)
    _, result = train(Eagle3(), **options)
    assert (result["best_step"], result["steps"], result["held_out_acceptance_length"]) == (4, 6, 2.4)
    exported = load_file(tmp_path / "run/drafter/model.safetensors")["norm.weight"]
    assert [torch.equal(exported, weight.bfloat16()) for weight in seen] == [False, True, False, False]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (dict(epochs=2), "train.epochs"),
        (dict(optimizer=partial(Muon, lr=0.5)), "train.optimizer"),
        (dict(data=dict(max_new_tokens=9)), "train.data"),
        (dict(drafter=Eagle3(passes=2)), "drafter"),
    ],
)
def test_a_run_does_not_resume_under_other_settings(train, change, named):
    train(Eagle3())
    with pytest.raises(SpecloopError, match=rf"other settings \(.*{named}"):
        train(**{"drafter": Eagle3(), **change})


def test_a_warm_start_keeps_its_vocabulary_and_its_drafts(train, tmp_path):
    first, _ = train(Eagle3(vocab_size=20))
    other = dict(prompts=random_prompts([4] * 20, seed=9))
    frozen = partial(Muon, lr=0.0)
    second, _ = train(Eagle3(checkpoint=tmp_path / "run/drafter"), folder="second", data=other, optimizer=frozen)
    fresh, _ = train(Eagle3(vocab_size=20), folder="fresh", data=other)
    d2t = [engine.drafter.head.vocabulary.d2t.tolist() for engine in (first, second, fresh)]
    assert d2t[0] == d2t[1] != d2t[2]
    torch.testing.assert_close(first.drafter.head.tensors(), second.drafter.head.tensors(), rtol=0, atol=0)


class ProductTypes(TorchFunctionMode):
    """The types that the trained layers compute in. A loss cannot tell them: two means may round to one float."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.nn.functional.linear and result.requires_grad and args[1].requires_grad:
            self.seen.add(result.dtype)
        return result


@pytest.mark.parametrize("kind", ["eagle3", "mtp", "dflash"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mixed_precision_trains_and_leaves_the_target_alone(train, tmp_path, kind, dtype):
    target = tiny_target(dtype=dtype)
    before = {name: weight.clone() for name, weight in target.model.state_dict().items()}
    losses = []
    for precision, expected in (("bf16", torch.bfloat16), ("full", torch.float32)):
        with ProductTypes() as products:
            _, result = train(DRAFTERS[kind](), target=target, folder=precision, precision=precision)
        assert products.seen == {expected}
        weights = torch.load(tmp_path / precision / "training_state.pt")["weights"].values()
        assert {weight.dtype for weight in weights if weight.is_floating_point()} == {torch.float32}
        losses.append(result["history"][-1]["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    torch.testing.assert_close(dict(target.model.state_dict()), before, rtol=0, atol=0)
    assert all(weight.grad is None and weight.requires_grad for weight in target.model.parameters())


def test_what_cannot_train_is_refused(train):
    with pytest.raises(SpecloopError, match="NGram cannot be trained"):
        train(NGram())
    with pytest.raises(SpecloopError, match="two different usable prompts"):
        train(Eagle3(), data=dict(prompts=[[1, 2]] * 9))

    class Diverging(Medusa):
        def loss(self, batch):
            return super().loss(batch) * torch.inf

    with pytest.raises(SpecloopError, match="gradient is not finite at step 1"):
        train(Diverging())


def test_muon_takes_the_step_of_torchs_own():
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.zeros(24, 16)) for _ in range(2))
    options = dict(lr=0.1, momentum=0.9, weight_decay=0.1)
    optimizers = [Muon([ours], **options), torch.optim.Muon([theirs], adjust_lr_fn="match_rms_adamw", **options)]
    for gradient in torch.randn(3, 24, 16):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_schedules():
    assert [LinearSchedule(warmup=0.3)(step, 6) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert [CosineSchedule(warmup=0, final=0.2)(step, 2) for step in range(2)] == pytest.approx([1, 0.6])


def again(engine, tmp_path, **training):
    data = TrainingData(prompts=random_prompts([3, 4, 5, 6] * 5), max_new_tokens=8)
    options = dict(data=data, training=Training(**{"epochs": 1, **training}), cache_dir=tmp_path / "cache")
    return train_drafter(engine, folder=tmp_path / "run", **options)


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_the_same_call_on_the_same_engine_exports_the_same_head(train, tmp_path, kind):
    engine, first = train(DRAFTERS[kind](vocab_size=40))
    exported = (tmp_path / "run/drafter/model.safetensors").read_bytes()
    second = again(engine, tmp_path)
    assert (tmp_path / "run/drafter/model.safetensors").read_bytes() == exported
    assert second["history"] == first["history"] and "No step was trained" in second["notes"][-1]
    assert (first["cached_shards"], second["cached_shards"]) == (0, 2)


@pytest.mark.parametrize("make", [Eagle3, Medusa])
def test_a_retry_on_the_same_engine_equals_a_first_try(train, tmp_path, make):
    engine = Engine(tiny_target(), drafter=make(), tree=Chain(depth=3))
    with pytest.raises(SpecloopError, match="not finite"):
        again(engine, tmp_path, optimizer=lambda weights: torch.optim.SGD(weights, torch.inf))
    assert engine.drafter.needs_training
    assert again(engine, tmp_path)["history"] == train(make(), folder="other")[1]["history"]


def test_validation_sees_the_steps_of_a_fused_optimiser(train):
    curves = []
    for fused in (False, True):
        optimizer = partial(torch.optim.AdamW, lr=0.02, fused=fused)
        options = dict(data=dict(prompts=random_prompts([4] * 60), max_new_tokens=16), epochs=3, optimizer=optimizer)
        history = train(Eagle3(), folder=str(fused), **options)[1]["history"]
        curves.append([entry[trainer.ACCEPTANCE] for entry in history if trainer.ACCEPTANCE in entry])
    assert curves[0] == curves[1] and len(set(curves[0])) > 1


def test_edited_code_or_a_replaced_checkpoint_is_another_run(train, tmp_path):
    class Edited(Medusa):
        name = "Medusa"

        def loss(self, batch):
            return 2 * super().loss(batch)

    train(Medusa(), folder="own")
    with pytest.raises(SpecloopError, match="the drafter's code or settings"):
        train(Edited(), folder="own")
    first, _ = train(Eagle3())
    train(Eagle3(checkpoint=tmp_path / "run/drafter"), folder="warm")
    first.drafter.head.norm.weight.data *= 2
    first.drafter.save(tmp_path / "run/drafter", overwrite=True)
    with pytest.raises(SpecloopError, match="the drafter's code or settings"):
        train(Eagle3(checkpoint=tmp_path / "run/drafter"), folder="warm")


def test_a_warm_start_that_only_gets_worse_keeps_its_first_weights(train, tmp_path, monkeypatch):
    first, _ = train(Eagle3())
    lengths = iter([2.0, 1.5])
    monkeypatch.setattr(Validator, "acceptance_length", lambda _: next(lengths))
    second, result = train(Eagle3(checkpoint=tmp_path / "run/drafter"), folder="warm")
    assert result["best_step"] == 0
    torch.testing.assert_close(first.drafter.head.tensors(), second.drafter.head.tensors(), rtol=0, atol=0)
    with pytest.raises(SpecloopError, match="overwrite its own checkpoint"):
        train(Eagle3(checkpoint=tmp_path / "run/drafter"))


def test_what_would_fail_at_the_end_is_refused_before_the_rollouts(train, tmp_path):
    with pytest.raises(SpecloopError, match="cannot hold a reduced vocabulary"):
        train(DFlash(vocab_size=9, layout="specforge"))
    with FileLock(tmp_path / "busy/.training.lock"), pytest.raises(SpecloopError, match="another job is training"):
        train(Eagle3(), folder="busy")
    assert not (tmp_path / "cache").exists()
