import pytest

from specloop import DraftModel, Engine, NGram, Sampling, SpecloopError, Target
from tests.engine.parts import DRAFTERS, prompts, target
from tests.models import static


@pytest.mark.parametrize("stop", [False, True])
def test_deltas_join_to_the_outputs(stop):
    tiny, text = Target.from_pretrained("tiny", dtype="float64"), ["one", "two three", "é"]
    engine, sampling = Engine(tiny, drafter=NGram(), batch_size=2), Sampling(temperature=1)
    if stop:
        whole = engine.generate(text, max_new_tokens=40, sampling=sampling)[0].text
        pair = next(whole[at : at + 2] for at in range(3, len(whole)) if whole[at : at + 2].isascii())
        sampling = Sampling(temperature=1, stop=pair)
    expected = engine.generate(text, max_new_tokens=40, sampling=sampling)
    deltas = list(engine.stream(text, max_new_tokens=40, sampling=sampling))
    assert expected[0].finish_reason == ("stop" if stop else "length")
    for index, output in enumerate(expected):
        mine = [delta for delta in deltas if delta.index == index]
        assert [token for delta in mine for token in delta.token_ids] == output.token_ids
        assert "".join(delta.text for delta in mine) == output.text
        assert [delta.output for delta in mine] == [None] * len(output.emitted_per_step) + [output]


@pytest.mark.parametrize("overlap", [False, True])
def test_cancelling_a_running_a_reading_and_a_waiting_request_leaves_the_others_alone(overlap):
    engine = static(Engine(target(), drafter=DRAFTERS["eagle3"](), batch_size=2, max_num_tokens=8, overlap=overlap))
    text = prompts([2, 40, 3, 4, 5])
    expected = engine.generate(text, max_new_tokens=12)
    stream = engine.stream(text, max_new_tokens=12)
    first = next(stream)
    for index in (0, 1, 3):
        stream.cancel(index)
    assert {delta.index for delta in stream} == {2, 4}
    assert [output.finish_reason for output in stream.outputs[:2] + stream.outputs[3:4]] == ["cancelled"] * 3
    assert stream.outputs[0].token_ids == first.token_ids == expected[0].token_ids[:1]
    assert stream.outputs[2::2] == expected[2::2]
    with pytest.raises(SpecloopError, match="no request 5"):
        stream.cancel(5)


def test_the_next_call_closes_an_abandoned_stream():
    engine = Engine(target(), drafter=NGram())
    expected = engine.generate(prompts(), max_new_tokens=5)
    stream = engine.stream(prompts(), max_new_tokens=5)
    next(stream)
    assert engine.generate(prompts(), max_new_tokens=5) == expected
    assert list(stream) == [] and {output.finish_reason for output in stream.outputs} == {"cancelled"}
    assert list(engine.stream([])) == []


def test_a_drafter_cannot_serve_two_calls_at_once():
    drafter = DraftModel(target())
    stream = Engine(target(), drafter=drafter).stream(prompts(), max_new_tokens=5)
    next(stream)
    Engine(target(), drafter=drafter).generate(prompts([2]), max_new_tokens=2)
    with pytest.raises(SpecloopError, match="taken by another engine"):
        list(stream)
