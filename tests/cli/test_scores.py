"""A run with a task metric: the room that its answers get, and the counts beside its score."""

import json

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from specloop.cli.config import CONFIG_DIR
from specloop.cli.settings import Settings

METRIC = "eval.metrics=[final_number]"


@pytest.fixture
def data(tmp_path):
    rows = [{"question": f"What is {n} and {n}?", "answer": f"#### {2 * n}"} for n in range(3)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return f"data.path={path}"


@pytest.mark.parametrize(
    ("overrides", "room"),
    [([], 96), ([METRIC], 2048), ([METRIC, "data.max_new_tokens=96"], 96), ([METRIC, "engine.max_length=600"], 300)],
)
def test_a_scored_answer_has_room_to_finish(data, overrides, room):
    with initialize_config_dir(str(CONFIG_DIR), version_base=None):
        settings = Settings(OmegaConf.to_container(compose("config", [data, *overrides]), resolve=True))
    assert settings.max_new_tokens == settings.config["data"]["max_new_tokens"] == room


def test_cut_and_unreadable_answers_are_counted_beside_the_score(run, data, capsys):
    job = run(data, METRIC, "data.limit=null", "data.max_new_tokens=4", "eval.report=true")
    assert [row["finish_reason"] for row in job.outputs] == ["length"] * 3
    counts = dict(scored=3, cut=3, unreadable=3, baseline_cut=3, baseline_unreadable=3)
    assert job.results["answers"] == {"final_number": counts}
    assert {"cut_answers", "unreadable_answers"} <= {finding["code"] for finding in job.results["findings"]}
    assert [row["unreadable"] for row in job.outputs] == [["final_number"]] * 3
    assert " ".join(capsys.readouterr().out.split()).count("of 3: cut, unreadable 3, 3 3, 3") == 1
    assert "Of 3 answers, 3 cut and 3 unreadable" in (job.path / "report.html").read_text()
