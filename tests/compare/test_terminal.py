"""The command's output: 80 columns, short names, the answer at the end, and figures that hide nothing."""

import random
import re

import pytest
from matplotlib.colors import to_hex
from rich.cells import cell_len

from specloop.compare import paper
from specloop.compare.__main__ import main
from specloop.compare.comparison import compare
from specloop.compare.pivot import pivot
from specloop.compare.plot import plot, plot_pivot
from specloop.evaluation.intervals import ratio_of_rates_interval
from specloop.reporting import fitted
from specloop.reporting.figures import TONES
from specloop.reporting.report import Report
from specloop.reporting.verdicts import faster
from tests.reporting.folders import PROMPTS, row, write_run

PLAIN_SECONDS = [2.0, 1.5, 2.2, 1.9, 1.2, 2.5]
JITTER = [1.03, 0.98, 1.01, 0.96, 1.02, 1.0]
USER = {"_target_": "specloop.FunctionDrafter", "fn": "examples/successors.py:propose"}


def timed(folder, drafter, speedup, *, shift=0, config=(), **run):
    seconds = [(plain / speedup * JITTER[(place + shift) % 6], plain) for place, plain in enumerate(PLAIN_SECONDS)]
    interval = ratio_of_rates_interval([(1, ours, 1, plain) for ours, plain in seconds])
    drafter = drafter if isinstance(drafter, dict) else {"_target_": f"specloop.{drafter}"}
    config = {"drafter": drafter, **dict(config)}
    return write_run(folder, seconds=seconds, intervals={"speedup": interval}, config=config, **run)


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert max(map(cell_len, (out + err).splitlines())) <= 80
        return " ".join(out.split())

    return run


def test_methods_have_short_names_and_plain_decoding_has_a_row(tmp_path, printed):
    timed(tmp_path / "runs/0", "NGram", 1.2)
    timed(tmp_path / "runs/1", "SuffixDecoding", 1.5, shift=1, config={"tree": {"_target_": "specloop.BestFirstTree"}})
    timed(tmp_path / "runs/2", USER, 0.8, shift=2)
    text = printed(tmp_path / "runs", "--out", tmp_path / "paper")
    assert "1 suffix 1.83 1.50×" in text and "plain decoding 1.00 1.00×" in text and "tree" not in text
    answer = text[text.index("Lossless:") :]
    assert answer.startswith("Lossless: yes (all 3 runs). Fastest: suffix, at 1.50×")
    assert "Its lead over ngram is clear: 1.2" in answer
    latex = (tmp_path / "paper/comparison.tex").read_text()
    names = [line.partition(" & ")[0] for line in latex.splitlines() if " & " in line]
    assert names == ["method", "suffix", "ngram", "successors.py:propose", "plain decoding"]
    assert all("BestFirstTree" in (tmp_path / f"paper/comparison.{end}").read_text() for end in ("csv", "md"))
    labelled = printed(tmp_path / "runs", "--label", "NGram=Old", "--label", "suffix=New")
    assert "successors.py:propose 0.8" in labelled and "Fastest: New" in labelled and "lead over Old" in labelled
    assert "0 ngram reference" in printed(tmp_path / "runs", "--reference", "ngram")


def test_runs_of_one_drafter_are_named_by_the_fewest_settings(tmp_path):
    for number, (depth, nodes) in enumerate([(2, 3), (4, 5), (4, 5)]):
        write_run(tmp_path / str(number), config={"tree": {"depth": depth, "nodes": nodes}})
    write_run(tmp_path / "3", config={"method": "mine"})
    write_run(tmp_path / "4", config={"drafter": {"_target_": None}})
    labels = [entry.label for entry in compare([tmp_path]).entries]
    twins = [f"ngram tree.depth=4 (run {number})" for number in (1, 2)]
    assert labels == ["ngram tree.depth=2", *twins, "mine", "plain decoding"]


BUSY = {"machine_load": {"seconds": 9.0, "others": 0.4, "stolen": 0.0, "throttled": 0.0}}
GAP = dict(turns=6, tokens=9, largest_error=0.0, rounding=0.0, faults=[], unsteady_turns=6)
TIE = dict(id=0, turn=0, position=1, kind="near_tie")


@pytest.mark.parametrize(
    ("ngram", "suffix", "run", "sentences"),
    [
        (1.3, 1.31, BUSY, ["Fastest: not clear. suffix leads", "over ngram is not clear", "busy", "would settle it"]),
        (0.7, 0.8, {}, ["Fastest: plain decoding. Next comes suffix, at 0.80×"]),
        (0.7, 1.01, {}, ["Fastest: not clear. The best drafter, suffix, runs at 1.01×", "would settle it"]),
        (1.3, 2, {"fidelity": "lossy"}, ["Lossless: no (suffix).", "Not ranked: suffix [lossy]", "Fastest: ngram"]),
        (1.3, 2, {"config": {"engine": {"batch_size": 8}}}, ["Highest speed-up: suffix"]),
        (1.3, 2, {"config": {"eval": {"arrival_rate": 2}}}, ["requests to arrive: suffix", "Fastest: ngram"]),
        (1.3, 2, {"check": GAP}, ["Lossless: yes (both runs). Fastest: suffix, at 2.00×"]),
        (1.3, 2, {"check": GAP, "divergences": [TIE]}, ["Not ranked: suffix [partly shown]", "Fastest: ngram"]),
    ],
)
def test_the_answer(tmp_path, printed, ngram, suffix, run, sentences):
    timed(tmp_path / "0", "NGram", ngram)
    timed(tmp_path / "1", "SuffixDecoding", suffix, shift=1, **run)
    text = printed(tmp_path)
    assert [sentence for sentence in sentences if sentence not in text] == []


@pytest.mark.parametrize(
    "run",
    [
        {"rows": [row(0, [2], error="NaN"), *PROMPTS[1:]]},
        {"rows": [row(number, [1], proposed_per_step=[0]) for number in range(6)]},
        {"config": {"eval": {"arrival_rate": 2}}},
    ],
)
def test_a_speedup_that_a_run_gives_no_verdict_on_wins_nowhere(tmp_path, printed, run):
    timed(tmp_path / "0", "NGram", 1.5, **run), timed(tmp_path / "1", "MTP", 1.2, **run)
    comparison, table = compare([tmp_path]), pivot([tmp_path])
    assert faster(comparison.entries[0].run.results).tone == "unsure"
    assert "Fastest: cannot tell" in printed(tmp_path) and "Fastest: cannot tell" in printed(tmp_path, "--rows=drafter")
    assert not any(table.is_best(line, "speedup", "all") for line in table.lines)
    for axes in (plot(comparison).axes[0], Report(tmp_path / "0").figures()["speedup"].axes[0]):
        assert {to_hex(bar.get_facecolor()) for bar in axes.patches} == {TONES["unclear"]}


def test_pooled_runs_get_the_worst_of_their_answers(tmp_path, printed):
    for seed, divergences in enumerate([[], [TIE]]):
        timed(tmp_path / str(seed), "NGram", 1.5, config={"sampling": {"seed": seed}}, divergences=divergences)
    assert "Lossless: yes, up to rounding (both runs)." in printed(tmp_path, "--mean-over=sampling.seed")
    assert "Lossless: yes (ngram for seed 0)." in printed(tmp_path, "--within=sampling.seed")


def test_a_bound_is_not_rounded_to_one(tmp_path, printed):
    write_run(tmp_path, metrics={"speedup": 1.1}, intervals={"speedup": [1.0003, 1.2]})
    assert "(95% interval 1.0003 to 1.2000)" in printed(tmp_path)


def test_the_most_tokens_per_second_are_not_called_the_fastest(tmp_path, printed):
    write_run(tmp_path / "0", metrics={"tokens_per_second": 10.0})
    write_run(tmp_path / "1", metrics={"tokens_per_second": 20.0}, fidelity="lossy", config={"drafter": USER})
    text = printed(tmp_path, "--by=tokens_per_second")
    assert "[lossy], though it reaches 20.0 tokens/s. Most tokens/s: ngram, at 10.0" in text


@pytest.mark.parametrize(("speedup", "bold"), [(0.9, []), (1.1, ["1.10"])])
def test_a_method_that_loses_to_plain_decoding_is_not_bold(tmp_path, speedup, bold):
    timed(tmp_path / "0", "NGram", 0.7), timed(tmp_path / "1", "MTP", speedup)
    assert re.findall(r"mathbf\{(.*?)\}", paper.as_latex(pivot([tmp_path], figures=["speedup"]))) == bold


def test_a_greek_label_becomes_commands_that_pdflatex_knows(tmp_path):
    timed(tmp_path, "NGram", 1.2)
    assert r"$\tau$ $\le$ 4, $\Delta$" in paper.as_latex(pivot([tmp_path], labels=["ngram=τ ≤ 4, Δ"]))


def test_a_lead_must_be_clear_over_every_rival(tmp_path, printed):
    timed(tmp_path / "0", "NGram", 1.9), timed(tmp_path / "1", "MTP", 1.5, shift=1)
    assert "Its lead over mtp is clear" in printed(tmp_path)
    erratic = list(zip([0.4, 2.6, 0.5, 2.4, 0.3, 2.2], PLAIN_SECONDS, strict=True))
    write_run(tmp_path / "2", seconds=erratic, config={"drafter": {"_target_": "specloop.Eagle3"}})
    assert "Its lead over eagle3 is not clear" in printed(tmp_path)


@pytest.mark.parametrize("options", [[], ["--by=acceptance_length"], ["--columns=category"], ["--within=note"]])
def test_long_names_fit_and_are_whole(tmp_path, printed, options):
    metric, folder, value = "a_metric_" * 7, "日本語のフォルダ" * 6, "checkpoints/" * 12
    for number in range(2):
        rows = [row(n, each, category=f"category_{n}" * 2, scores={metric: n / 9}) for n, each in enumerate(PROMPTS)]
        scores = {metric: 0.3, f"{metric}_difference": -0.1}
        run = {"rows": rows, "metrics": scores, "fidelity": "lossy", "config": {"note": f"{value}{number}"}}
        timed(tmp_path / f"{folder}{number}", USER, 1.2 + number, **run)
    text = printed(tmp_path, *options)
    assert "…" not in text and f"{value}1" in text.replace(" ", "")


def test_any_table_fits_and_loses_no_character():
    rng = random.Random(0)
    for _ in range(60):
        width = rng.randint(2, 6)
        rows = [["".join(rng.choices(pool, k=rng.choice([1, 9, 30, 120]))) for pool in ["n 名", *["abc界 "] * width]]]
        rows *= 3
        text = fitted.table(rows)
        assert max(map(cell_len, text.splitlines())) <= 80
        assert all(text.count(letter) == "".join(rows[0]).count(letter) * 3 for letter in "abc界")


def test_columns_by_turn_and_context_length(tmp_path):
    rows = [each for n in range(6) for each in (row(n, [1, 1]), row(n, [4, 2], turn=1, prompt_ids=[n] * 40))]
    counts = {"turns": 6, "new_tokens": 42, "steps": 12, "emitted": 36, "proposed": 36, "accepted": 24}
    for seed, speed in enumerate([42.0, 14.0]):  # 1 s and 3 s, against 3 s each
        speeds = {"tokens_per_second": speed, "baseline_tokens_per_second": 14.0, "speedup": speed / 14}
        second = {**speeds, "counts": {**counts, "baseline_steps": 36}}
        write_run(tmp_path / str(seed), rows, config={"sampling": {"seed": seed}}, by_turn={"2": second})
    for kind, headings in (("turn", ["turn 1", "turn 2"]), ("context_length", ["1-31 tokens", "32-63 tokens"])):
        (line,) = pivot([tmp_path], columns=kind, mean_over=["sampling.seed"]).lines
        lengths = {column: cell.value for column, cell in line.cells["acceptance_length"].items()}
        assert lengths == dict(zip([*headings, "all"], [1, 3, 2], strict=True))
    (line,) = pivot([tmp_path], columns="turn", mean_over=["sampling.seed"]).lines
    assert [cell.value for cell in line.cells["speedup"].values()] == [None, pytest.approx(6 / 4), None]


def test_a_loss_points_the_other_way_and_no_interval_is_clipped(tmp_path):
    timed(tmp_path / "0", "NGram", 1.5), timed(tmp_path / "1", "MTP", 0.5)
    vague = {"seconds": [(9.0, 2.0), (0.1, 2.0)] * 3, "intervals": {"speedup": [0.01, 90.0]}}
    write_run(tmp_path / "2", config={"drafter": USER}, **vague)
    axes = plot(compare([tmp_path])).axes[0]
    gain, loss, *_ = axes.patches
    assert gain.get_x() == loss.get_x() == 1 and gain.get_width() > 0 > loss.get_width()
    assert gain.get_facecolor() != loss.get_facecolor()
    assert axes.get_xlim()[0] < 0.01 and axes.get_xlim()[1] > 90

    table = pivot([tmp_path], figures=["speedup"])
    (axes,) = plot_pivot(table).axes
    bounds = [bound for line in table.lines for bound in line.cells["speedup"]["all"]]
    assert axes.get_ylim()[0] < min(bounds) and axes.get_ylim()[1] > max(bounds)
    assert [bar.get_height() > 0 for bar in axes.patches] == [line.name == "ngram" for line in table.lines]
