import json
import random
from pathlib import Path

import pytest

from specloop import (
    AcceptanceGate,
    Adaptive,
    Chain,
    DepthSchedule,
    DraftModel,
    DynamicTree,
    Engine,
    Policy,
    Sampling,
    SpecloopError,
    StaticTree,
    StepReport,
)
from specloop.engine.policies import concurrency_allows
from tests.engine.parts import DRAFTERS, Scripted, drafts_by_position, prompts, target
from tests.models import tokens_of

SAMPLED = Sampling(temperature=1.5, seed=2)
CASES = Path(__file__).parents[3] / "shared" / "cases" / "gate.json"


@pytest.mark.parametrize("mode", ["trimmed", "padded and overlapped"])
@pytest.mark.parametrize("name", ["draft_model", "eagle3", "mtp", "dflash"])
def test_a_drafter_resumes_with_the_drafts_of_a_fresh_prompt_pass(name, mode):
    """The pause is longer than two of a head's backlogs, and the second request joins during it."""
    drafter, tree = DRAFTERS[name](), StaticTree(depth=3)
    policy = Scripted([3, 3, *[0] * 70, 3, 0, 3, *[0] * 99])
    engine = Engine(target(), drafter=drafter, tree=tree, policy=policy, batch_size=2, max_num_tokens=12)
    if mode != "trimmed":
        engine = engine.variant(static=True, overlap=True)
    outputs = engine.generate(prompts([3, 60]), max_new_tokens=96, trace=True)
    fresh, compared = Engine(target(), drafter=drafter, tree=tree), 0
    for output in outputs:
        for position, draft in drafts_by_position(output).items():
            text = output.prompt_ids + output.token_ids[: position - 1]
            assert drafts_by_position(fresh.generate([text], max_new_tokens=5, trace=True)[0])[1] == draft
            compared += 1
    assert compared == 6


@pytest.mark.parametrize(
    "options",
    [
        dict(max_concurrency=1),
        dict(policy=DepthSchedule({1: 4, 2: 1})),
        dict(policy=AcceptanceGate(threshold=0.9, window=2, retry_after=3)),
        dict(policy=Adaptive()),
    ],
    ids=["max_concurrency", "schedule", "gate", "adaptive"],
)
def test_a_policy_changes_the_drafts_and_not_the_tokens(options):
    engine = Engine(target(), drafter=DRAFTERS["eagle3"](), batch_size=3, overlap=True, **options)
    requests = [
        engine.make_requests([p], max_new_tokens=n, sampling=SAMPLED)[0]
        for p, n in zip(prompts([2, 3, 4]), [4, 9, 24], strict=True)
    ]
    outputs = engine.run(requests).outputs
    assert tokens_of(outputs) == tokens_of(Engine(target()).run(requests).outputs)
    assert min(proposed := outputs[2].proposed_per_step[:-1]) == 0 < max(proposed)


def test_reports_hold_the_steps_counts():
    policy = Scripted([2, 0])
    engine = Engine(target(), drafter=DraftModel(target()), policy=policy, batch_size=2)
    engine.generate(prompts([2, 3]), max_new_tokens=5)
    assert [(report.shape and report.shape.depth, *report[1:5]) for report in policy.reports] == [
        (2, 2, 6, 4, 4),
        (None, 2, 2, 0, 0),
    ]


@pytest.mark.parametrize(
    ("limit", "requests", "batch_size", "max_num_tokens", "expected"),
    [(None, 0, 8, 0, True), (2, 2, 8, 99, True), (2, 3, 8, 99, False), (2, 9, 2, 99, True), (2, 9, 8, 14, True),
     (2, 9, 8, 15, False), (2, 1, 8, 4, False), (2, 0, 8, 99, False), (0, 1, 8, 99, False)],
)  # fmt: skip
def test_the_concurrency_gate(limit, requests, batch_size, max_num_tokens, expected):
    load = dict(requests=requests, batch_size=batch_size, max_num_tokens=max_num_tokens, nodes=5)
    assert concurrency_allows(limit, **load) is expected


@pytest.mark.skipif(not CASES.exists(), reason="the known answers are kept outside the project")
def test_the_concurrency_gate_on_known_answers():
    for case in json.loads(CASES.read_text())["cases"]:
        load = dict(requests=case["num_requests"], batch_size=case["max_batch_size"], nodes=1 + case["max_draft_len"])
        assert (
            concurrency_allows(case["max_concurrency"], max_num_tokens=case["max_num_tokens"], **load)
            is case["speculate"]
        )


def test_a_schedules_keys_are_inclusive_upper_bounds():
    policy = DepthSchedule([[32, 1], [4, 4], [8, 2]])
    policy.attach(Chain(depth=4))
    assert [getattr(policy.choose(size), "depth", 0) for size in (1, 4, 5, 8, 9, 32, 33)] == [4, 4, 2, 2, 1, 1, 0]


@pytest.mark.parametrize(("retry_after", "expected"), [(2, "1111100110"), (0, "1111100000")])
def test_the_acceptance_gate_closes_strictly_below_its_threshold_and_reopens(retry_after, expected):
    policy, steps = AcceptanceGate(threshold=0.25, window=2, retry_after=retry_after), ""
    policy.attach(Chain(depth=4))
    for accepted, proposed in [(1, 4), (1, 4), (0, 0), (1, 4), (0, 4), *[(0, 4)] * 5]:
        shape = policy.choose(1)
        steps += "1" if shape else "0"
        policy.observe(StepReport(shape, 1, accepted + 1, accepted, proposed if shape else 0, 1.0))
    assert steps == expected


@pytest.mark.parametrize(("acceptance", "node_cost"), [(0, 0.3), (0, 0.05), (0.3, 0.15), (0.6, 0.15), (0.85, 0.03)])
def test_adaptive_comes_near_the_best_depth_of_a_simulated_drafter(acceptance, node_cost):
    best = max(sum(acceptance**k for k in range(depth + 1)) / (1 + node_cost * depth) for depth in range(8))
    for seed in range(5):
        rng, policy, tokens, seconds = random.Random(seed), Adaptive(), 0, 0.0
        policy.attach(Chain(depth=7))
        for _ in range(2000):
            shape = policy.choose(1)
            depth = shape.depth if shape else 0
            accepted = next((k for k in range(depth) if rng.random() >= acceptance), depth)
            cost = (1 + node_cost * depth) * rng.uniform(0.8, 1.2)
            policy.observe(StepReport(shape, 1, accepted + 1, accepted, depth, cost))
            tokens, seconds = tokens + accepted + 1, seconds + cost
        assert tokens / seconds > 0.95 * best


def test_adaptive_seldom_makes_a_drafter_catch_up_when_drafting_and_not_are_level():
    rng, policy, drafted = random.Random(0), Adaptive(), ""
    policy.attach(Chain(depth=1))
    for _ in range(1000):
        shape = policy.choose(1)
        accepted = int(shape is not None and rng.random() < 0.3)
        policy.observe(StepReport(shape, 1, accepted + 1, accepted, int(shape is not None), 1.3 if shape else 1.0))
        drafted += "1" if shape else "0"
    pauses = [len(pause) for pause in drafted.rstrip("0").split("1") if pause]
    assert len(pauses) > 2 and min(pauses[1:]) >= 16


@pytest.mark.parametrize("shape", [Chain(depth=5), StaticTree(), DynamicTree(nodes=16, depth=4, top_k=3)], ids=repr)
def test_smaller_shapes_fit(shape):
    for nodes in range(2, shape.nodes + 1):
        assert shape.within(nodes=nodes).nodes == nodes and shape.within(nodes=nodes).fits_in(shape)
    for depth in range(1, shape.depth + 1):
        assert shape.within(depth=depth).depth == depth and shape.within(depth=depth).fits_in(shape)


def test_refusals():
    class Greedy(Policy):
        def choose(self, batch_size):
            return Chain(depth=9)

    with pytest.raises(SpecloopError, match=r"policy Greedy chose Chain\(depth=9\)"):
        Engine(target(), drafter=DRAFTERS["ngram"](), policy=Greedy()).generate(prompts())
    with pytest.raises(SpecloopError, match=r"goes to 5, but tree\.depth is 4"):
        Engine(target(), policy=DepthSchedule({2: 5}))
    with pytest.raises(SpecloopError, match="must pair batch sizes with depths"):
        DepthSchedule([4, 2])
    with pytest.raises(SpecloopError, match="got the class Adaptive"):
        Engine(target(), policy=Adaptive)


@pytest.mark.parametrize("stalled", [0, 1, 20])
def test_one_stall_does_not_bar_the_best_size(stalled):
    policy, tried = Adaptive(), 0
    policy.attach(Chain(depth=4))
    for _ in range(1000):
        shape = policy.choose(1)
        depth = shape.depth if shape else 0
        seconds = (1 + 0.05 * depth) * (100 if depth == 4 and tried == stalled else 1)
        policy.observe(StepReport(shape, 1, depth + 1, depth, depth, seconds))
        tried += depth == 4
    assert tried > 800
