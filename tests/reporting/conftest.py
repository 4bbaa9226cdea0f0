from functools import cache

import pytest

from specloop import Engine, NGram, Relaxed, Sampling, Target
from specloop.data import Prompt
from specloop.evaluation import conditions
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.metrics import in_input_order, summarise
from tests.reporting.offline import wandb_runs  # noqa: F401


@cache
def _job(lossy):
    prompts = [Prompt(7, "[red]a", ("abab", "more")), Prompt("x", "b\x1b", ("cdcd",))]
    prompts += [Prompt(text, "b\x1b", (text,)) for text in ("efef", "ghgh", "ijij")]  # an interval needs five
    engine = Engine(Target.from_pretrained("tiny"), drafter=NGram(), verifier=Relaxed() if lossy else None)
    evaluation = LiveEvaluation(engine, prompts, max_new_tokens=12, sampling=Sampling())
    rounds = list(evaluation)
    turns = in_input_order(rounds)
    about = {"environment": conditions.environment(engine)}
    return {
        "config": {"tree": {"depth": 4}},
        **about,
        **summarise(rounds, conditions.findings(evaluation, turns)),
    }, turns


@pytest.fixture
def job():
    """The results and turns of a small run."""
    return lambda lossy=False: _job(lossy)
