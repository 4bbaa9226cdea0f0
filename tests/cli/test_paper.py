"""From a sweep to a paper's table, against counts made from the stored rows."""

import csv
import json
import shutil
import subprocess
from operator import truediv

import numpy as np
import pytest

import specloop
from specloop.compare.__main__ import main as compare
from specloop.compare.pivot import pivot
from specloop.compare.pooled import pooled

CATEGORIES = ["writing", "coding", "qa"]


@pytest.fixture
def data(tmp_path):
    rows = [{"prompt": f"{n} {name} " * 3, "category": name, "answer": n} for n in range(2) for name in CATEGORIES]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "mine.py").write_text("def size(prompt, text):\n    return len(text) + int(prompt.reference)")
    return "data.path=rows.jsonl", "data.limit=null", "data.max_new_tokens=16"


@pytest.mark.slow
def test_the_table_of_a_sweep(run, data, tmp_path, capsys):
    grid = "verifier=match,typical", "sampling.temperature=0,0.05", "sampling.seed=0,1"
    sweep = run(*data, *grid, "eval.metrics=[mine.py:size,final_number]", sweep=True)
    layout = "--rows verifier --columns task --within sampling.temperature --mean-over sampling.seed --out out"
    compare([str(sweep.path), *layout.split(), "--label", r"Match=50% \input{x}_&"])
    assert "other sampling" not in capsys.readouterr().err
    with (tmp_path / "out/comparison.csv").open() as file:
        cells = {(r["group"], r["flag"], r["figure"], r["column"]): float(r["value"]) for r in csv.DictReader(file)}
    assert len(cells) == 2 * 2 * 4 * 3

    jobs = [sweep.job(6), sweep.job(7)]
    rows = [row for job in jobs for row in job.outputs if row["category"] != "qa"]
    rounds = [row for job in jobs for row in job.results["rounds"] if row["category"] != "qa"]
    rates = [
        sum(r[f"{s}new_tokens"] for r in rounds) / sum(r[f"{s}seconds"] for r in rounds) for s in ("", "baseline_")
    ]
    steps = [count for row in rows for count in row["emitted_per_step"]]
    sizes = [len(row["text"]) + int(row["reference"]) for row in rows]
    for figure, expected in dict(
        acceptance_length=np.mean(steps), speedup=truediv(*rates), size=np.mean(sizes)
    ).items():
        assert cells["temperature 0.05", "lossy", figure, "MT-Bench"] == pytest.approx(expected)
    differences = [len(row["text"]) - len(row["baseline_text"]) for row in jobs[0].outputs]
    assert jobs[0].results["metrics"]["size_difference"] == pytest.approx(np.mean(differences))
    assert (tmp_path / "out/quality.pdf").exists()

    frame = specloop.load_results(jobs[0].path, per="step")
    assert frame["emitted"].sum() == jobs[0].results["counts"]["emitted"]
    assert frame["rejected"].sum() == frame["target_entropy"].count() == jobs[0].results["diagnosis"]["rejections"]
    with pytest.raises(SystemExit, match=r"the nearest are sampling\.seed"):
        compare([str(sweep.path), "--mean-over", "sampling.sed"])
    for labels in (["0=T=0", "0.05=T=0"], ["Match=x", "Other=y"]):
        with pytest.raises(SystemExit, match="--label"):
            compare([str(sweep.path), "--columns=sampling.temperature", *(f"--label={label}" for label in labels)])
    if shutil.which("pdflatex"):
        start = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}\noindent"
        (tmp_path / "paper.tex").write_text(start + r"\input{out/comparison}\end{document}")
        assert "Overfull" not in subprocess.check_output(["pdflatex", "-halt-on-error", "paper"], text=True)


def test_a_category_has_a_speed_only_from_rounds_of_its_own(run, data):
    mixed, apart = (run(*data, "engine.batch_size=2", f"eval.unmixed={flag}").results for flag in (False, True))
    assert [row["speedup"] for row in mixed["by_category"].values()] == [None] * 3
    for row in apart["rounds"]:
        speedup = row["new_tokens"] / row["seconds"] / (row["baseline_new_tokens"] / row["baseline_seconds"])
        assert apart["by_category"][row["category"]]["speedup"] == pytest.approx(speedup)
    assert list(apart["by_task"]) == ["MT-Bench", "qa"] and apart["counts"]["emitted"] == mixed["counts"]["emitted"]


def test_a_run_from_before_the_newer_keys_joins_its_like(run):
    old, new = run(), run()
    results = old.results
    for group, key in (("sampling", "ignore_eos"), ("data", "bad_rows"), ("eval", "metrics"), ("eval", "unmixed")):
        del results["config"][group][key]
    (old.path / "results.json").write_text(json.dumps(results))
    assert [(line.method, line.runs) for line in pivot([old.path, new.path]).lines] == [("NGram", 2)]


def test_a_drawn_seed_is_recorded_and_shared_with_the_baseline(run):
    first, second = (run("sampling.seed=null", "sampling.temperature=1", "sampling.logprobs=2") for _ in range(2))
    seed = first.results["config"]["sampling"]["seed"]
    assert first.results["metrics"]["identical_fraction"] == 1 and len(first.outputs[0]["top_logprobs"][0]) == 2
    assert run(f"sampling.seed={seed}", "sampling.temperature=1").tokens == first.tokens != second.tokens


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0, 0.2])
def test_a_pooled_interval_counts_the_seeds(spread):
    """Each of 3 runs has an effect of its own, as a head trained from another seed has."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        lengths = 2 + rng.normal(0, 0.3, 20) + rng.normal(0, spread, (3, 1)) + rng.normal(0, 0.2, (3, 20))
        _, low, high = pooled([{key: (value, 1) for key, value in enumerate(run)} for run in lengths], truediv)
        covered.append(low <= 2 <= high)
    assert 0.91 <= np.mean(covered) <= 0.995
