"""A mistyped override gets the nearest valid one, from a command and from `build_engine`."""

import sys

import pytest

from specloop import SpecloopError, build_engine
from specloop.cli.command import command
from specloop.cli.config import check_overrides, composed

MISTAKES = [
    ("drafter=eagel3", "Did you mean 'eagle3'"),
    ("tree.dpeth=3", "a key of tree must be .* Did you mean 'depth'"),
    ("drafer=ngram", "Did you mean 'drafter'"),
    ("drafer.max_ngram=2", "Did you mean 'drafter'"),
    ("experiment=smok", "Did you mean 'smoke'"),
    ("experimnt=smoke", "Did you mean 'experiment'"),
    ("policy=adaptiv", "Did you mean 'adaptive'"),
    ("+launcher=slrum", "Did you mean 'slurm'"),
    ("train/optimizer=moun", "Did you mean 'muon'"),
    ("train.data.limt=3", "a key of train.data .* Did you mean 'limit'"),
    ("~data.sed", "Did you mean 'seed'"),
    ("temperature=1", "Did you mean 'sampling.temperature'"),
    ("drafter.chekpoint=x drafter=eagle3", "Did you mean 'checkpoint'"),
    ("drafter=3", "drafter must be one of .*ngram"),
    ("drafter=", "drafter must be one of .*ngram"),
    ("parallel.pipeline=2", "for specloop.train_eval under torchrun"),
    ("tree.depth", "cannot read the override 'tree.depth'.*key=value"),
    ("data.categories=[maths", "cannot read the override"),
]


@pytest.mark.parametrize(("overrides", "message"), MISTAKES, ids=[overrides for overrides, _ in MISTAKES])
def test_build_engine(overrides, message):
    with pytest.raises(SpecloopError, match=message):
        build_engine("target=tiny", *overrides.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tree.dpeth=3", "^Error: .*Did you mean 'depth'"),
        ("-m drafter=ngram,eagel3", "Did you mean 'eagle3'"),
        ("-m tree.dpeth=range(1,4)", "Did you mean 'depth'"),
        ("-m drafter=ngram,eagle3 drafter.max_ngram=2", "a key of drafter must be one of .*checkpoint"),
        ("--config-dir=mine tree=shrot", "Did you mean 'short'"),
        ("--config-dir=mien tree=short", "no such config folder: .*mien"),
        ("--config-name=audit audit.sample=9", "Did you mean 'samples'"),
    ],
)
@pytest.mark.sample(3)
def test_a_command(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine" / "tree").mkdir(parents=True)
    (tmp_path / "mine" / "tree" / "short.yaml").write_text("depth: 2\n")
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    monkeypatch.setattr(sys, "argv", ["specloop", *arguments.split()])
    with pytest.raises(SystemExit, match=message):
        command("config")(lambda config: pytest.fail("the job ran"))()
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "overrides",
    [
        "+extra.key=1 extra.key=2 ~policy drafter=mtp.yaml",
        "drafter=glob(e*) drafter.checkpoint=x",
        "tree.depth=int(interval(1,4)) tree=chain,dynamic sampling.stop=[a,b],['c,d']",
        "+launcher=joblib hydra.callbacks.placement.jobs=1",
    ],
)
def test_what_hydra_takes_is_not_refused(overrides):
    assert check_overrides("config", overrides.split(), None) is None


def test_a_key_that_refers_to_the_default_depth_gets_a_number():
    config = composed(["eval.batch_size=${tree.depth}"])
    assert config["eval"]["batch_size"] == config["tree"]["depth"] == 4
