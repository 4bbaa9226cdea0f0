from pathlib import Path

import pytest

from specloop.compare.__main__ import main as compare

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
    assert warning in capsys.readouterr().err and sum(warning in note for note in done.results["notes"]) == 1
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


@pytest.mark.parametrize("users", [pytest.param(False, marks=pytest.mark.slow), True])
def test_every_use_of_a_checkpoint_says_that_it_has_seen_the_prompts(run, capsys, users):
    Path("mine.txt").write_text("".join(f"Question {number}\n" for number in range(6)))
    Path("asked.txt").write_text("QUESTION   3\nSomething new\n")
    trainee = ["drafter=user", f"drafter._target_={MEDUSA}:Medusa"] if users else ["drafter=eagle3"]
    folder = run(*trainee, "train.data.path=mine.txt", *BRIEF).path / "drafter"
    Path("loaded.py").write_text(
        "from examples.medusa import Medusa\n"
        "class Loaded(Medusa):\n"
        "    def attach(self, target, shape):\n"
        "        super().attach(target, shape)\n"
        f"        self.load({str(folder)!r})\n"
    )
    loaded = (
        ["drafter=user", "drafter._target_=loaded.py:Loaded"] if users else [*trainee, f"drafter.checkpoint={folder}"]
    )
    seen, unseen = run(*loaded, "data.path=asked.txt"), run(*loaded)
    messages = [
        [each["message"] for each in done.results["findings"] if each["code"] == "trained_on_prompts"]
        for done in (seen, unseen)
    ]
    assert [[message[:6] for message in each] for each in messages] == [["1 of 2"], []]
    assert seen.results["config"]["tree"]["depth"] == 4
    capsys.readouterr()
    compare([str(seen.path)])
    assert "1 of 2 evaluation prompts are also training prompts" in " ".join("".join(capsys.readouterr()).split())
