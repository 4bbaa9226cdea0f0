"""experiment=baselines, and keys for one method of a sweep."""

import csv
import json
import sys
from pathlib import Path

import pytest
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from specloop import DFlash, DFlash2, DSpark, Eagle3, Engine, Target
from specloop.cli.command import command
from specloop.cli.config import composed, resolved

SUCCESSORS = Path(__file__).parents[2] / "examples" / "successors.py"
MINE = ["drafter=user", f"drafter.fn={SUCCESSORS}:propose", "tree=static"]
METHOD_GROUPS = ("drafter", "tree", "verifier", "policy", "train")
LOOKUPS = ["ngram", "suffix", "token_recycling"]
NGRAM_ALONE = ["baselines.suffix=null", "baselines.token_recycling=null"]


@pytest.fixture
def planned(tmp_path, monkeypatch, own_root_logger):
    """Each job's config, by its folder, from a command whose jobs decode nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    monkeypatch.setattr("specloop.cli.baselines.check_early", lambda jobs: None)

    def plan(*words):
        configs = {}

        def record(config):
            configs[Path(HydraConfig.get().runtime.output_dir).name] = resolved(config)
            return 1.0

        monkeypatch.setattr(sys, "argv", ["specloop", *map(str, words)])
        command("config", compare=pytest.fail)(record)()
        return configs

    return plan


def method_of(config):
    return {group: config[group] for group in METHOD_GROUPS}


def conditions_of(config):
    return {key: value for key, value in config.items() if key not in (*METHOD_GROUPS, "method")}


def results(folder):
    return json.loads((folder / "results.json").read_text())


def save_heads(folder, *kinds):
    for kind in kinds:
        drafter = kind(load_format="dummy")
        Engine(Target.from_pretrained("tiny"), drafter=drafter)
        drafter.save(folder / kind.__name__)


def test_a_method_is_run_beside_the_baselines_and_compared(run, capsys):
    folder = run("experiment=baselines", *MINE, "baselines.token_recycling=null", sweep=True).path
    names = ["successors", "ngram", "suffix"]
    found = [results(folder / name) for name in names]
    drafters = [each["config"]["drafter"]["_target_"] for each in found]
    assert drafters == ["specloop.FunctionDrafter", "specloop.NGram", "specloop.SuffixDecoding"]
    assert [each["config"]["method"] for each in found] == names and "baselines" not in found[0]["config"]
    assert len({each["prompts_fingerprint"] for each in found}) == 1
    assert OmegaConf.load(folder / "suffix/.hydra/config.yaml").tree == found[2]["config"]["tree"]
    table = (folder / "comparison.tex").read_text()
    assert all(name in table for name in names) and (folder / "comparison.png").stat().st_size
    assert "\nLossless: yes (all 3 runs).\nFastest: " in capsys.readouterr().out.rpartition("Tables and plot:")[2]


def test_the_users_method_reaches_no_baseline(planned):
    own = [*MINE, "tree.depth=2", "verifier=typical", "policy=adaptive", "train/optimizer=adamw", "train.online=true"]
    jobs = planned("experiment=baselines", *own, "sampling.temperature=0.5", "sampling.seed=null")
    assert list(jobs) == ["successors", *LOOKUPS]
    assert method_of(jobs["successors"]) == method_of(composed(own))
    assert method_of(jobs["ngram"]) == method_of(composed([]))
    shared = conditions_of(jobs["successors"])
    assert all(conditions_of(job) == shared for job in jobs.values())
    assert (shared["sampling"]["temperature"], shared["data"]["limit"]) == (0.5, 30)
    assert shared["sampling"]["seed"] is not None


def test_a_method_in_the_users_own_yaml_reaches_no_baseline(planned, tmp_path):
    (tmp_path / "own/experiment").mkdir(parents=True)
    (tmp_path / "own/experiment/paper.yaml").write_text(
        "# @package _global_\ndefaults:\n  - baselines\n  - override /verifier: relaxed\n"
        "method: ours\ndrafter:\n  max_ngram: 7\ndata:\n  path: rows.jsonl\n"
    )
    jobs = planned("--config-dir", "own", "experiment=paper", *NGRAM_ALONE)
    assert (jobs["ours"]["drafter"]["max_ngram"], jobs["ours"]["verifier"]["_target_"]) == (7, "specloop.Relaxed")
    assert method_of(jobs["ngram"]) == method_of(composed([]))
    assert (jobs["ngram"]["data"]["path"], jobs["ngram"]["data"]["limit"]) == ("rows.jsonl", "auto")


@pytest.mark.sample(2)
@pytest.mark.parametrize("words", [["-m"], ["drafter=ngram"], ["ngram:tree.depth=7"]])
def test_nothing_runs_twice(planned, words):
    assert list(planned("experiment=baselines", *NGRAM_ALONE, *words)) == ["ngram"]


def test_baselines_can_be_given_changed_added_and_swept(planned):
    jobs = planned(
        *["experiment=baselines", *NGRAM_ALONE, "tree.depth=2,3", "eagle3:drafter.checkpoint=head"],
        *["eagle3:tree=static", "+eagle3:drafter.config_overrides.x=1", "ngram:drafter.max_ngram=4,5"],
        '+baselines.skip=["drafter=layer_skip"]',
    )
    mine, ngrams = ["my_ngram,depth=2", "my_ngram,depth=3"], ["ngram,max_ngram=4", "ngram,max_ngram=5"]
    assert list(jobs) == [*mine, *ngrams, "eagle3", "skip"]
    alone = ["drafter=eagle3", "drafter.checkpoint=head", "tree=static", "+drafter.config_overrides.x=1"]
    assert method_of(jobs["eagle3"]) == method_of(composed(alone))


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["egle3:drafter.checkpoint=x"], "Did you mean 'eagle3'?"),
        (["eagle3:drafter.chekpoint=x"], "eagle3: a key of drafter"),
        (["eagle3:checkpoint=x"], "Did you mean 'drafter.checkpoint'?"),
        (["eagle3:tree.depth=2"], "give eagle3:drafter.checkpoint="),
        (["eagle3:train.enabled=false"], "has no weights"),
        (["mtp:drafter.checkpoint=null"], "has no weights"),
        (["ngram:drafter=dflash"], "has no weights"),
        (["draft_model:train.enabled=true"], "give draft_model:drafter.name="),
        (["suffix:tree.nodes=4"], "leaves that method out"),
        (["ngram:data.limit=3"], "other conditions"),
        (["ngram:engine.backend=torch"], "other conditions"),
        (["ngram:hydra.job.chdir=true"], "whole sweep"),
        (["baselines.eagle3=folder"], "eagle3:drafter.checkpoint=FOLDER"),
        (["baselines.sufix=null"], "Did you mean 'suffix'?"),
        (["baselines.ngram=null"], "nothing to run"),
        (["method=ngram"], "name of a baseline"),
        (["method=../up"], "names a folder"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(planned, tmp_path, words, message):
    with pytest.raises(SystemExit) as caught:
        planned("experiment=baselines", *NGRAM_ALONE, *words)
    assert message in str(caught.value.code) and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("ngram:drafter.max_ngram=0", "ngram: drafter.max_ngram must be"),
        ("eagle3:drafter.checkpoint=runs/hed/drafter", "eagle3: cannot load 'runs/hed/drafter' as drafter.checkpoint"),
        ("dspark:drafter.checkpoint=.", "dspark: cannot load '.' as drafter.checkpoint: it has no config.json"),
        ("draft_model:drafter.name=./smal", "draft_model: drafter.name: no such file or folder"),
    ],
)
def test_a_bad_value_of_the_last_method_stops_the_first(refusal, tmp_path, word, cause):
    message = refusal("experiment=baselines", *NGRAM_ALONE, *MINE, word, sweep=True, name="sweep")
    assert cause in message and not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_a_failed_method_is_named_and_a_second_run_keeps_nothing_stale(run, refusal, tmp_path):
    (tmp_path / "broken.py").write_text("def propose(history, max_tokens):\n    return history[-1:]\n")
    words = ["experiment=baselines", "baselines.token_recycling=null", "drafter=user", "drafter.fn=broken.py:propose"]
    folder = run(*words, sweep=True, name="sweep").path
    assert "broken" in (folder / "comparison.csv").read_text()
    message = refusal(*words, "tree=dynamic", sweep=True, name="sweep")  # which needs a drafter with probabilities
    assert "1 of 3 jobs failed.\n  broken: " in message
    table = (folder / "comparison.csv").read_text()
    assert "ngram" in table and "suffix" in table and "broken" not in table
    assert "broken" in next(folder.glob(".earlier/*/comparison.csv")).read_text()


@pytest.mark.slow
def test_given_heads_are_replayed_in_groups_and_pooled_over_seeds(run, tmp_path):
    save_heads(tmp_path, Eagle3, DFlash)
    heads = ["eagle3:drafter.checkpoint=Eagle3", "dflash:drafter.checkpoint=DFlash", "draft_model:drafter.name=tiny"]
    swept = ["sampling.temperature=0.5,1.0", "sampling.seed=1,2", "baselines.ngram=null", "baselines.suffix=null"]
    folder = run("experiment=baselines", "eval.mode=replay", *heads, *swept, sweep=True).path
    with (folder / "comparison.csv").open() as file:
        lines = {(row["group"], row["method"], float(row["runs"])) for row in csv.DictReader(file)}
    methods = ["draft_model", "eagle3", "dflash"]
    assert lines == {(f"temperature {value}", method, 2) for value in ("0.5", "1") for method in methods}
    assert results(folder / "eagle3,temperature=0.5,seed=1")["training"] is None


@pytest.mark.slow
def test_block_drafters_draft_their_whole_block(run, tmp_path):
    save_heads(tmp_path, DFlash2, DSpark)
    heads = ["dflash2:drafter.checkpoint=DFlash2", "dspark:drafter.checkpoint=DSpark"]
    folder = run("experiment=baselines", *NGRAM_ALONE, "baselines.ngram=null", *heads, sweep=True).path
    for name in ("dflash2", "dspark"):
        found = results(folder / name)
        assert found["config"]["tree"]["depth"] > 4 and found["metrics"]["identical_fraction"] == 1


@pytest.mark.slow
def test_a_launcher_runs_the_baselines(run):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    words = ["experiment=baselines", *NGRAM_ALONE, *MINE, "+launcher=joblib", "hydra.launcher.n_jobs=2"]
    folder = run(*words, "~hydra.callbacks.placement", "eval.mode=replay", sweep=True).path
    assert results(folder / "ngram")["config"]["drafter"]["_target_"] == "specloop.NGram"
    assert "successors" in (folder / "comparison.csv").read_text()


def test_a_baseline_that_is_trained_otherwise_is_pointed_out(planned, capsys):
    given = ["eagle3:train.enabled=true", "eagle3:train.data.limit=9", "eagle3:engine.max_concurrency=2"]
    jobs = planned("experiment=baselines", *NGRAM_ALONE, "drafter=mtp", "train.epochs=9", "train.data.limit=9", *given)
    assert (jobs["my_mtp"]["train"]["epochs"], jobs["eagle3"]["train"]["epochs"]) == (9, 3)
    printed = capsys.readouterr()
    assert "eagle3:train.epochs=9" in printed.out + printed.err and "data.limit" not in printed.out + printed.err


def test_a_key_reaches_one_drafter_of_any_sweep(planned):
    jobs = planned("-m", "drafter=ngram,eagle3", "eagle3:drafter.checkpoint=a,b", "tree.depth=3")
    own = [["drafter=ngram"], *(["drafter=eagle3", f"drafter.checkpoint={name}"] for name in "ab")]
    assert jobs == {str(number): composed([*lines, "tree.depth=3"]) for number, lines in enumerate(own)}
    (alone,) = planned("drafter=eagle3", "eagle3:drafter.checkpoint=a", "tree.depth=3").values()
    assert alone == jobs["1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-m", "drafter=ngram,eagle3", "mtp:drafter.checkpoint=a"], "must be one of ngram, eagle3; got 'mtp'"),
        (["eagle3:drafter.checkpoint=a"], "must be one of ngram; got 'eagle3'"),
        (["-m", "drafter=ngram,eagle3", "drafter.checkpoint=a"], "eagle3:drafter.checkpoint=FOLDER"),
    ],
)
def test_a_key_that_no_job_would_read_is_refused(planned, words, message):
    with pytest.raises(SystemExit) as caught:
        planned(*words)
    assert message in str(caught.value.code)


@pytest.mark.slow
def test_a_key_reaches_one_drafter_of_a_search(planned):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.sampler.seed=0"]
    jobs = planned(*search, "drafter=choice(ngram,eagle3)", "eagle3:drafter.checkpoint=a").values()
    found = {(job["drafter"]["_target_"], job["drafter"].get("checkpoint")) for job in jobs}
    assert found == {("specloop.NGram", None), ("specloop.Eagle3", "a")}
