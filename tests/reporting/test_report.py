import html
import re

import pytest

import specloop
from specloop import Engine, NGram, SpecloopError, Target
from specloop.reporting import show
from specloop.reporting.files import RunFolder
from specloop.reporting.stored import read_run
from specloop.reporting.verdicts import faster, lossless
from tests.reporting.folders import MARKUP, row, write_gains_and_losses, write_run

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
    assert list(figures) == ["category", "depth", "time_per_token", "training_loss", "training_accuracy"]
    ends = {name: [bar.get_bbox().x1 for bar in figure.axes[0].patches] for name, figure in figures.items()}
    assert (ends["depth"], ends["category"], ends["time_per_token"]) == ([0.5, 0.625], [2.5], [20, 30])
    assert figures["training_loss"].axes[0].lines[0].get_xydata().tolist() == [[10, 2.5]]
    assert figures["category"]._repr_png_().startswith(b"\x89PNG")  # as a formula, the category would not parse


def test_a_run_with_no_step_and_odd_text(tmp_path):
    text = "\ud800\x00" + MARKUP
    write_run(tmp_path, [row(0, [], category=text, prompt=text)], by_depth=[], seconds=None, notes=[text])
    report = specloop.Report(tmp_path)
    assert "<img" not in report.save(tmp_path / "new" / "page.html").read_text(encoding="utf-8")
    assert report.figures() == {}


def test_the_header_names_the_data_and_each_parts_arguments(tmp_path):
    first = {"_target_": "specloop.NGram", "max_ngram": 5, "min_ngram": 0, "checkpoint": None, "layout": "auto"}
    config = {
        "drafter": {"_target_": "specloop.Merged", "first": first},
        "data": {"path": "<b>.jsonl", "categories": ["a"]},
        "sampling": {"temperature": 0.7, "top_p": 0.9, "top_k": 0},
    }
    page = specloop.Report(write_run(tmp_path, [row(0, [2]), row(0, [1], turn=1)], config=config)).save().read_text()
    facts = re.findall("<dt>(.*?)</dt><dd>([^<]*)</dd>", page.partition("</header>")[0])
    assert {label: html.unescape(line) for label, line in facts} == {
        "Data": '1 prompt from <b>.jsonl (categories=["a"]), 2 turns, 5 new tokens',
        "Drafter": "Merged(first=NGram(max_ngram=5, min_ngram=0))",
        "Tree": "Chain(depth=3)",
        "Decoding": "temperature 0.7, top_p 0.9, batch size 1",
        "Machine": "a CPU",
    }


@pytest.mark.parametrize(("named", "title"), [({}, "propose on tiny"), ({"method": "Mine"}, "Mine on tiny")])
def test_the_header_of_a_run_from_python(tmp_path, named, title):
    config = {"drafter": {"_target_": "specloop.FunctionDrafter", "fn": "a/b.py:propose"}, "data": {"path": "<python>"}}
    page = specloop.Report(write_run(tmp_path, config=config | named)).save().read_text()
    assert f"<h1>{title}</h1>" in page and "6 prompts given in Python" in page


def test_the_tables_hold_what_the_terminal_leaves_out(tmp_path):
    metrics = {"cached_fraction": 0.25, "baseline_cached_fraction": 0.5, "decode_speedup": 1.5}
    metrics |= {"experts_read": 3.0, "baseline_experts_read": 2.0, "experts_per_layer": 8.0}
    metrics |= {"exact": 0.5, "baseline_exact": 0.75, "exact_difference": -0.25}
    group = {"acceptance_length": 2.0, "acceptance_rate": 0.4, "speedup": 1.25}
    group["counts"] = dict(turns=3, new_tokens=9, steps=3, emitted=6, proposed=9, accepted=3)
    tie = dict(id="a", turn=0, position=1, token=5, baseline_token=6, margin=0.001, tolerance=0.01, kind="near_tie")
    write_run(
        tmp_path,
        metrics=metrics,
        intervals={"decode_speedup": [1.25, 1.75]},
        answers={"exact": dict(scored=6, cut=1, unreadable=2, baseline_cut=3, baseline_unreadable=4)},
        divergences=[tie, tie | {"id": "b", "kind": "fault", "margin": None}],
        by_turn={"1": group, "2": group},
        by_context_length={"1-31": group, "32-63": group},
    )
    report = specloop.Report(tmp_path)
    text = " ".join(re.sub("<[^>]*>", " ", html.unescape(report.save().read_text())).split())
    for line in (
        "Speed-up, without prefill 1.50× 1.25× to 1.75×",
        "prefix cache 25.0% 50.0%",
        "Experts read per layer, of 8 3.0 2.0",
        "exact 0.500 0.750",
        "of 6 answers, cut at the length limit 1 3",
        "of 6 answers, unreadable 2 4",
        "turn 2 3 2.00 40.0% 1.25×",
        "32-63 tokens 3 2.00 40.0% 1.25×",
        "b, turn 1 fault 1 5 6 – 0.01 a, turn 1 near tie 1 5 6 0.001 0.01",
    ):
        assert line in text
    assert {"turn", "speedup_by_turn", "context_length", "speedup_by_context_length"} <= report.figures().keys()


def test_a_figures_speed_ups_start_at_1_and_nothing_leaves_its_axes(tmp_path):
    figures = specloop.Report(write_gains_and_losses(tmp_path)).figures()
    bars = figures["speedup"].axes[0].patches
    assert [bar.get_x() for bar in bars] == [1] * 4
    assert [bar.get_x() + bar.get_width() for bar in bars] == pytest.approx([1.1, 2, 0.5, 1.25])
    whole, gain, loss, vast = (bar.get_facecolor() for bar in bars)
    assert whole == vast and len({gain, loss, vast}) == 3
    assert list(figures["speedup"].axes[0].lines[-1].get_xdata()) == [1, 1]
    assert [text.get_text() for text in figures["calibration"].axes[0].texts] == ["7", "1,200"]
    for name, figure in figures.items():
        data, view = figure.axes[0].dataLim, figure.axes[0].viewLim
        assert view.xmin <= data.xmin and data.xmax <= view.xmax, name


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
