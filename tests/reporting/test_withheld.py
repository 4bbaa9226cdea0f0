"""A run whose sides were not treated alike shows the reason, wherever another run shows its speed-up."""

import csv
import html
import io
import json
import math

import pytest

import specloop
from specloop import SpecloopError
from specloop.compare import paper, tables
from specloop.compare.comparison import compare
from specloop.compare.pivot import pivot
from specloop.compare.plot import plot, plot_pivot
from specloop.evaluation.metrics import summarise
from specloop.evaluation.rounds import in_input_order
from specloop.reporting import WandbLogger
from specloop.reporting.files import RunFolder
from specloop.reporting.terminal import print_results
from tests.evaluation.treated import STARVED, treated_rounds
from tests.reporting.folders import write_run

REASON = "plain decoding waited for memory under a smaller KV budget than the other side's (3,000 bytes against 6,000)"


def saved(folder, *, seed=0, **last):
    rounds = treated_rounds(**last)
    results = {
        "config": {"drafter": {"_target_": "specloop.NGram"}, "sampling": {"seed": seed}},
        "environment": {"target": "tiny", "dtype": "float32"},
        **summarise(rounds),
    }
    folder.mkdir(exist_ok=True)
    RunFolder(folder).save(results, in_input_order(rounds))
    return results


@pytest.fixture
def pair(tmp_path):
    saved(tmp_path / "alike")
    saved(tmp_path / "starved", seed=1, baseline=STARVED)
    return [str(tmp_path / "alike"), str(tmp_path / "starved")]


def printed(results, capsys):
    print_results(results)
    return " ".join(capsys.readouterr().out.split())


def test_the_terminal(tmp_path, capsys):
    alike = printed(saved(tmp_path), capsys)
    assert "Speed-up 2.50×" in alike and "speed-up 2.50." in alike
    starved = printed(saved(tmp_path, baseline=STARVED), capsys)
    assert "×" not in starved and "2.50" not in starved
    assert "Faster: cannot tell. No speed-up is given." in starved and starved.count(REASON) == 1


def test_the_report(pair):
    alike, starved = map(specloop.Report, pair)
    pages = [html.unescape(report.save().read_text(encoding="utf-8")) for report in (alike, starved)]
    assert "Yes, 2.50×" in pages[0] and "2.50" not in pages[1]
    assert f"<p>No speed-up is given. The sides were not treated alike: {REASON}" in pages[1]
    assert "<dt>baseline.kv_tokens</dt><dd>300</dd>" in pages[1]
    figures = starved.figures()
    assert alike.figures().keys() - figures.keys() == {"speedup"}
    assert [bar.get_width() for bar in figures["eager_steps"].axes[0].patches] == pytest.approx([6 / 30, 6 / 102])


def test_wandb(tmp_path, wandb_runs):
    results = saved(tmp_path / "run", baseline=STARVED)
    WandbLogger().log(results, [], folder=tmp_path, name="a job", group=None)
    (run,) = wandb_runs(tmp_path)
    (logged,) = run.history
    assert not [key for key in logged if "speedup" in key]
    assert (logged["treatment/speculative_eager_share"], logged["treatment/baseline_peak_concurrency"]) == (0.2, 1)
    assert run.tags == ["identical", "unequal_memory"]
    assert (run.summary["lossless"], run.summary["faster"]) == ("Yes", "Cannot tell")
    assert run.summary["findings"] == [
        {key: each[key] for key in ("code", "invalidates")} for each in results["findings"]
    ]


def test_compare(pair):
    comparison = compare(pair)
    assert comparison.ranked_by == "acceptance_length" and "speedup_ratio" not in comparison.figures
    # Markdown also has the full table, and one with Spec-Bench's speed-up.
    for write, count in ((tables.as_text, 1), (tables.as_markdown, 3), (tables.as_latex, 1)):
        assert write(comparison).count("unequal memory") == count
    assert tables.as_text(comparison).count("2.50× (") == 1
    rows = csv.DictReader(io.StringIO(tables.as_csv(comparison)))
    assert [(row["speedup"], row["withheld"]) for row in rows] == [("2.5", ""), ("", "unequal memory")]
    (warning,) = [each for each in comparison.warnings if REASON in each]
    assert warning.startswith("Run starved: no speed-up.")
    assert "speedup_ratio" not in compare(pair, reference="starved").figures


def test_compare_where_no_run_has_a_speedup(pair):
    assert "unequal memory" in tables.as_text(compare(pair[1:]))
    assert [axes.get_title() for axes in plot(compare(pair[1:])).axes] == ["acceptance length"]
    assert all(math.isnan(bar.get_height()) for bar in plot_pivot(pivot(pair[1:])).axes[0].patches)
    with pytest.raises(SpecloopError, match=r"no run has a measured speedup \(unequal memory\)"):
        compare(pair[1:], by="speedup")


def test_a_papers_table(pair):
    apart = pivot(pair, columns="sampling.seed", figures=["speedup"])
    assert "ngram 2.50 (2.50, 2.50) unequal memory" in " ".join(paper.as_text(apart).split())
    assert r"$2.50\,_{2.50}^{2.50}$ & \shortstack{unequal\\memory}" in paper.as_latex(apart)
    pooled = pivot(pair, columns="category", mean_over=["sampling.seed"])
    rows = [row for row in csv.DictReader(io.StringIO(paper.as_csv(pooled))) if row["figure"] == "speedup"]
    assert [(row["value"], row["withheld"]) for row in rows] == [("", "unequal memory")] * 3


def test_a_dataframe(pair):
    frame = specloop.load_results(pair)
    assert frame["findings"].tolist() == ["loops", "unequal_memory loops"]
    assert frame["speedup"].isna().tolist() == frame["speedup_low"].isna().tolist() == [False, True]
    assert frame["treatment.baseline.kv_tokens"].tolist() == [600, 300]


def test_released_results_from_the_interpreter_lose_their_speedup_on_reading(tmp_path):
    note = "The kernels ran in Triton's interpreter: the tokens are real, but the speeds mean nothing."
    write_run(tmp_path, seconds=[(1.0, 2.0)] * 6, metrics={"tokens_per_second": 9.0}, notes=[note])
    assert json.loads((tmp_path / "results.json").read_text())["metrics"]["speedup"] == 2
    (entry,) = compare([str(tmp_path)]).entries
    assert entry.withheld == "interpreted kernels"
    assert entry.figures["speedup"].value is None and entry.figures["tokens_per_second"].value is None


def test_a_note_that_quotes_those_words_changes_nothing(tmp_path):
    write_run(tmp_path, seconds=[(1.0, 2.0)] * 6, notes=["Prompt 3 failed: not in Triton's interpreter"])
    assert specloop.load_results(tmp_path)["speedup"].tolist() == [2]
