import json
from dataclasses import replace

import pytest

from specloop.evaluation.rounds import Round
from specloop.reporting.files import RunFolder
from specloop.reporting.terminal import print_results, with_progress


def test_any_text_stays_on_its_line_and_the_files_are_strict_json(job, tmp_path):
    results, (turn, *_) = job(lossy=True)
    text = "a\u2028b\nc\x85\ud800é"
    odd = replace(turn, output=replace(turn.output, text=text), log_likelihood=-float("inf"))
    folder = RunFolder(tmp_path)
    folder.save_progress([odd])
    folder.save(results, [odd, odd])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["outputs.jsonl", "results.json"]
    rows = [
        json.loads(line, parse_constant=pytest.fail) for line in (tmp_path / "outputs.jsonl").read_text().splitlines()
    ]
    assert [(row["text"], row["log_likelihood_sum"]) for row in rows] == [(text, None)] * 2


def test_a_users_text_is_printed_as_text(job, capsys):
    print_results({**job()[0], "findings": [{"code": "mine", "message": "[red]a b\x1b"}]})
    printed = capsys.readouterr().out
    assert "[red]a" in printed and "b\\x1b" in printed and "ikelihood" not in printed


def test_the_title_names_a_quantised_targets_types(job, capsys):
    results = job()[0]
    print_results({**results, "environment": {**results["environment"], "quantization": "q4_0 with q8_0"}})
    assert ", q4_0 with q8_0: " in capsys.readouterr().out


def test_a_fault_is_shown_before_any_number_of_near_ties(job, capsys):
    tie = dict(id=7, turn=0, position=3, token=1, baseline_token=2, margin=1e-6, tolerance=1e-4, kind="near_tie")
    print_results({**job()[0], "divergences": [tie]})
    printed = capsys.readouterr().out
    assert "Lossless: yes, up to rounding." in printed and "Fault" not in printed
    print_results({**job()[0], "divergences": [tie] * 30 + [{**tie, "margin": 2.5, "kind": "fault"}]})
    printed = " ".join(capsys.readouterr().out.split())
    assert "new token 3: 1 for 2, margin 2.5" in printed and "Lossless: no. 1 of 6 outputs" in printed


def test_a_paced_run_shows_its_latencies_in_milliseconds(job, capsys):
    results = job()[0]
    metrics = results["metrics"] | {"time_per_token_median": 0.02, "baseline_time_per_token_median": 0.05}
    intervals = results["intervals"] | {"time_per_token_median": [0.0125, 0.03]}
    print_results(results | {"metrics": metrics, "intervals": intervals, "config": {"eval": {"arrival_rate": 2}}})
    assert "TPOT, median (ms) 20.0 12.5 to 30.0 50.0" in " ".join(capsys.readouterr().out.split())


def test_outside_a_command_a_log_gets_a_line_for_each_tenth(capsys):
    assert len(list(with_progress([Round([None])] * 20, 20))) == 20
    assert capsys.readouterr().err.splitlines() == [f"Decoded {done} of 20 turns" for done in range(2, 21, 2)]
