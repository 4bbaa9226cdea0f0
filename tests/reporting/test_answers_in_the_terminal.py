"""Every kind of run ends with its two answers, within 80 columns."""

import json
import re

import pytest

from specloop.reporting.terminal import print_results
from tests.reporting.folders import row, write_run

LONG_NAME = "an-organisation-with-a-long-name/A-Model-With-A-Long-Name-235B-A22B-Instruct"
TIE = dict(id=0, turn=0, position=1, token=1, baseline_token=2, margin=0.1, tolerance=0.8, kind="near_tie")
BUSY = dict(seconds=9.0, others=0.02, stolen=0.2, throttled=0.0)
QUIET = dict(seconds=9.0, others=0.01, stolen=0.0, throttled=0.0)
BUNDLED = {"data": {"path": None, "limit": 6}}


def timed(speedup, interval, **metrics):
    return {"metrics": {"speedup": speedup, **metrics}, "intervals": {"speedup": interval}}


def phases(**speculative):
    results = {"speculative": speculative, "baseline": {"prompt": 1.0, "total": 9.0}}
    return {"results": {"seconds": results}}


@pytest.fixture
def printed(tmp_path, capsys):
    def run(results=(), **options):
        write_run(tmp_path, environment={"target": LONG_NAME, "dtype": "bfloat16"}, **options)
        print_results(json.loads((tmp_path / "results.json").read_text()) | dict(results))
        text = capsys.readouterr().out
        assert LONG_NAME in text and max(map(len, text.splitlines())) <= 80 and "…" not in text
        assert re.search(r"\nLossless: .*(\n {10}\S.*)*\nFaster: .*(\n {8}\S.*)*\n\Z", text)
        return " ".join(text.split())

    return run


@pytest.mark.parametrize(
    ("run", "said"),
    [
        ({}, "Lossless: yes. All 6 outputs equal plain decoding's. Faster: not measured."),
        ({"fidelity": "lossy"}, "Lossless: no. This verifier changes the output."),
        ({"fidelity": "unproven"}, "Lossless: unproven."),
        ({"fidelity": "lossless"}, "Lossless: by design."),
        ({"divergences": [TIE]}, "and 1 differs after a near-tie."),
        ({"divergences": [TIE | dict(id=n, kind="fault") for n in range(5)]}, "2 more faults. Lossless: no. 5 of 6"),
        ({"rows": [row(0, [], error="NaN")]}, "Lossless: not shown. 1 of 1 turns ended with an error."),
        ({"mode": "replay"}, "use eval.mode=live. A step emits 1.83 tokens."),
        ({"config": {"eval": {"baseline": "cached"}}}, "use eval.baseline=timed"),
        ({"findings": [dict(code="a", message="Off.", invalidates="speeds")]}, "No speed-up is given. Off."),
        ({"findings": [dict(code="a", message=f"{n}.") for n in range(9)]}, "Note: 2. Note: results.json has 6 more"),
        (timed(1.0, [0.9, 1.1]) | {"config": {"eval": {"arrival_rate": 2}}}, "Compare the latencies."),
        (timed(1.0, [0.9, 1.1]) | {"rows": [row(0, [1], proposed_per_step=[0])]}, "Faster: nothing drafted."),
        (timed(1.5, None), "Faster: cannot tell. 1.50× plain decoding's speed, but there is no interval"),
        (timed(1.31, [1.2, 1.44]), "Faster: yes, 1.31× (95% interval 1.20 to 1.44), at 1.83 tokens per step."),
        (timed(1.1, [1.002, 1.2]), "(95% interval 1.002 to 1.200)"),
        (
            timed(0.6, [0.5, 0.7], decode_speedup=0.5) | phases(prompt=1.0, draft=8.0, total=17.0),
            "1.83 tokens per step. A step costs as much as 3.67 plain steps, and drafting takes 50% of it.",
        ),
        (
            timed(0.9, [0.8, 0.95], decode_speedup=2.0) | phases(prompt=6.0, total=10.0),
            "Without prefill the speed-up is 2.00×, but prefill takes 6.00 s against plain decoding's 1.00 s.",
        ),
        (timed(1.2, [0.9, 1.6]), "The machine's load was not measured."),
        (timed(1.2, [0.9, 1.6]) | {"machine_load": BUSY}, "up to 22% of its CPU time, most of it to the hypervisor"),
        (
            timed(1.2, [0.9, 1.6]) | {"machine_load": QUIET, "config": BUNDLED},
            "The machine was not busy. If 1.20× holds, about 20 prompts would settle it: set data.limit=20.",
        ),
        (timed(1.05, [0.8, 1.4]) | {"config": BUNDLED}, "The 60 bundled prompts are too few: set data.path"),
        (
            timed(1.2, [0.9, 1.6]) | {"config": {"data": {"path": None, "categories": ["code"]}}},
            "The 10 bundled prompts are too few",
        ),
        (timed(1.2, [0.9, 1.6]) | {"config": {"data": {"path": "a", "limit": 6}}}, "data.limit=20, if your data has"),
        (timed(1.2, [0.9, 1.6]) | {"config": {"data": {"path": "a", "limit": None}}}, "add prompts"),
        (timed(1.001, [0.9, 1.1]), "even 2,000 prompts would not settle it"),
    ],
)
def test_a_run_ends_with_its_answers(printed, run, said):
    assert said in printed(**run)


def test_a_long_metrics_name_is_folded_and_not_cut(printed):
    name = "my_" + "very_" * 14 + "long_metric"
    text = printed(metrics={name: 0.5, f"baseline_{name}": 0.25, f"{name}_difference": 0.25})
    assert "0.500 0.250" in text and "long_metric" in text
