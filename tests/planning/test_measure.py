"""Measuring costs, on a clock that only the forward passes move."""

from itertools import count

import numpy as np
import pytest

from specloop import Chain, DraftModel, DynamicTree, Eagle3, Engine, NGram, SpecloopError, Target
from specloop.planning import measure_costs
from specloop.planning.timing import medians_in_turns
from tests.models import static, tiny_model


def test_medians_survive_drift_and_a_stall():
    clock, calls = [0.0], count()

    def job(seconds):
        def run():
            call = next(calls)
            clock[0] += seconds * [50, 1, 2, 1, 0.5, 3][call // 3] + 100 * (call == 7)

        return run

    medians, noise = medians_in_turns({seconds: job(seconds) for seconds in (1, 2, 5)}, 5, lambda: clock[0])
    assert medians == pytest.approx({1: 1, 2: 2, 5: 5})
    assert noise > 0.2


@pytest.mark.parametrize("padded", [False, True])
def test_invented_prices_are_recovered(padded, monkeypatch):
    target, draft, clock, contexts = Target(tiny_model()), Target(tiny_model(seed=1)), [0.0], []

    def charge(model, each_pass, each_token, each_empty):
        forward = model.forward

        def charged(cache, blocks, taps=()):
            for block in blocks:
                live = int((block.tokens >= 0).sum())
                clock[0] += each_token * live + each_empty * (block.tokens.numel() - live)
                if block.scored is None and model is target:
                    contexts.append(int(block.starts[0]))
            clock[0] += each_pass
            return forward(cache, blocks, taps)

        monkeypatch.setattr(model, "forward", charged)

    charge(target, 20, 3, 0.25)
    charge(draft, 2, 0.5, 0)
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    engine = Engine(target, drafter=DraftModel(draft), tree=DynamicTree())
    costs = measure_costs(static(engine) if padded else engine, batch_sizes=[2], nodes=3, context=100, repeats=1)

    assert (costs.batch_sizes, costs.nodes, costs.contexts, costs.padded) == ([1, 2], [1, 2, 4], [64, 128], padded)
    assert 55 < min(contexts) < 64 and 100 < max(contexts) < 128
    for index, rows in enumerate(costs.batch_sizes):
        assert costs.plain[index] == [20 + 3 * rows] * 2
        assert costs.target[index] == [[20 + 3 * rows * nodes for nodes in costs.nodes]] * 2
        assert costs.empty[index] == [0 if padded else 0.25] * 2
        np.testing.assert_allclose(costs.draft[index], [[2 + 0.5 * rows] * 2 + [0.5 * rows, 0]] * 2)
    assert [drafter for _, drafter in costs.prompt] == [2 + 0.5 * length for length in costs.prompt_lengths]
    assert [model for model, _ in costs.prompt] == [20 + 3 * length for length in costs.prompt_lengths]


@pytest.mark.slow
@pytest.mark.simulated_gpu
def test_steps_are_timed_inside_their_graphs(monkeypatch):
    engine = Engine(Target(tiny_model().cuda()), drafter=Eagle3(load_format="dummy"), tree=DynamicTree())
    forward, passes, counts = engine.target.forward, [], []
    monkeypatch.setattr(engine.target, "forward", lambda *a, **k: passes.append(1) or forward(*a, **k))
    for repeats in (1, 2):
        passes.clear()
        measure_costs(engine, batch_sizes=[1], nodes=2, context=100, repeats=repeats)
        counts.append(len(passes))
    assert counts[0] == counts[1]  # a replayed graph runs no Python


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(context=129), "a context of 128"),
        (dict(context=9, repeats=99), "too short"),
        (dict(batch_sizes=4), "list"),
    ],
)
def test_refusals(options, message):
    target = Target(tiny_model(eos_token_id=3))
    with pytest.raises(SpecloopError, match=message):
        measure_costs(Engine(target, drafter=NGram(), tree=Chain(2)), **options)
    assert target.eos_ids == (3,)


def test_a_batch_that_memory_does_not_hold_is_not_timed_in_part(monkeypatch):
    target = Target(tiny_model())
    monkeypatch.setattr("specloop.engine.budget.free_memory", lambda device: 200 * target.kv_bytes_per_token)
    with pytest.raises(SpecloopError, match="memory does not hold the whole batch"):
        measure_costs(Engine(target, drafter=NGram()), batch_sizes=[4], nodes=2, context=100, repeats=1)
