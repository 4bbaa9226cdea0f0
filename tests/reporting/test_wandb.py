"""The real client, offline. `wandb_runs` fails any test in which it opens a connection."""

import os
import re
import subprocess
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from specloop import SpecloopError
from specloop.reporting import Report, WandbLogger, wandb_logger
from specloop.reporting.files import output_row
from tests.reporting.folders import write_run


@pytest.fixture
def log(job, tmp_path, wandb_runs, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("W&B prompted"))

    def call(logger, lossy=False, **options):
        results, turns = job(lossy)
        outputs = [{**output_row(turn), "prompt": "asked"} for turn in turns]
        logger.log(results, outputs, folder=tmp_path, name="a job", group=None, **options)
        return results, wandb_runs(tmp_path)

    return call


def test_config_metrics_and_table_with_no_error_reports(log, monkeypatch, capsys):
    commands, start = [], subprocess.Popen.__init__

    def recorded(process, command, *arguments, **options):
        commands.append(command)
        start(process, command, *arguments, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", recorded)
    results, (run,) = log(WandbLogger(tags="mine", upload="text"))
    assert (run.name, run.group, run.tags, run.config["tree"]) == ("a job", "", ["mine", "identical"], {"depth": 4})
    (logged,) = run.history
    assert {key: logged.get(key) for key in results["metrics"]} == results["metrics"]
    assert logged["intervals/speedup_low"] == results["intervals"]["speedup"][0]
    assert logged["counts/steps"] == results["counts"]["steps"]
    assert [(row["id"], row["turn"], row["identical"]) for row in run.table[:3]] == [
        ("7", 0, True),
        ("7", 1, True),
        ("x", 0, True),
    ]
    advice = re.search(r"go to\s+(\S+)\s+and\s+run\s+(`wandb sync (\S+)`)", capsys.readouterr().out)
    assert list(Path(advice[1], advice[3]).glob("*.wandb")) and len(advice[2]) < 78
    (service,) = (command for command in commands if "wandb-core" in str(command[0]))
    assert "--no-observability" in service


def test_a_lossy_run_with_training_curves(log):
    history = [{"step": 10, "loss": 2.5}, {"step": 20, "loss": 1.5}, {"step": 20, "acceptance_length": 9.0}]
    results, (run,) = log(WandbLogger(), lossy=True, history=history)
    assert (run.name, run.tags, run.summary["fidelity"]) == ("[lossy] a job", ["lossy"], "lossy")
    assert {row["fidelity"] for row in run.table} == {"lossy"}
    *curves, final = run.history
    assert [{key[6:]: value for key, value in row.items() if key.startswith("train/")} for row in curves] == history
    assert run.metrics["train/*"] == "train/step"
    for key in ("acceptance_length", "log_likelihood", "baseline_log_likelihood"):
        assert final[key] == results["metrics"][key]


def test_wandbs_variables_hold_unless_a_key_is_set(job, tmp_path, wandb_runs, monkeypatch):
    variables = dict(PROJECT="p", ENTITY="e", NAME="n", RUN_GROUP="g", TAGS="a,b", NOTES="why", JOB_TYPE="eval")
    for name, value in {**variables, "RUN_ID": "mine", "DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    keys = dict(project="specloop", entity="team", name=7, group="set", tags=[])
    for number, (options, group) in enumerate([({}, None), ({}, "sweep"), (keys, "sweep")]):
        WandbLogger(**options).log(job()[0], [], folder=tmp_path / str(number), name="a job", group=group)
    runs = wandb_runs(tmp_path)
    assert sorted((run.project, run.entity, run.name, run.group, run.tags) for run in runs) == [
        *[("p", "e", "n", "g", ["a", "b", "identical"])] * 2,
        ("specloop", "team", "7", "set", ["identical"]),
    ]
    assert {(run.notes, run.job_type) for run in runs} == {("why", "eval")}
    ids = {run.id for run in runs}
    assert len(ids) == 3 and "mine" in ids and all(each.startswith("mine") for each in ids)


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("logger.project", "team/proj"),
        ("logger.project", "p" * 129),
        ("logger.tags", ["t" * 65]),
        ("WANDB_PROJECT", "a:b"),
        ("WANDB_TAGS", "a,,b"),
        ("WANDB_RUN_ID", "a/b"),
        ("WANDB_MODE", "ofline"),
        ("WANDB_RESUME", "maybe"),
    ],
)
def test_what_wandb_would_reject_is_refused_at_once(monkeypatch, source, value):
    if source.isupper():
        monkeypatch.setenv(source, value)
    with pytest.raises(SpecloopError, match=f"^{source}: "):
        WandbLogger(**{} if source.isupper() else {source.removeprefix("logger."): value})


def test_history_needs_steps(log):
    with pytest.raises(SpecloopError, match="step"):
        log(WandbLogger(), history=[{"loss": 1.0}])


@pytest.mark.parametrize(
    ("mode", "login", "variable", "tried"),
    [
        ("online", None, None, ["offline"]),
        ("auto", None, "shared", ["offline"]),
        ("auto", "key", None, ["online", "offline"]),
        ("auto", "netrc", None, ["online", "offline"]),
        ("auto", "key", "offline", ["offline"]),
        ("offline", "key", None, ["offline"]),
    ],
)
def test_online_only_when_logged_in_and_kept_when_unreachable(log, monkeypatch, tmp_path, mode, login, variable, tried):
    import wandb

    if login == "key":
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    host = urlsplit(os.environ["WANDB_BASE_URL"]).netloc if login == "netrc" else "another.invalid"
    (tmp_path / "netrc").write_text(f"machine {host} login user password {'0' * 40}\n")
    if variable:
        monkeypatch.setenv("WANDB_MODE", variable)
    modes, init = [], wandb.init

    def unreachable(*, mode, **options):
        modes.append(mode)
        if mode != "offline":
            raise wandb.errors.CommError("no route")
        return init(mode=mode, **options)

    monkeypatch.setattr(wandb, "init", unreachable)
    _, runs = log(WandbLogger(mode=mode))
    assert (modes, len(runs)) == (tried, 1)


def test_disabled_writes_nothing(log, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert log(WandbLogger())[1] == []


@pytest.mark.parametrize("upload", [["text"], ["weights"]])
def test_plots_and_if_asked_the_report_or_a_trained_checkpoint(job, tmp_path, wandb_runs, upload):
    page = Report(write_run(tmp_path)).save()
    (tmp_path / "drafter").mkdir()
    (tmp_path / "drafter" / "model.safetensors").write_bytes(b"weights")
    WandbLogger(upload=upload).log(
        {**job()[0], "training": {"steps": 1}}, [], folder=tmp_path, name="a job", group=None
    )
    (run,) = wandb_runs(tmp_path)
    assert run.artifacts.get("model") == (["model.safetensors"] if "weights" in upload else None)
    assert sorted(path.name.split("_")[0] for path in run.files.glob("media/images/plots/*.png")) == [
        "category",
        "depth",
    ]
    assert [path.read_bytes() for path in run.files.glob("media/html/*")] == [page.read_bytes()] * ("text" in upload)


@pytest.mark.parametrize("message", ["W&B failed", "did not answer in time"])
def test_a_broken_or_stuck_client_does_not_stop_the_job(log, monkeypatch, caplog, message):
    released, before = threading.Event(), set(threading.enumerate())

    def init(**_):
        if "time" in message:
            released.wait()
        raise OSError("no service")

    monkeypatch.setattr("wandb.init", init)
    if "time" in message:
        monkeypatch.setattr(wandb_logger, "_GRACE_SECONDS", 0)
    assert log(WandbLogger(timeout=1))[1] == []
    assert message in caplog.text
    released.set()
    for thread in set(threading.enumerate()) - before:
        if "attempt" in thread.name:  # it must end while the client is still patched
            thread.join()


@pytest.mark.parametrize("section", ["train", "progress"])
def test_a_run_whose_live_send_failed_is_closed_before_timing(wandb_runs, monkeypatch, tmp_path, section):
    import wandb

    opened, init = [], wandb.init

    def open_offline(*, mode, resume, **options):
        opened.append(init(mode="offline", **options))
        return opened[-1]

    def outage(*_arguments):
        raise ConnectionError("outage")

    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr(wandb, "init", open_offline)
    monkeypatch.setattr(wandb.Run, "log", outage)
    monkeypatch.setattr(wandb_logger, "_PROGRESS_SECONDS", 0)
    logger = WandbLogger()
    logger.begin({}, folder=tmp_path, name="a job", group=None)
    for step in (1, 2):
        logger.progress(section, {"step": step})
        logger.pause()
    assert [run._is_finished for run in opened] == [True]
