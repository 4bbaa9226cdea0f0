"""Real processes, forked so that none pays for importing torch."""

import multiprocessing
import os
import pickle
import signal
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from torch import distributed

from specloop.training.saver import Saver

needs_fork = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="autograd survives a fork only on Linux with no GPU"
)
_PATIENCE = 300


def forked(*works):
    """Run each in its own process, all at once. Gives what each returned or raised, or the signal that ended it."""
    with TemporaryDirectory() as folder:
        paths = [Path(folder, str(index)) for index in range(len(works))]
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=_report, args=pair) for pair in zip(works, paths, strict=True)]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(_PATIENCE)
            return [
                signal.Signals(-process.exitcode) if process.exitcode else pickle.loads(path.read_bytes())
                for process, path in zip(processes, paths, strict=True)
            ]
        finally:
            for process in processes:
                process.kill()


def _report(work, path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        outcome = work()
    except BaseException as error:
        outcome = error
    path.write_bytes(pickle.dumps(outcome))


def on_ranks(count, work):
    """`work(group)` on each rank of a gloo group on loopback."""

    def join(rank, path):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store, timeout = distributed.FileStore(path, count), timedelta(seconds=_PATIENCE / 2)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)
        return work(distributed.group.WORLD)

    with TemporaryDirectory() as folder:
        return forked(*(partial(join, rank, f"{folder}/store") for rank in range(count)))


def await_each_save():
    """From now on, this process takes no step while a save is under way. So a kill finds a known state on disk."""
    real = Saver.save
    Saver.save = lambda saver, *state: (real(saver, *state), saver.wait())


def signal_at(owner, name, call, number):
    """From now on, this process sends itself a signal at that call of the function, counted from 1."""
    real, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), number)
        return real(*arguments, **options)

    setattr(owner, name, counted)
