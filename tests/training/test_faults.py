"""Signals, a full disk and damaged files: nothing finished is lost, and nothing damaged is used."""

import os
import re
import signal

import pytest
import torch

from examples.medusa import Medusa
from specloop import DFlash, SpecloopError
from specloop.rollouts.shards import FeatureCapture
from specloop.training import state as state_file
from specloop.training import trainer
from specloop.training.state import TrainingState
from tests.training.processes import await_each_save, forked, needs_fork, signal_at

# A run syncs a probe, 2 shards of 3 taps and their answers, then 2 states, then the export's 2 files.
SYNCS = 13
PLACES = {
    "answering": (FeatureCapture, "end_request", 7),
    "between the files of a shard": (os, "fsync", 7),
    "learning": (trainer.Trainer, "_backward", 4),
    "saving the state": (os, "fsync", 11),
    "exporting": (os, "fsync", SYNCS),
}


@pytest.fixture
def job(train):
    def run(name="run"):
        return train(DFlash(anchors=3, taps=[0, 1]), folder=name, cache=f"{name}/cache", epochs=2)[1]

    return run


def assert_carries_on(job, tmp_path):
    resumed, whole = job(), job("whole")
    assert resumed["history"] == whole["history"]
    folders = [tmp_path / "run", tmp_path / "whole"]
    torch.testing.assert_close(*(torch.load(each / "training_state.pt")["weights"] for each in folders), rtol=0, atol=0)
    assert len({(each / "drafter/model.safetensors").read_bytes() for each in folders}) == 1
    assert not list(tmp_path.rglob("*.tmp"))
    return resumed


@needs_fork
@pytest.mark.parametrize(
    ("number", "place"),
    [
        pytest.param(
            number, place, marks=() if number == signal.SIGKILL or place == "saving the state" else pytest.mark.slow
        )
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
        for place in PLACES
    ],
)
@pytest.mark.sample(3)
def test_after_a_signal_the_same_call_gives_the_same_weights(job, tmp_path, number, place):
    (outcome,) = forked(lambda: (await_each_save(), signal_at(*PLACES[place], number), job()))
    assert isinstance(outcome, KeyboardInterrupt) if number == signal.SIGINT else outcome == number
    state = tmp_path / "run/training_state.pt"
    kept = torch.load(state)["step"] if state.exists() else 0, assert_carries_on(job, tmp_path)["cached_shards"]
    while_saving = (4, 2) if number == signal.SIGINT else (2, 2)  # Ctrl-C lets the save finish
    assert kept == dict(zip(PLACES, [(0, 1), (0, 1), (2, 2), while_saving, (4, 2)], strict=True))[place]


@needs_fork
@pytest.mark.slow
@pytest.mark.parametrize("sync", range(1, SYNCS + 1))
def test_a_kill_at_any_write(job, tmp_path, sync):
    assert forked(lambda: (signal_at(os, "fsync", sync, signal.SIGKILL), job())) == [signal.SIGKILL]
    assert_carries_on(job, tmp_path)


@needs_fork
@pytest.mark.parametrize(("room", "named"), [(20_000, r"tap0\.safetensors"), (200_000, r"training_state\.pt")])
def test_a_write_that_the_system_cuts_short_is_named(job, tmp_path, room, named):
    def cramped():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        job()

    (error,) = forked(cramped)
    assert isinstance(error, SpecloopError) and re.search(f"cannot write .*{named}.*File too large", str(error))
    assert_carries_on(job, tmp_path)


def cut(content):
    return content[:-9]


def flipped(content):
    middle = len(content) * 3 // 4
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def newer(content):
    return content.replace(b'"specloop_format":"1"', b'"specloop_format":"2"')


def test_a_damaged_file_is_named(job, tmp_path):
    job()
    for pattern in ("*.answers.safetensors", "*.tap1.safetensors", "training_state.pt"):
        path = next((tmp_path / "run").rglob(pattern))
        content = path.read_bytes()
        for damage in [cut, flipped, lambda _: b"", *[newer] * (path.suffix != ".pt")]:
            path.write_bytes(damage(content))
            with pytest.raises(SpecloopError, match=f"{path.name}.*; delete"):
                job()
        path.write_bytes(content)
    assert job()["cached_shards"] == 2


@pytest.mark.parametrize("make", [DFlash, Medusa])
def test_a_damaged_export_is_named(train, tmp_path, make):
    engine, _ = train(make())
    path = tmp_path / "run/drafter/model.safetensors"
    content = path.read_bytes()
    for damage in (cut, flipped):
        path.write_bytes(damage(content))
        with pytest.raises(SpecloopError, match=r"model\.safetensors"):
            engine.drafter.load(path.parent)


def test_a_state_of_a_newer_format_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(state_file, "_FORMAT", 2)
        TrainingState({}).save(tmp_path / "state")
    with pytest.raises(SpecloopError, match=r"state has format 2, and this release of specloop reads format 1"):
        TrainingState.resume(tmp_path / "state", {})


def test_no_flipped_bit_of_a_state_passes(tmp_path):
    path = tmp_path / "state"
    TrainingState({}, weights={"a": torch.ones(3)}).save(path)
    content = path.read_bytes()
    for at in range(len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        with pytest.raises(SpecloopError, match="state is damaged"):
            TrainingState.resume(path, {})
