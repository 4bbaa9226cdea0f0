import multiprocessing
import os
import time

import pytest
import torch
from omegaconf import OmegaConf

from specloop import SpecloopError
from specloop.cli import placement
from specloop.cli.placement import Placement
from tests.training.processes import forked, needs_fork

pytestmark = needs_fork


@pytest.fixture
def machine(monkeypatch):
    """Two visible GPUs of many, and five cores of two CPUs each, numbered as Linux does."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(10)) - {4, 9})
    monkeypatch.setattr(placement, "_core", lambda cpu: cpu % 5)


def test_each_worker_has_its_own_gpu_and_cores_and_one_too_many_waits(machine, tmp_path):
    callback, config = Placement(jobs=2), OmegaConf.create({"hydra": {"sweep": {"dir": str(tmp_path)}}})
    fork = multiprocessing.get_context("fork")
    arrivals, leave = fork.Queue(), fork.Event()

    def worker():
        given = []
        placement._confine = given.append
        for _ in range(2):
            callback.on_job_start(config)
        arrivals.put((os.environ["CUDA_VISIBLE_DEVICES"], given))
        leave.wait()

    def watcher():
        try:
            first = [arrivals.get(timeout=60) for _ in range(2)]
            time.sleep(0.5)  # for the third to get in, if it can
            waited = arrivals.empty()
        finally:
            leave.set()
        return first, waited, arrivals.get(timeout=60)

    first, waited, third = forked(watcher, worker, worker, worker)[0]
    assert sorted(first) == [("3", [[2, 7, 3, 8]]), ("6", [[0, 5, 1, 6]])]
    assert waited and third in first


def test_more_jobs_than_gpus_or_cpus_are_refused(machine, monkeypatch):
    with pytest.raises(SpecloopError, match="3 jobs at a time need as many GPUs, and there are 2"):
        Placement(jobs=3)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    Placement(jobs=8)
    with pytest.raises(SpecloopError, match="9 jobs at a time need as many CPUs, and there are 8"):
        Placement(jobs=9)
