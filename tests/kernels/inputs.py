"""Builders of test inputs."""

import json
from pathlib import Path

import pytest
import torch

from specloop_kernels import SamplingParams

ROOT = Path(__file__).parents[2]
NAN, INF = float("nan"), float("inf")
NODE_COUNTS = [1, 2, 3, 5, 33, 64, 65, 256]

each_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=["bf16", "fp16", "fp32", "fp64"]
)


def ints(values):
    return torch.tensor(values, dtype=torch.int64)


def floats(values):
    return torch.tensor(values, dtype=torch.float64)


def sampling(*requests):
    """SamplingParams from one dict of settings for each request."""
    defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "stream": 0}
    columns = {key: [request.get(key, default) for request in requests] for key, default in defaults.items()}
    return SamplingParams(*((ints if isinstance(defaults[key], int) else floats)(columns[key]) for key in defaults))


def random_trees(batch, nodes, vocab):
    """tokens and parents [B, N]. Request 0 is a full chain; the others branch and have empty slots in between."""
    tokens = torch.randint(vocab, (batch, nodes))
    parents = torch.arange(-1, nodes - 1).repeat(batch, 1)
    for request in range(1, batch):
        filled = [0]
        for node in range(1, nodes):
            if torch.rand(()) < 0.2:
                tokens[request, node] = parents[request, node] = -1
            else:
                recent = filled[-3:]
                parents[request, node] = recent[torch.randint(len(recent), ())]
                filled.append(node)
    return tokens, parents


def strided(tensor, filler):
    """The same values as a view with padding in every dimension, at an odd offset."""
    buffer = tensor.new_full([size + 3 for size in tensor.shape], filler)
    return buffer[tuple(slice(1, size + 1) for size in tensor.shape)].copy_(tensor)


def shared_cases(name):
    path = ROOT.parent / "shared" / "cases" / f"{name}.json"
    if not path.exists():
        pytest.skip(f"the shared {name} cases are absent")
    return json.loads(path.read_text())["cases"]
