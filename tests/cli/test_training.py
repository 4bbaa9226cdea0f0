from pathlib import Path

import pytest

MEDUSA = Path(__file__).parents[2] / "examples/medusa.py"
BRIEF = ["train.data.limit=10", "train.data.max_new_tokens=6", "train.epochs=1", "cache_dir=cache"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["drafter=eagle3", "drafter.vocab_size=100", "tree=dynamic"],
        ["drafter=mtp", "train/optimizer=adamw", "train/schedule=cosine", "train.loss=lk_hybrid"],
        ["drafter=dflash", "drafter.vocab_size=100", "tree=static", "train.data.features=recompute"],
    ],
)
@pytest.mark.sample(1)
def test_one_command_trains_and_its_export_decodes_the_same(run, overrides):
    trained = run(*overrides, *BRIEF)
    assert trained.results["training"]["texts"] == 8 and trained.results["metrics"]["identical_fraction"] == 1
    loaded = run(*overrides, *BRIEF, f"drafter.checkpoint={trained.path / 'drafter'}")
    assert loaded.untimed == trained.untimed
    assert loaded.results["training"] is None and "Nothing was trained" in loaded.results["notes"][-1]
    assert list(Path("cache/rollouts").rglob("*.answers.safetensors"))


def test_a_users_module_trains_and_overlap_is_reported(run, capsys):
    Path("mine.txt").write_text("".join(f"Question {number}\n" for number in range(6)))
    done = run(
        "drafter=user", f"drafter._target_={MEDUSA}:Medusa", "data.path=mine.txt", "train.data.path=mine.txt", *BRIEF
    )
    warning = "2 of 2 evaluation prompts are also training prompts"
    assert warning in capsys.readouterr().err and warning in done.results["notes"][-1]
    assert (done.path / "drafter/model.safetensors").exists()


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("train.loss=kl", "train.loss must be one of soft_ce"),
        ("+train.epoch=2", "Did you mean 'epochs'"),
        ("+train.optimizer.rate=2", "a key of train.optimizer"),
        ("train.optimizer.lr=-1", "Invalid learning rate"),
        ("train.data.path=missing.jsonl", "missing.jsonl"),
        ("train.data.limit=0", "train.data.limit"),
        ("train.enabled=false", "has no weights"),
        ("drafter.checkpoint=/no/such/head", "/no/such/head"),
    ],
)
@pytest.mark.sample(3)
def test_a_bad_setting_is_refused_before_any_rollout(refusal, override, cause):
    assert cause in refusal("drafter=eagle3", "cache_dir=cache", override)
    assert not Path("cache").exists()
