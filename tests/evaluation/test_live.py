"""Conversations, the warm-up, and the notes on a run."""

from functools import cache

import pytest

from examples.rejection import verify
from examples.successors import propose
from specloop import Engine, NGram, Rejection, Relaxed, Sampling, SpecloopError, Target
from specloop.data import Prompt
from specloop.evaluation.conditions import findings
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.metrics import in_input_order
from specloop.findings import messages

PROMPTS = [
    Prompt("a", "chat", ("One?", "Two?", "Three?"), context=({"role": "system", "content": "Be brief."},)),
    Prompt("b", "code", ("def f(x):\n  ",), chat=False),
    Prompt("c", "chat", ("Hello", "Again")),
]


@cache
def shared_target():
    return Target.from_pretrained("tiny", dtype="float64")


def evaluate(prompts=PROMPTS, target=None, sampling=None, **parts):
    engine = Engine(target or shared_target(), **{"drafter": NGram(), **parts})
    evaluation = LiveEvaluation(engine, prompts, max_new_tokens=6, sampling=sampling or Sampling())
    return evaluation, in_input_order(list(evaluation))


@pytest.mark.parametrize("batch_size", [1, 2])
def test_later_turns_hold_the_earlier_answers_in_the_chat_template(batch_size):
    _, turns = evaluate(batch_size=batch_size)
    assert [(turn.output.id, turn.number) for turn in turns] == [
        ("a", 0),
        ("a", 1),
        ("a", 2),
        ("b", 0),
        ("c", 0),
        ("c", 1),
    ]
    tokenizer, chat = shared_target().tokenizer, list(PROMPTS[0].context)
    for question, turn in zip(PROMPTS[0].turns, turns, strict=False):
        chat.append({"role": "user", "content": question})
        assert turn.output.prompt_ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        chat.append({"role": "assistant", "content": turn.output.text})
    assert turns[3].output.prompt_ids == tokenizer.encode("def f(x):\n  ")


def test_a_lossy_run_is_asked_the_same_later_turns():
    (_, exact), (_, lossy) = evaluate(), evaluate(verifier=Relaxed(top_k=258, delta=1), drafter=lambda _, n: [70] * n)
    assert lossy[0].output.token_ids != exact[0].output.token_ids
    assert [turn.output.prompt_ids for turn in lossy] == [turn.output.prompt_ids for turn in exact]


def test_sampled_outputs_equal_generate_with_repeats_that_differ():
    sampling = Sampling(temperature=1, seed=3)
    _, turns = evaluate([PROMPTS[1]] * 3, sampling=sampling)
    expected = Engine(shared_target()).generate(PROMPTS[1].turns * 3, max_new_tokens=6, sampling=sampling)
    assert [turn.output.token_ids for turn in turns] == [output.token_ids for output in expected]
    assert len({tuple(output.token_ids) for output in expected}) == 3


def test_a_later_turn_past_the_context_is_left_out_and_noted():
    target = Target.from_pretrained("tiny")
    target.context_limit = 30
    evaluation, turns = evaluate(PROMPTS[2:], target)
    assert len(turns) == 1
    assert any(
        note.startswith("Not asked") and "(id c), turn 2" in note for note in messages(findings(evaluation, turns))
    )


def test_a_first_turn_past_the_context_is_refused_before_any_decoding():
    with pytest.raises(SpecloopError, match=r"id long.*no room in the context"):
        prompts = [*PROMPTS, Prompt("long", "all", ("x" * 20000,))]
        LiveEvaluation(Engine(shared_target()), prompts, max_new_tokens=4, sampling=Sampling())


def test_without_a_chat_template_the_text_is_continued_and_noted():
    target = Target.from_pretrained("tiny")
    target.tokenizer.chat_template = None
    evaluation, turns = evaluate(PROMPTS[2:], target)
    assert turns[1].output.prompt_ids == target.tokenizer.encode(f"Hello\n\n{turns[0].output.text}\n\nAgain")
    assert "no chat template" in " ".join(messages(findings(evaluation, turns)))


def test_the_warm_up_reaches_the_drafter_even_if_its_first_text_ends_at_once():
    target = Target.from_pretrained("tiny")
    prompt = Prompt(0, "all", ("The quick brown fox jumps",), chat=False)
    ids = target.tokenizer.encode(prompt.turns[0])
    target.eos_ids = tuple(Engine(target).generate([[ids[0], ids[-1]] * 8], max_new_tokens=1)[0].token_ids)
    seen = []
    evaluate([prompt], target, drafter=lambda history, _: seen.append(history) or [])
    assert seen and seen[0][: len(ids)] != ids


@pytest.mark.parametrize(
    ("verifier", "fidelity", "note"),
    [
        (None, "identical", ""),
        (Rejection(), "lossless", ""),
        (Relaxed(), "lossy", "Relaxed is lossy"),
        (verify, "unproven", "python -m specloop.audit"),
    ],
)
def test_fidelity_decides_between_comparing_and_scoring(verifier, fidelity, note):
    evaluation, (turn,) = evaluate(PROMPTS[1:2], verifier=verifier)
    assert turn.fidelity == fidelity
    assert (turn.log_likelihood is None) == (turn.baseline_log_likelihood is None) == (fidelity == "identical")
    assert [note in found for found in messages(findings(evaluation, [turn]))] == [True] * bool(note)


@pytest.mark.parametrize("overlap", [False, True])
def test_parts_that_give_up_overlap_are_noted(overlap):
    parts = dict(drafter=propose, verifier=verify, overlap=overlap)
    evaluation, turns = evaluate(PROMPTS[1:2], sampling=Sampling(regex="[a-z]+"), **parts)
    on_host = [
        note.partition(" runs on the host")[0] for note in messages(findings(evaluation, turns)) if "host" in note
    ]
    assert on_host == ["The drafter propose", "The verifier verify", "A grammar"] * overlap
