"""The commit on its own. In an engine the host also looks for the end, and would hide a slip."""

import random

import pytest
import torch

from specloop import Sampling, Verdict
from specloop_kernels import native
from specloop_kernels.backend import HAS_TRITON
from tests.models import bare_sequences

EOS_IDS, NODES, FAILED = [5, 2], 4, -1


def padded(rows):
    return torch.tensor([row + [-1] * (NODES - len(row)) for row in rows])


def one_by_one(offered, room):
    """The tokens kept, and whether the request goes on."""
    kept = []
    for token in offered:
        if token == FAILED:
            return kept, False
        kept.append(token)
        if token in EOS_IDS or len(kept) == room:
            return kept, False
    return kept, bool(offered)


@pytest.mark.parametrize("backend", ["torch", *["native"] * native.available(), *["triton"] * HAS_TRITON])
def test_it_equals_appending_token_by_token(backend):
    rng, rows = random.Random(0), range(60 if backend == "triton" else 300)
    prompts = [[7] * rng.randint(1, 5) for _ in rows]
    limits = [len(prompt) + rng.randint(1, 6) for prompt in prompts]
    offered = [[rng.randrange(FAILED, 9) for _ in range(rng.randint(0, NODES))] for _ in rows]
    paths, counts = [list(range(len(tokens))) for tokens in offered], torch.tensor(list(map(len, offered)))
    sequences = bare_sequences(
        slots=len(rows),
        max_length=11,
        eos_ids=EOS_IDS,
        device=torch.device("cpu"),
        backend=backend,
        static=True,
    )
    sequences.admit(rows, prompts, limits=limits, samplings=[Sampling()] * len(rows), streams=rows)
    sequences.active |= counts > 0

    verdict = sequences.commit(Verdict(padded(paths), padded(offered), counts))
    for row in rows:
        kept, goes_on = one_by_one(offered[row], limits[row] - len(prompts[row]))
        assert (sequences.history(row), sequences.active[row]) == (prompts[row] + kept, goes_on)
        assert (verdict.count[row], sequences.steps[row]) == (len(kept), bool(offered[row]))
        assert torch.equal(
            torch.stack([verdict.emitted[row], verdict.path[row]]), padded([kept, paths[row][: len(kept)]])
        )
