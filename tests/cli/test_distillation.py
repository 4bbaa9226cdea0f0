"""`drafter=draft_model train.enabled=true` on the command line."""

import pytest

from specloop.cli.config import shipped_config

DRAFT = ("drafter=draft_model", "drafter.name=tiny")
TRAIN = (
    "train.enabled=true",
    "train.epochs=1",
    "train.max_steps=1",
    "train.data.limit=5",
    "train.data.max_new_tokens=4",
)


@pytest.mark.slow
def test_it_trains_only_when_told_and_a_set_rate_is_taken_as_it_is(run):
    default = shipped_config("train/optimizer/muon")["lr"]
    scaled, chosen = run(*DRAFT, *TRAIN), run(*DRAFT, *TRAIN, f"train.optimizer.lr={default}")
    rates = [each.results["training"]["history"][-1]["learning_rate"] for each in (scaled, chosen)]
    assert rates == [default * 8 / 64, default]  # the tiny model's hidden size is 64
    loaded = run("drafter=draft_model", f"drafter.name={scaled.path / 'drafter'}")
    assert loaded.results["training"] is None and not (loaded.path / "drafter").exists()
    assert loaded.tokens == scaled.tokens
