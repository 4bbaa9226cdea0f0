import csv
import io
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from specloop.compare import tables
from specloop.compare.__main__ import main
from specloop.compare.comparison import compare
from tests.reporting.folders import MARKUP, PROMPTS, row, write_run

SECONDS = [(1.0, 2.0), (1.1, 1.5), (0.9, 2.2), (1.3, 1.9), (0.7, 1.2), (1.2, 2.5)]
LONGER = [[4, 2], [2], [4, 4], [4, 2], [4], [4, 3]]  # the same tokens as PROMPTS, in fewer steps


def compared(*folders, **options):
    return compare([str(folder) for folder in folders], **options)


def depth(value):
    return {"tree": {"_target_": "specloop.Chain", "depth": value}}


def test_a_sweep_without_torch(tmp_path):
    sweep = tmp_path / "sweep"
    write_run(sweep / "2", config={"logger": {"name": "ignored"}})
    write_run(sweep / "10", LONGER, config=depth(8), metrics={"acceptance_rate": 0.01})
    (write_run(sweep / "3") / "results.json").write_text("{")
    (sweep / "4" / ".hydra").mkdir(parents=True)
    (sweep / "4" / ".hydra" / "overrides.yaml").write_text("- tree.depth=0\n")
    command = [sys.executable, "-X", "importtime", "-m", "specloop.compare", sweep, "--out", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"torch", "pandas", "hydra"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    unwrapped = "".join(done.stderr.split())
    assert f"{sweep / '3' / 'results.json'}isdamaged" in unwrapped
    assert f"{sweep / '4'}(tree.depth=0)failedorhasnotfinished" in unwrapped
    assert "Highest acceptance length: ngram tree.depth=8, at 3.30" in done.stdout
    assert done.stderr.index("Reading the runs") < done.stderr.index("numpy")  # -X importtime names each import
    best, reference = csv.DictReader(io.StringIO((tmp_path / "out" / "comparison.csv").read_text()))
    assert (best["run"], best["tree.depth"], reference["run"], reference["reference"]) == ("10", "8", "2", "True")
    assert float(best["length_difference"]) == pytest.approx(33 / 10 - 33 / 18)
    assert 0 < float(best["length_difference_low"]) < float(best["length_difference_high"])
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".csv", ".md", ".tex", ".png", ".pdf"}


def test_a_run_compared_with_itself(tmp_path, capsys):
    main([str(write_run(tmp_path, seconds=SECONDS))] * 2 + ["--reference", str(tmp_path)])
    printed = capsys.readouterr()
    assert (printed.out.count(" same"), printed.out.count("*"), printed.err) == (1, 0, "Reading the runs\n")


def test_prompts_pair_by_their_tokens_with_all_their_turns(tmp_path):
    def conversation(number, id):
        return [row(number, PROMPTS[number], id=id), row(9, LONGER[number], id=id, turn=1)]

    write_run(tmp_path / "a", [each for number in range(6) for each in conversation(number, number)])
    write_run(tmp_path / "b", [each for number in range(6) for each in conversation(5 - number, number)])
    comparison = compared(tmp_path)
    assert (comparison.entries[1].figures["length_difference"], comparison.warnings) == ((0, 0, 0), [])


def test_a_slower_machine_cancels_through_the_baseline(tmp_path):
    write_run(tmp_path / "a", seconds=SECONDS)
    write_run(tmp_path / "b", seconds=[(3 * ours, 3 * plain) for ours, plain in SECONDS])
    write_run(tmp_path / "c", seconds=[(2 * ours, 3 * plain) for ours, plain in SECONDS])
    write_run(tmp_path / "d", seconds=SECONDS, config={"engine": {"batch_size": 2}})
    comparison = compared(tmp_path)
    ratios = {entry.name: entry.figures["speedup_ratio"] for entry in comparison.entries}
    assert (comparison.ranked_by, comparison.entries[0].name) == ("speedup", "c")
    assert (ratios["b"], ratios["c"].value) == ((1, 1, 1), pytest.approx(1.5))
    assert ratios["d"].low < 0.9 < 1.1 < ratios["d"].high  # other rounds, which cannot be paired


@pytest.mark.parametrize(
    ("run", "warning"),
    [
        ({"rows": PROMPTS[:5]}, "the 5 that they share"),
        ({"rows": [row(50, [1])]}, "no difference is given"),
        ({"rows": [*PROMPTS, row(5, [1], turn=1)]}, "other turns"),
        ({"environment": {"target": "large"}}, "environment.target large, not tiny"),
        ({"environment": {"quantization": "q4_0"}}, "(environment.quantization q4_0, not none), so the text differs"),
        ({"environment": {"kv_dtype": "float16"}}, "environment.kv_dtype float16, not unrounded"),
        ({"environment": {"device": "a GPU"}}, "another machine"),
        ({"config": {"sampling": {"temperature": 0.7}}}, "other sampling"),
        ({"config": {"sampling": {"temperature": 0.0, "seed": 5}}}, None),
        ({"config": {"data": {"max_new_tokens": 4}}}, "other limits"),
        ({"config": {"engine": {"batch_size": 4}}}, "another load"),
        ({"config": {"eval": {"arrival_rate": 2}}}, "another load"),
        ({"config": {"policy": {"_target_": "specloop.Adaptive"}}}, "another policy"),
        ({"environment": {"graphs": True}}, "environment.graphs true, not false"),
        ({"mode": "replay"}, "another mode"),
        ({"fidelity": "lossy"}, "a lossy verifier"),
        ({"fidelity": "unproven"}, "an unproven verifier"),
        ({"divergences": [{"id": 0, "turn": 0, "position": 1, "kind": "fault"}]}, "NOT LOSSLESS"),
        ({"rows": [row(0, [1], error="NaN"), *PROMPTS[1:]]}, "ended with an error"),
        ({"config": depth(5)}, None),
    ],
)
def test_warnings(tmp_path, run, warning):
    comparison = compared(write_run(tmp_path / "a", seconds=SECONDS), write_run(tmp_path / "b", **run))
    assert [found.startswith("Run b: ") and warning in found for found in comparison.warnings] == [True] * bool(warning)
    assert comparison.ranked_by == "acceptance_length"  # b has no speed


def test_only_settings_that_differ(tmp_path):
    write_run(tmp_path / "a", config={"drafter": {"_target_": "specloop.NGram", "longest": 4}})
    write_run(tmp_path / "b", config={"drafter": {"_target_": "specloop.Eagle3", "decay": 0.8}})
    write_run(tmp_path / "c", config={"drafter": {"_target_": "specloop.Eagle3", "decay": 0.8, "added": 1}})
    assert compared(tmp_path).settings == ["drafter", "drafter.added"]


def test_the_reference_by_name_or_folder(tmp_path):
    sweep, outside = tmp_path / "sweep", write_run(tmp_path / "outside")
    write_run(sweep / "0"), write_run(sweep / "1")
    for given, name, count in (("1", "1", 2), (sweep / "1", "1", 2), (outside, "outside", 3)):
        entries = compared(sweep, reference=str(given)).entries
        assert ([entry.name for entry in entries if entry.is_reference], len(entries)) == ([name], count)


def test_formulas_and_markup_stay_text(tmp_path):
    values = ["=1+1", " @SUM(A1)", "-x", MARKUP, r"[a](b) | *c* _d_ `e` &amp; \input{f} 5% #^~", "two\nlines"]
    for number, value in enumerate(values):
        write_run(tmp_path / f"+{number}", config={"=key": value})
    comparison = compared(tmp_path)

    header, *rows = csv.reader(io.StringIO(tables.as_csv(comparison)))
    assert (header[3], rows[0][0]) == ("'=key", "'+0")
    assert [each[3] for each in rows] == ["'=1+1", "' @SUM(A1)", "'-x", *values[3:5], r"two\nlines"]

    parsed = MarkdownIt().enable(["table", "strikethrough"]).parse(tables.as_markdown(comparison))
    cells = [token.children for token in parsed if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert set(values[3:5]) <= {cell[0].content for cell in cells}

    latex = tables.as_latex(comparison)
    assert r"{[}a{]}(b) \textbar{} {*}c{*} \_d\_ {`}e{`} \&amp; \textbackslash{}input\{f\} 5\% \#\textascii" in latex
    assert {line.count(" & ") for line in latex.splitlines() if line.endswith(r"\\")} == {2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere is not a folder"),
        (["empty"], "found no finished run"),
        (["runs", "newer"], "has format 2"),
        (["runs", "--reference", "7"], "or one of 0, 1"),
        (["runs", "--reference", "runs"], "holds 2"),
        (["runs", "--by", "speedup"], "no run has a measured speedup"),
        (["runs", "--out", "runs/0/results.json"], "cannot write"),
    ],
)
def test_refusals(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    write_run(tmp_path / "runs" / "0"), write_run(tmp_path / "runs" / "1"), write_run(tmp_path / "newer", format=2)
    with pytest.raises(SystemExit, match=message):
        main(arguments)
