import logging
import os
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch

os.environ["WANDB_MODE"] = "offline"  # a developer's login must not receive test runs
torch.set_num_threads(1)  # tiny models gain nothing from more, and test processes share the cores


@pytest.fixture
def own_root_logger(monkeypatch):
    """For commands run in this process: Hydra's handlers would go on writing to this test's closed streams."""
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    monkeypatch.setattr(root, "level", root.level)


@pytest.fixture
def simulated_gpu(request):
    """Switches the simulated CUDA device on, with the settings of the test's `simulated_gpu` marker."""
    from tests.simulated_cuda import simulated_cuda

    mark = request.node.get_closest_marker("simulated_gpu")
    forget_kept_target()
    with simulated_cuda(**(mark.kwargs if mark else {})) as gpu:
        yield gpu
        forget_kept_target()


def forget_kept_target():
    """Commands keep their last target, whose device would otherwise pass from one test to the next."""
    if commands := sys.modules.get("specloop.cli.engine"):
        commands.forget_target()


@pytest.fixture(autouse=True)
def _simulated_gpu_if_marked(request):
    if request.node.get_closest_marker("simulated_gpu"):
        request.getfixturevalue("simulated_gpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "simulated_gpu(**settings): runs on the simulated CUDA device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    sampled = defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("sample")) and not any(map(item.get_closest_marker, ("slow", "gpu"))):
            sampled[item.function, *mark.args].append(item)
    for (_, count), cases in sampled.items():
        kept = set(np.linspace(0, len(cases) - 1, count).round())
        for place, case in enumerate(cases):
            if place not in kept:
                case.add_marker(pytest.mark.slow)
