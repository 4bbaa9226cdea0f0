"""An engine's settings are checked once and stay as they were; a variant goes through the same checks."""

import dataclasses
import gc
import weakref

import pytest

from specloop import Engine, NGram
from specloop.errors import SpecloopError
from tests.models import tiny_target


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 0}, "engine.batch_size"),
        ({"max_length": 1}, "engine.max_length"),
        ({"backend": "cuda"}, "engine.backend"),
        ({"graphs": True}, "needs a CUDA device"),
        ({"overlap": "yes"}, "engine.overlap"),
        ({"verifier": "match"}, "verifier"),
        ({"drafter": NGram}, "drafter"),
        ({"tree": 3}, "tree"),
        ({"batchsize": 2}, "no setting 'batchsize'"),
    ],
)
def test_a_variant_is_checked_like_any_engine(change, message):
    with pytest.raises(SpecloopError, match=message):
        Engine(tiny_target()).variant(**change)


def test_a_variant_wraps_a_function_as_the_constructor_does():
    plain = Engine(tiny_target(), batch_size=2)
    drafted = plain.variant(drafter=lambda history, max_tokens: history[-max_tokens:])
    assert drafted.config == plain.config
    first, second = (engine.generate([[1, 2, 1, 2]], max_new_tokens=6)[0] for engine in (plain, drafted))
    assert first.token_ids == second.token_ids and sum(second.proposed_per_step) > 0


def test_no_setting_or_part_can_be_assigned():
    engine = Engine(tiny_target())
    with pytest.raises(SpecloopError, match=r"variant\(batch_size=4\)"):
        engine.batch_size = 4
    with pytest.raises(dataclasses.FrozenInstanceError):
        engine.config.batch_size = 4
    with pytest.raises(AttributeError):
        engine.drafter = NGram()


def test_an_engine_dropped_in_mid_request_frees_its_buffers_at_once():
    engine = Engine(tiny_target(), drafter=NGram())
    gc.disable()
    try:
        engine.add_request([1, 2, 3])
        engine.step()
        sequences = weakref.ref(engine._runner.sequences)
        del engine
        assert sequences() is None
    finally:
        gc.enable()
