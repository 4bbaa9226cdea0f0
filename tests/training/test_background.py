"""What training does off its own thread: reading batches, and saving its state."""

import random
import threading
import weakref
from itertools import accumulate

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from examples.medusa import Medusa
from experiments import training_loader
from specloop import SpecloopError, Training
from specloop.rollouts.text import Text, storage_dtype
from specloop.training import loader, trainer
from specloop.training.loader import BATCHES_AHEAD, Loader
from specloop.training.saver import Saver
from specloop.training.state import TrainingState
from specloop.training.teacher import Teacher
from tests.models import tiny_target

PATIENCE = 60


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("specloop-")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("taps", [(), (1,), (2, 0, 2)], ids=str)
def test_a_batch_holds_the_files_states_padded_with_zeros(tmp_path, dtype, taps):
    target, rng = tiny_target(dtype=dtype), random.Random(0)
    generator, lengths = torch.Generator().manual_seed(0), [rng.randint(2, 12) for _ in range(6)]
    files = {tap: tmp_path / f"{tap}.safetensors" for tap in range(3)}
    states = {tap: torch.randn(sum(lengths), 32, generator=generator).to(storage_dtype(target)) for tap in files}
    for tap, path in files.items():
        save_file({"features": states[tap]}, path)
    texts = [
        Text(torch.arange(1, length + 1), torch.rand(length, generator=generator) < share, files, offset)
        for length, share, offset in zip(lengths, [0.5, 0, 1] * 2, accumulate([0, *lengths]), strict=False)
    ]
    rng.shuffle(texts)
    teacher = Teacher(target, taps, Training(), "torch")
    host, batch = teacher.collate(texts), teacher.batch(texts)

    joined = torch.cat([states[tap] for tap in (*taps, 2)], dim=1)
    own = [joined[text.offset : text.offset + len(text) - 1] for text in texts]
    padded = pad_sequence([pad(rows, (0, 0, 0, 1)) for rows in own], batch_first=True)
    assert batch.features.dtype == torch.promote_types(dtype, torch.float32)
    assert torch.equal(batch.features, padded[..., :-32].to(batch.features.dtype))
    assert torch.equal(batch.tokens, pad_sequence([text.tokens for text in texts], batch_first=True))
    assert torch.equal(
        host.final, torch.cat([rows[t.supervised[1:], -32:] for rows, t in zip(own, texts, strict=True)])
    )
    assert teacher.batch(host).features is host.features  # a CPU's training thread has nothing left to copy


def test_batches_come_in_order_and_few_are_held():
    alive, most, second_is_done = weakref.WeakSet(), [], threading.Event()

    class Collator:
        def allocate(self, texts):
            alive.add(batch := torch.zeros(1))
            most.append(len(alive))
            return batch

        def fill(self, batch, texts):
            if texts == [0]:
                assert second_is_done.wait(PATIENCE)
            batch.fill_(texts[0])
            second_is_done.set()
            return batch

    asked = []
    with Loader(Collator(), (asked.append(number) or [number] for number in range(40))) as batches:
        for number in range(40):
            assert next(batches).tolist() == [number]
            assert len(asked) == min(40, number + 1 + BATCHES_AHEAD)
        assert next(batches, None) is None
    assert max(most) <= 2 * BATCHES_AHEAD + 1  # a thread may not yet have let go of its last one


def test_batches_are_read_and_states_written_off_the_training_thread(train, monkeypatch):
    threads = {"fill": [], "save": []}

    def watch(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *given: threads[name].append(threading.current_thread()) or real(*given)
        )

    watch(loader.Collator, "fill")
    watch(TrainingState, "save")
    _, result = train(Medusa(), epochs=2, batch_size=4, accumulation=2)
    assert (len(threads["fill"]), len(threads["save"])) == (2 * result["steps"], 2)
    assert threading.current_thread() not in threads["fill"] + threads["save"]


def test_a_rollout_that_is_deleted_during_training_is_named(train, tmp_path):
    class Deleting(Medusa):
        def loss(self, batch):
            for path in tmp_path.rglob("*.tap*"):
                path.unlink()
            return super().loss(batch)

    with pytest.raises(SpecloopError, match=r"^cannot read .*tap2\.safetensors"):
        train(Deleting(), batch_size=1)


def test_a_save_holds_the_state_as_it_was_when_it_began(tmp_path, monkeypatch):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer, state = torch.optim.AdamW([weight], lr=0.5), TrainingState({}, step=1, history=[{"step": 1}])
    changed, real = threading.Event(), TrainingState.save
    monkeypatch.setattr(TrainingState, "save", lambda *given: (changed.wait(PATIENCE), real(*given)))
    weight.grad = torch.ones(3)
    optimizer.step()
    before = weight.detach().clone(), optimizer.state[weight]["exp_avg"].clone()
    with Saver(tmp_path / "state", weight.device) as saver:
        saver.save(state, {"weight": weight}, optimizer.state_dict())
        optimizer.step()
        optimizer.param_groups[0]["lr"], state.step = 0.1, 2
        state.history.append({"step": 2})
        changed.set()
    saved = TrainingState.resume(tmp_path / "state", {})
    moments = saved.optimizer["state"][0]
    torch.testing.assert_close((saved.weights["weight"], moments["exp_avg"]), before, rtol=0, atol=0)
    assert (saved.step, saved.history, moments["step"]) == (1, [{"step": 1}], 1)
    assert saved.optimizer["param_groups"][0]["lr"] == 0.5


@pytest.mark.parametrize("failing", [2, 6], ids=["first", "last"])
def test_a_failed_save_ends_training(train, tmp_path, monkeypatch, failing):
    real = TrainingState.save

    def save(state, path):
        if state.step == failing:
            raise SpecloopError("cannot write: the disk is full")
        real(state, path)

    monkeypatch.setattr(TrainingState, "save", save)
    with pytest.raises(SpecloopError, match=r"^cannot write: the disk is full$"):
        train(Medusa(), epochs=3)
    assert not (tmp_path / "run/drafter").exists()


@pytest.mark.parametrize("fails", [False, True])
def test_an_interrupt_awaits_the_save_under_way(train, tmp_path, monkeypatch, fails):
    interrupted, real_save, real_step = threading.Event(), TrainingState.save, trainer.Trainer._step

    def save(state, path):
        assert interrupted.wait(PATIENCE)  # so training has gone on meanwhile
        if fails:
            raise SpecloopError("the disk is full")
        real_save(state, path)

    def step(self, number, batches):
        if number == 3:
            interrupted.set()
            raise KeyboardInterrupt
        return real_step(self, number, batches)

    monkeypatch.setattr(TrainingState, "save", save)
    monkeypatch.setattr(trainer.Trainer, "_step", step)
    outcome = (
        pytest.raises(SpecloopError, match=r"full.*KeyboardInterrupt") if fails else pytest.raises(KeyboardInterrupt)
    )
    with outcome:
        train(Medusa(), epochs=3)
    path = tmp_path / "run/training_state.pt"
    assert not path.exists() if fails else torch.load(path)["step"] == 2


def test_the_benchmark_runs(capsys):
    sizes = dict(texts=2, length=8, width=64, batches=2, pass_ms=0, state_gb=1e-6, device="cpu")
    training_loader.main([f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith(("| a ", "| the "))]
    assert len(rows) == 4 and all(float(row[1]) >= 0 for row in rows)
