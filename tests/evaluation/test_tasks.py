"""Task metrics, loops, and the intervals that come with them."""

import numpy as np
import pytest
from scipy.stats import binomtest

from specloop import SpecloopError
from specloop.data import Prompt, load_prompts
from specloop.evaluation.intervals import discordance_interval, proportion_interval, quantile_interval
from specloop.evaluation.metrics import is_loop
from specloop.evaluation.tasks import load_metrics


@pytest.mark.parametrize(
    ("name", "reference", "right", "wrong"),
    [
        ("final_number", "6*3=18\n#### 18", ["So $18.", "18.00 eggs", "#### 18, for 2", "20-18"], ["-18", "180", ""]),
        ("final_number", "1,200", ["1200", r"\boxed{1,200} of 7", "It is $1,200."], ["1,2000", "1.2", "1200 or 3"]),
        ("final_number", "-0.5", ["= \u22120.5", "x is -.5"], ["0.5"]),
        ("final_number", "3/4", [r"\boxed{\frac{3}{4}}", "0.75", "#### Step 2\nSo 3/4"], ["It is 1/4", "4", "3/0"]),
        ("final_number", "-1000", [r"\boxed{-1{,}000}", r"-\$1,\!000", "#### 2. Check\n-1000"], ["1000"]),
        ("choice", "B", ["Answer: I think (B)", "I choose B.", "The answer is B. Answer A is wrong", "Option: B"], []),
        ("exact_match", "New York", [" new  york.\n", '"New York"'], ["York", "in New York"]),
        ("exact_match", "-1", ["-1."], ["1"]),
        ("choice", "B", ["B", "(B) two", "B. Two", "A cat? The answer is **B**"], ["A", "Because", "B? Answer: C"]),
    ],
)
def test_built_in_metrics(name, reference, right, wrong):
    prompt = Prompt(0, "all", ("?",), reference=reference)
    metric = load_metrics([name], [prompt])[name]
    scores = {text: bool(metric.judge(prompt, text)) for text in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def test_references_are_read_and_a_missing_one_is_refused(tmp_path):
    rows = '{"question": "a", "answer": 0}', '{"turns": ["a", "b"], "reference": ["1", "2"]}', '{"prompt": "c"}'
    (path := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    assert [prompt.reference for prompt in load_prompts(path)] == ["0", "2", None]
    with pytest.raises(SpecloopError, match=r"rows.jsonl:3: .* has none"):
        load_metrics(["final_number"], load_prompts(path))
    with pytest.raises(SpecloopError, match="exact_match"):
        load_metrics(["accuracy"], [])

    def steps(prompt, text): ...

    with pytest.raises(SpecloopError, match="rename"):
        load_metrics([steps], [])


def test_loops():
    start = list(range(100, 120))
    assert all(is_loop(start + tail) for tail in ([7] * 24, [1, 2, 3] * 8 + [1], list(range(30)) * 3))
    assert not any(is_loop(start + tail) for tail in ([], [7] * 23, [7] * 40 + [8], list(range(30)) * 2))


def test_wilson():
    for hits in (0, 7, 20):
        assert proportion_interval(hits, 20) == pytest.approx(
            binomtest(hits, 20).proportion_ci(method="wilson"), abs=1e-6
        )


@pytest.mark.parametrize("count", [20, 100])
@pytest.mark.parametrize("shares", [(0.01, 0.03), (0.1, 0.2)])
def test_a_paired_difference_is_covered(count, shares):
    draws = np.random.default_rng(0).multinomial(count, [*shares, 1 - sum(shares)], 2000)
    low, high = np.array([discordance_interval(gained, lost, count) for gained, lost, _ in draws]).T
    assert ((low <= shares[0] - shares[1]) & (shares[0] - shares[1] <= high)).mean() >= 0.94
    assert (high - low).mean() < 2.5 / count**0.5


@pytest.mark.parametrize("count", [6, 18, 100])
def test_a_median_is_covered(count):
    samples = np.random.default_rng(0).lognormal(size=(2000, count))
    low, high = np.array([quantile_interval(sample.tolist(), 0.5) for sample in samples]).T
    assert 0.94 <= ((low <= 1) & (high >= 1)).mean() <= 0.985
    assert quantile_interval(samples[0, :5].tolist(), 0.5) is quantile_interval(samples[0].tolist(), 0.99) is None
