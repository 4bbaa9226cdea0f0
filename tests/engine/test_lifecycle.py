import gc
import weakref

import pytest
import torch

from specloop import Chain, DraftModel, DynamicTree, Engine, NGram, Sampling, SpecloopError, Target
from specloop.target.state import StatePool
from tests.engine.parts import DRAFTERS, prompts, target
from tests.hybrids import hybrid_target


class Owned:
    def __init__(self, fails=None):
        self.calls, self.fails = [], fails

    def __getattr__(self, hook):
        def call():
            self.calls.append(hook)
            if hook == self.fails:
                raise OSError("broken")

        return call


class Owner(NGram):
    def __init__(self, engine, fails=False):
        super().__init__()
        self.engine, self.fails, self.ended = engine, fails, []

    def propose(self, sequences, budget):
        assert not self.fails
        return super().propose(sequences, budget)

    def end_request(self, sequences, row):
        self.ended.append(row)


def test_each_hook_fires_once_for_each_event_in_order():
    owned = Owned()
    with Engine(target(), drafter=Owner(owned)) as engine:
        before = engine.generate(prompts(), max_new_tokens=4)
        for event in (engine.wake, engine.sleep, engine.sleep):
            event()
        assert engine.generate(prompts(), max_new_tokens=4) == before
    engine.close()
    assert owned.calls == ["warm_up", "release_graphs", "sleep", "wake", "release_graphs", "close"]
    assert engine.startup_seconds["drafter"] > 0
    with pytest.raises(SpecloopError, match="closed"):
        engine.generate(prompts())


@pytest.mark.parametrize("fails", ["warm_up", "propose", "release_graphs"])
def test_it_is_closed_on_errors_too(fails):
    drafter = Owner(Owned(fails), fails=fails == "propose")
    with (
        pytest.raises(SpecloopError, match="drafter Owner raised"),
        Engine(target(), drafter=drafter, batch_size=2) as engine,
    ):
        engine.generate(prompts([2, 3]), max_new_tokens=4)
    assert drafter.engine.calls == ["warm_up", "release_graphs", "close"]
    assert sorted(drafter.ended) == ([] if fails == "warm_up" else [0, 1])


def test_it_is_closed_when_it_refuses_the_engine():
    owned = Owned()
    with pytest.raises(SpecloopError, match="tree=dynamic"):
        Engine(target(), drafter=Owner(owned), tree=DynamicTree())
    assert owned.calls == ["close"]


def test_the_owned_engine_may_be_one_of_ours():
    inner = Engine(target())
    with Engine(target(), drafter=Owner(inner)) as engine:
        engine.generate(prompts(), max_new_tokens=3)
    with pytest.raises(SpecloopError, match="closed"):
        inner.generate(prompts())


def test_the_owned_engine_may_be_a_module():
    drafter, closed = DRAFTERS["eagle3"](), []
    drafter.engine = type("Inner", (torch.nn.Module,), {"close": lambda self: closed.append(True)})()
    Engine(target(), drafter=drafter).close()
    assert closed == [True]


def test_a_drafter_may_bring_its_own_guided_decoder():
    tiny, asked = Target.from_pretrained("tiny", dtype="float64"), []
    call = dict(max_new_tokens=8, sampling=Sampling(regex="[a-c]{20}"))
    drafter = DraftModel(tiny)
    (masked,) = Engine(tiny, drafter=drafter).generate(["go"], **call)
    drafter.guided_decoder = lambda logits, tree, nodes, d2t=None: (asked.append(nodes), logits)[1]
    (unmasked,) = Engine(tiny, drafter=drafter).generate(["go"], **call)
    assert asked and unmasked.token_ids == masked.token_ids
    assert sum(unmasked.accepted_per_step) < sum(masked.accepted_per_step)


@pytest.mark.parametrize("kind", [*DRAFTERS, "hybrid", pytest.param("graphs", marks=pytest.mark.simulated_gpu)])
def test_state_is_freed_without_the_cycle_collector(kind):
    """Python collects by the count of objects, not by their size, so a cycle would pile up whole caches."""

    def pools():
        return sum(issubclass(type(each), StatePool) for each in gc.get_objects())

    model = hybrid_target() if kind == "hybrid" else target("cuda" if kind == "graphs" else "cpu")
    engine = Engine(model, drafter=DRAFTERS.get(kind, NGram)(), tree=Chain(3))
    engine.generate(prompts([3]), max_new_tokens=3)
    engine.release_graphs()
    gc.collect()
    gc.disable()
    try:
        before = pools()
        engine.generate(prompts([3]), max_new_tokens=3)
        engine.release_graphs()
        assert pools() == before
    finally:
        gc.enable()


def test_an_engine_is_freed_with_its_unfinished_stream():
    engine = Engine(target())
    stream, watched = engine.stream(prompts(), max_new_tokens=5), weakref.ref(engine)
    next(stream)
    del engine, stream
    assert watched() is None
