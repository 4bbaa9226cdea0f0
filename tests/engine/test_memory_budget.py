"""Both sides of a comparison draw on one budget."""

import pytest
import torch

import specloop
from specloop import Engine, Sampling
from specloop.data import Prompt
from specloop.evaluation.live import LiveEvaluation
from tests.models import random_prompts, tiny_model

BATCH, PROMPT, NEW = 4, 6, 10


class DraftsNothing(specloop.Drafter):
    capturable = True

    def propose(self, sequences, budget):
        return specloop.DraftTree.from_roots(sequences.roots)


def engine_with_room(gpu, batches, **settings):
    """Wide heads and long limits make the KV pool the largest thing on the device. An EOS ends the answers early."""
    model = tiny_model(dtype=torch.float32, head_dim=64, max_position_embeddings=4096).cuda()
    engine = Engine(specloop.Target(model), batch_size=BATCH, **settings)
    gpu.memory.total = gpu.memory.used + int(batches * BATCH * 2000 * engine.target.kv_bytes_per_token)
    return engine


def requests_of(engine, count):
    """Each reserves 2,000 tokens, and is cut short by the host."""
    return engine.make_requests(random_prompts([PROMPT] * count), max_new_tokens=2000 - PROMPT)
