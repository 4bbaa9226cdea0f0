import pytest

from specloop import Chain, Engine, Training, TrainingData, train_drafter
from tests.models import random_prompts, tiny_target


@pytest.fixture
def train(tmp_path):
    """Trains a drafter briefly, and returns the engine with the result."""

    def run(drafter, *, folder="run", target=None, tree=None, data=None, cache="cache", group=None, **training):
        target = target or tiny_target()
        engine = Engine(target, drafter=drafter, tree=tree or Chain(depth=3))
        prompts = random_prompts([3, 4, 5, 6] * 5, vocab=target.vocab_size)
        data = TrainingData(**{"prompts": prompts, "max_new_tokens": 8, **(data or {})})
        options = dict(data=data, training=Training(**{"epochs": 1, **training}), cache_dir=tmp_path / cache)
        return engine, train_drafter(engine, folder=tmp_path / folder, group=group, **options)

    return run
