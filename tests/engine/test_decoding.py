"""Where a request ends, and what each step counts."""

import pytest
import torch

import specloop
from specloop import Chain, Engine, Sampling, SpecloopError
from tests.models import (
    VOCAB,
    last_sibling_is_right,
    random_prompts,
    reference,
    right_up_to,
    scripted,
    static,
    tiny_model,
    tiny_target,
    tokens_of,
    wrong,
)

PROMPT = random_prompts([5])[0]


@pytest.fixture(scope="module")
def truth():
    tokens = reference(tiny_target().model, PROMPT, 40)
    assert len(set(tokens[:4])) == 4
    return tokens


def decode(drafter, depth, max_new_tokens, target=None):
    engine = Engine(target or tiny_target(), drafter=drafter, tree=Chain(depth=depth))
    return engine.generate([PROMPT], max_new_tokens=max_new_tokens)[0]


def with_eos(eos):
    model = tiny_model()
    model.generation_config.eos_token_id = eos
    return specloop.Target(model)


def test_any_listed_eos_cuts_inside_a_block_and_later_tokens_are_not_counted(truth):
    output = decode(scripted([PROMPT], [truth]), 5, 30, with_eos([truth[3], truth[2]]))
    assert (output.token_ids, output.finish_reason) == (truth[:3], "stop")
    assert (output.emitted_per_step, output.accepted_per_step, output.tried_per_step) == ([2], [2], [2])


def test_eos_as_the_first_token_takes_no_step(truth):
    output = decode(specloop.NGram(), 4, 30, with_eos(truth[0]))
    assert (output.token_ids, output.finish_reason, output.emitted_per_step) == (truth[:1], "stop", [])


def test_a_rejected_eos_does_not_stop(truth):
    unused = min(set(range(VOCAB)) - set(truth))
    output = decode(lambda history, max_tokens: [unused], 4, 10, with_eos(unused))
    assert (output.token_ids, output.finish_reason) == (truth[:10], "length")


@pytest.mark.parametrize("limit", range(1, 8))
def test_the_length_limit_is_exact(truth, limit):
    output = decode(scripted([PROMPT], [truth]), 4, limit)
    assert (output.token_ids, output.finish_reason) == (truth[:limit], "length")
    assert sum(output.emitted_per_step) == limit - 1
    assert output.accepted_per_step == output.proposed_per_step


@pytest.mark.parametrize("mode", [lambda engine: engine, static])
def test_no_position_passes_the_context(mode):
    model = tiny_model("gpt2", max_position_embeddings=12)  # a position past 11 would be an index error
    engine = mode(Engine(specloop.Target(model), drafter=specloop.DraftModel(model), tree=Chain(depth=8), batch_size=2))
    long, short = engine.generate([PROMPT * 2, PROMPT], max_new_tokens=50)
    assert (long.token_ids, long.finish_reason) == (reference(model, PROMPT * 2, 2), "length")
    assert short.token_ids == reference(model, PROMPT, 7)


def test_counts_of_known_rounds(truth):
    right = {1: 3, 5: 0, 6: 1}
    drafter = scripted([PROMPT], [truth], lambda guess, position: right_up_to(right.get(position, 0))(guess, position))
    output = decode(drafter, 3, 20)
    assert output.emitted_per_step[:3] == [4, 1, 2]
    assert output.accepted_per_step[:3] == [3, 0, 1]
    assert output.tried_per_step[:3] == [3, 1, 2]
    assert output.proposed_per_step[:3] == [3, 3, 3]


def test_matches_after_a_rejection_do_not_count(truth):
    drafter = scripted([PROMPT], [truth], lambda g, position: [t if i != 1 else wrong(t) for i, t in enumerate(g)])
    assert decode(drafter, 4, 20).accepted_per_step[:4] == [1, 1, 1, 1]


def test_the_last_sibling_is_committed(truth):
    output = decode(scripted([PROMPT], [truth], last_sibling_is_right), 4, 40)
    assert output.token_ids == truth
    assert max(output.accepted_per_step) >= 3


@pytest.mark.parametrize("favourite", [0, VOCAB - 1])
def test_filler_is_never_taken_for_a_token(favourite):
    model = tiny_model()
    model.lm_head.bias = torch.nn.Parameter(1e3 * (torch.arange(VOCAB) == favourite).double())
    engine = Engine(specloop.Target(model), drafter=lambda history, n: [favourite] * min(n, history[0]), batch_size=2)
    short, full = static(engine).generate([[1], [4]], max_new_tokens=11)
    assert short.token_ids == full.token_ids == [favourite] * 11
    assert (short.accepted_per_step, full.accepted_per_step) == ([1] * 5, [4, 4])


@pytest.mark.parametrize("mode", [lambda engine: engine, static])
def test_ragged_rows_equal_their_solo_runs_and_slots_refill(mode):
    target, prompts = with_eos([7, 9]), random_prompts([1, 5, 17, 3, 9, 2, 30], seed=4)
    expected = [reference(target.model, prompt, 25) for prompt in prompts]
    assert len({len(tokens) for tokens in expected}) > 2
    drafter = scripted(prompts, expected, lambda guess, position: right_up_to(sum(guess) % 5)(guess, position))
    solo = Engine(target, drafter=drafter).generate(prompts, max_new_tokens=25)
    assert tokens_of(solo) == expected
    assert mode(Engine(target, drafter=drafter, batch_size=3)).generate(prompts, max_new_tokens=25) == solo


def test_a_free_slot_is_refilled_before_the_next_step(truth):
    busy = []

    class Counting(specloop.NGram):
        def propose(self, sequences, budget):
            busy.append((len(sequences.sampling), int(sequences.active.sum())))
            return super().propose(sequences, budget)

    target = with_eos(truth[2])
    outputs = Engine(target, drafter=Counting(), batch_size=2).generate([[1, 2], *[PROMPT] * 3], max_new_tokens=30)
    assert len(outputs[0].emitted_per_step) >= 6
    # A new prompt is read in the forward pass of the other request's next step.
    assert busy[:6] == [(2, 2), (2, 2), (2, 1)] * 2


class TestStopStrings:
    @pytest.fixture
    def target(self):
        """Counts through the printable characters, one for each token."""
        tiny = specloop.Target.from_pretrained("tiny", dtype="float64", device="cpu")
        for layer in tiny.model.model.layers:
            layer.self_attn.o_proj.weight.data.zero_()
            layer.mlp.down_proj.weight.data.zero_()
        tiny.model.lm_head.weight.data = tiny.model.model.embed_tokens.weight.data.roll(1, 0)
        return specloop.Target(tiny.model, tokenizer=tiny.tokenizer)

    @pytest.mark.parametrize(
        ("stop", "text", "emitted"),
        [
            ("cd", "b", [2]),
            ("ghi", "bcdef", [6, 1]),
            (["zz", "ef", "def"], "bc", [4]),
            ("b", "", []),
            ("ab", None, [6, 5]),
        ],
    )
    def test_output_and_counts_end_where_plain_decoding_ends(self, target, stop, text, emitted):
        engine = Engine(target, drafter=specloop.DraftModel(target), tree=Chain(depth=5))
        options = dict(max_new_tokens=12, sampling=Sampling(stop=stop))
        (plain,), (output,) = Engine(target).generate(["a"], **options), engine.generate(["a"], **options)
        assert output.token_ids == plain.token_ids
        assert output.text == plain.text == ("bcdefghijklm" if text is None else text)
        assert output.finish_reason == ("length" if text is None else "stop")
        assert output.emitted_per_step == emitted


def test_nan_logits_fail_their_own_request_and_spare_the_slots_next(truth):
    model = tiny_model()
    poison = max(set(range(VOCAB)) - set(truth + PROMPT))
    model.model.embed_tokens.weight.data[poison] = torch.nan
    target = specloop.Target(model)
    engine = Engine(target, drafter=specloop.DraftModel(target), batch_size=2)
    failed, beside, after = static(engine).generate([[poison] * 20, PROMPT, PROMPT], max_new_tokens=10)
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert "NaN" in failed.error
    assert beside.emitted_per_step == after.emitted_per_step == [5, 4]
    assert beside.token_ids == after.token_ids == truth[:10]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], [1] * 128], {}, "prompt 1: its 128 tokens leave no room .* 128"),
        ([[]], {}, "prompt 0: it is empty"),
        ([[1, VOCAB]], {}, f"token id {VOCAB} is outside the vocabulary"),
        ([1, 2], {}, "prompt 0: expected a string"),
        ("text", {}, r"pass \[prompt\]"),
        ([[1]], dict(max_new_tokens=0), "max_new_tokens must be"),
        ([[1]], dict(sampling=[Sampling()] * 2), "2 entries for 1 prompts"),
        ([[1]], dict(sampling=Sampling(stop="x")), "stop strings need a tokenizer"),
    ],
)
def test_bad_requests_are_named(prompts, options, message):
    with pytest.raises(SpecloopError, match=message):
        Engine(tiny_target()).generate(prompts, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(drafter=specloop.NGram), "got the class NGram"),
        (dict(tree=4), "tree must be"),
        (dict(batch_size=0), "batch_size must be"),
        (dict(backend="trition"), "Did you mean 'triton'"),
    ],
)
def test_bad_parts_are_named(options, message):
    with pytest.raises(SpecloopError, match=message):
        Engine(tiny_target(), **options)
