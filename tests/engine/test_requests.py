"""`add_request`, `step` and `abort`, and the two limits that make a request wait: the KV pool and the token budget."""

import random
from collections import defaultdict

import pytest

from specloop import Chain, DynamicTree, Engine, NGram, Sampling, SpecloopError, StaticTree, Target
from specloop.core import memory
from tests.engine.parts import DRAFTERS, prompts, target
from tests.models import MODES, device_for, in_mode, quick_first, reference, tiny_target, tokens_of


def finish(engine):
    outputs = {}
    while engine.has_unfinished_requests():
        outputs |= {delta.index: delta.output for delta in engine.step() if delta.output is not None}
    return outputs


def draw_request(rng):
    (prompt,) = prompts([rng.choice([1, 2, 5, 11, 30])])
    sampling = rng.choice([Sampling(), Sampling(temperature=1.5, seed=rng.randrange(9)), Sampling(presence_penalty=1)])
    return prompt, dict(max_new_tokens=rng.randint(1, 12), sampling=sampling, trace=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", quick_first(range(10), 2))
def test_requests_added_and_aborted_at_any_step_equal_their_solo_runs(case, mode):
    seed = 3 * case + ["trimmed", "padded", "graphs"].index(mode)
    rng, name = random.Random(seed), list(DRAFTERS)[seed % 5]
    tree = rng.choice([Chain(3), StaticTree(depth=3), *[DynamicTree(nodes=5, depth=3, top_k=2)] * (name != "ngram")])
    parts = dict(drafter=DRAFTERS[name](device_for(mode)), tree=tree)
    limits = dict(max_num_tokens=rng.choice([4, 14, 99]), max_kv_tokens=rng.choice([42, 60, None]), max_length=42)
    schedule = dict(batch_size=rng.randint(2, 4), overlap=rng.random() < 0.5 or mode == "graphs")
    engine = in_mode(mode, Engine(target(device_for(mode)), **parts, **limits, **schedule))
    asked, unfinished, streamed, finished, aborted = [], set(), defaultdict(list), {}, {}
    while len(asked) < 9 or engine.has_unfinished_requests():
        while len(asked) < 9 and rng.random() < 0.4:
            asked.append(draw_request(rng))
            unfinished.add(engine.add_request(asked[-1][0], **asked[-1][1]))
        if unfinished and rng.random() < 0.12:
            unfinished.remove(index := rng.choice(sorted(unfinished)))
            aborted[index] = engine.abort(index)
        for delta in engine.step():
            assert delta.index in unfinished
            streamed[delta.index] += delta.token_ids
            if delta.output is not None:
                finished[delta.index] = delta.output
                unfinished.remove(delta.index)
    assert not unfinished and finished and engine.notes == []
    solo = Engine(target(), drafter=DRAFTERS[name](), tree=tree)
    for index, (prompt, options) in enumerate(asked):
        (expected,), found = solo.generate([prompt], **options), finished.get(index) or aborted[index]
        count = len(found.token_ids) if index in aborted else options["max_new_tokens"]
        assert found.token_ids == streamed[index] == expected.token_ids[:count]
        assert found.finish_reason == ("cancelled" if index in aborted else "length")
        assert found.trees == (expected.trees[: len(found.trees)] if index in aborted else expected.trees)


def test_repeats_are_numbered_as_generate_numbers_them():
    engine, (prompt,), options = Engine(target(), batch_size=2), prompts([4]), dict(sampling=Sampling(temperature=2))
    expected = tokens_of(engine.generate([prompt] * 2, max_new_tokens=12, **options))
    indices = [engine.add_request(prompt, max_new_tokens=12, repeat=repeat, **options) for repeat in (1, 0, 0)]
    found = finish(engine)
    assert [found[index].token_ids for index in indices] == [expected[1], expected[0], expected[0]]
    assert expected[0] != expected[1]


class Watching(NGram):
    """Records its hooks, and the requests in flight at each admission."""

    def __init__(self):
        super().__init__()
        self.rows, self.allocations, self.loads = set(), [], []

    def allocate(self, sequences, shape):
        self.allocations.append((len(self.rows), sequences.max_length))
        super().allocate(sequences, shape)

    def start_request(self, sequences, row):
        self.rows.add(row)
        entries = sequences.target_state.kv.store.shape[2]
        self.loads.append((sum(int(sequences.limits[row]) for row in self.rows), entries))

    def end_request(self, sequences, row):
        self.rows.remove(row)


def test_a_request_that_outgrows_the_buffers_waits_until_none_is_in_flight(monkeypatch):
    monkeypatch.setattr("specloop.engine.runner.OPEN_LENGTH", 16)
    engine, (short, long) = Engine(target(), drafter=Watching(), batch_size=2), prompts([4, 40])
    engine.add_request(short, max_new_tokens=8)
    engine.step()
    engine.add_request(long, max_new_tokens=8)
    assert tokens_of(finish(engine).values()) == [reference(target().model, each, 8) for each in (short, long)]
    assert engine.drafter.allocations == [(0, 16), (0, 64)]


def test_the_pool_holds_the_sum_of_the_lengths():
    engine, text = Engine(target(), drafter=Watching(), tree=Chain(3), batch_size=16), prompts([200] + [3] * 15)
    engine.generate(text, max_new_tokens=2)
    tokens, entries = engine.drafter.loads[-1]
    assert tokens == 202 + 15 * 5 and entries <= tokens + 16 * 4 + 2  # and a tree for each row


def test_a_request_waits_for_room_in_the_pool():
    engine, text = Engine(target(), drafter=Watching(), batch_size=4, max_kv_tokens=30), prompts([9, 9, 9, 20, 2])
    outputs = engine.generate(text, max_new_tokens=5)
    assert tokens_of(outputs) == [reference(target().model, prompt, 5) for prompt in text]
    assert max(tokens for tokens, _ in engine.drafter.loads) == 28


@pytest.mark.parametrize("key", ["max_length", "max_kv_tokens"])
def test_a_request_that_can_never_fit_is_refused_and_harms_no_other(key):
    engine, (short, long) = Engine(target(), **{key: 20}), prompts([4, 15])
    engine.add_request(short, max_new_tokens=6)
    engine.step()
    with pytest.raises(SpecloopError, match=rf"with 15 prompt tokens and 6 new ones, passes engine\.{key}=20"):
        engine.add_request(long, max_new_tokens=6)
    assert tokens_of(finish(engine).values()) == [reference(target().model, short, 6)]


def test_a_request_larger_than_memory_is_refused_with_the_figures(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 10**9)
    engine = Engine(tiny_target(max_position_embeddings=10**8))
    with pytest.raises(SpecloopError, match=r"10000000 new ones, needs 5\.1 GB, and cpu has 1\.0 GB free"):
        engine.add_request([1], max_new_tokens=10**7)


@pytest.mark.parametrize("mode", ["trimmed", "padded"])
@pytest.mark.parametrize("budget", [5, 8, 20])
def test_the_token_budget_bounds_every_pass_and_cuts_no_tree(monkeypatch, mode, budget):
    parts = dict(drafter=DRAFTERS["eagle3"](), tree=StaticTree())
    call, text = dict(max_new_tokens=6, trace=True), prompts([3, 25, 4, 9, 1, 2])
    expected, passes, forward = Engine(target(), **parts).generate(text, **call), [], Target.forward

    def counted(self, cache, blocks, taps=()):
        passes.append(
            sum(each.tokens.numel() if mode == "padded" else int((each.tokens >= 0).sum()) for each in blocks)
        )
        return forward(self, cache, blocks, taps)

    monkeypatch.setattr(Target, "forward", counted)
    engine = in_mode(mode, Engine(target(), **parts, batch_size=6, max_num_tokens=budget))
    outputs = engine.generate(text, **call)
    assert [each.trees for each in outputs] == [each.trees for each in expected]
    assert max(passes) == max(budget, parts["tree"].nodes)


def test_calls_that_would_disturb_unfinished_requests_are_refused():
    engine, (prompt,) = Engine(target()), prompts([4])
    index = engine.add_request(prompt, max_new_tokens=4)
    for call in (lambda: engine.generate([prompt]), engine.sleep):
        with pytest.raises(SpecloopError, match="1 requests of add_request are unfinished"):
            call()
    with pytest.raises(SpecloopError, match="there is no request 5 to abort"):
        engine.abort(5)
    assert finish(engine)[index].token_ids == reference(target().model, prompt, 4)
    assert engine.abort(index) is None and engine.step() == []
