import html
import re

import pytest

import specloop
from specloop import Engine, NGram, SpecloopError, Target
from specloop.reporting import show
from specloop.reporting.files import RunFolder
from specloop.reporting.stored import read_run
from specloop.reporting.verdicts import faster, lossless
from tests.reporting.folders import MARKUP, row, write_run

HISTORY = [{"step": 10, "loss": 2.5, "accuracy_depth_1": 0.1}, {"step": 20, "loss": float("nan")}]


def parted(kind):
    return {"divergences": [{"id": 0, "turn": 0, "position": 1, "kind": kind}]}


@pytest.mark.parametrize(
    ("run", "word"),
    [
        ({}, "Yes"),
        (parted("near_tie"), "Yes, up to rounding"),
        (parted("fault"), "No"),
        ({"fidelity": "lossy"}, "No"),
        ({"fidelity": "unproven"}, "Unproven"),
        ({"fidelity": "lossless"}, "By design"),
        ({"mode": "replay"}, "Not checked"),
        ({"rows": [row(0, [], error="NaN")]}, "Not shown"),
    ],
)
def test_lossless(tmp_path, run, word):
    assert lossless(read_run(write_run(tmp_path, **run)).results).word == word


@pytest.mark.parametrize(
    ("speedup", "interval", "run", "word"),
    [
        (1.5, [1.01, 2], {}, "Yes, 1.50×"),
        (1.5, [0.99, 2], {}, "No clear difference"),
        (0.5, [0.2, 0.99], {}, "No, 0.50×"),
        (1.5, None, {}, "Cannot tell"),
        (0.5, [0.2, 0.99], {"config": {"eval": {"arrival_rate": 2}}}, "Cannot tell"),
        (None, None, {"mode": "replay"}, "Not measured"),
        (None, None, {"findings": [{"code": "later", "message": "Why.", "invalidates": "speedup"}]}, "Cannot tell"),
        (1.5, [1.1, 2], {"findings": [{"code": "later", "message": "Triton's interpreter."}]}, "Yes, 1.50×"),
        (1.5, [1.1, 2], {"rows": [row(0, [1], proposed_per_step=[0])]}, "Nothing drafted"),
    ],
)
def test_faster_follows_the_interval(tmp_path, speedup, interval, run, word):
    write_run(tmp_path, metrics={"speedup": speedup}, intervals={"speedup": interval}, **run)
    assert faster(read_run(tmp_path).results).word == word


@pytest.mark.parametrize("lossy", [False, True])
def test_a_real_run(tmp_path, job, lossy):
    results, turns = job(lossy)
    RunFolder(tmp_path).save(results, turns)
    report = specloop.Report(str(tmp_path))
    assert report.save() == tmp_path / "report.html"
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"<strong>{results['metrics']['acceptance_length']:.2f}</strong>" in page
    assert "{:.2f}× to {:.2f}×".format(*results["intervals"]["speedup"]) in page
    assert ("Log-likelihood" in page) == lossy
    assert html.unescape(re.search('srcdoc="(.*?)"', report._repr_html_(), re.DOTALL)[1]) == page


def test_the_figures_hold_the_runs_numbers_and_its_text_as_text(tmp_path):
    latency = {"time_per_token_median": 0.02, "time_per_token_p99": None, "baseline_time_per_token_median": 0.03}
    write_run(tmp_path, [row(0, [2, 3], category=r"$\frac$")], metrics=latency, training={"history": HISTORY})
    figures = specloop.Report(tmp_path).figures()
    assert list(figures) == ["depth", "category", "time_per_token", "training_loss", "training_accuracy"]
    widths = {name: [bar.get_width() for bar in figure.axes[0].patches] for name, figure in figures.items()}
    assert (widths["depth"], widths["category"], widths["time_per_token"]) == ([0.5, 0.625], [2.5], [20, 30])
    assert figures["training_loss"].axes[0].lines[0].get_xydata().tolist() == [[10, 2.5]]
    assert figures["category"]._repr_png_().startswith(b"\x89PNG")  # as a formula, the category would not parse


def test_a_run_with_no_step_and_odd_text(tmp_path):
    text = "\ud800\x00" + MARKUP
    write_run(tmp_path, [row(0, [], category=text, prompt=text)], by_depth=[], seconds=None, notes=[text])
    report = specloop.Report(tmp_path)
    assert "<img" not in report.save(tmp_path / "new" / "page.html").read_text(encoding="utf-8")
    assert report.figures() == {}


def test_saving_never_replaces_a_folder(tmp_path):
    with pytest.raises(SpecloopError, match="is a folder"):
        specloop.Report(write_run(tmp_path)).save(tmp_path)
    assert (tmp_path / "results.json").exists()


def test_show_takes_outputs_and_anything_that_has_the_tokenizer():
    engine = Engine(Target.from_pretrained("tiny"), drafter=NGram())
    outputs = engine.generate(["abab"], max_new_tokens=6)
    page = show(outputs, engine.target.tokenizer)._repr_html_()
    assert "abab" in page
    assert show(outputs[0], engine)._repr_html_() == show(iter(outputs), engine.target)._repr_html_() == page
    for arguments, message in (
        ((["abab"], engine), "Output"),
        (([], engine), "Output"),
        ((outputs, None), "tokenizer"),
    ):
        with pytest.raises(SpecloopError, match=message):
            show(*arguments)
