"""Where the prompt opens reasoning, the reasoning is free and the guide holds the answer."""

import json
import random

import pytest
import regex

from specloop import Chain, Engine, NGram, Sampling, Target
from specloop.data import Prompt
from specloop.evaluation.schedule import Schedule
from specloop.guided import start_grammar
from specloop.released import rollout_settings
from tests.data.templates import CHANNELS, CUTTING, PLAIN, PREFILLING, THINKING, tokenizer_with, user
from tests.models import tiny_model

SCHEMA = {"const": {"a": 1}, "x-guidance": {"whitespace_flexible": False}}
OPENING = THINKING.replace(
    "<think></think>{% endif %}{% endif %}", "<think></think>{% else %}<think>{% endif %}{% endif %}"
)


def target_for(template, *, tokens=(), special=False):
    tokenizer = tokenizer_with(template)
    tokenizer.add_tokens(list(tokens), special_tokens=special)
    return Target(tiny_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)


def test_the_guide_waits_only_where_the_prompt_opens_reasoning():
    target, chat = target_for(PLAIN), [user("What is <think> for?")]
    for template, prompt, marker in [
        (CUTTING, chat, "</think>"),
        (OPENING, chat, "</think>"),
        (OPENING.replace("<think>", "<|go|>").replace("</think>", "<|done|>"), chat, "<|done|>"),
        (CUTTING.replace("<think>", "[THINK]"), chat, "[/THINK]"),
        (CHANNELS, chat, "<|channel|>say<|text|>"),
        (PLAIN, "Hi <think>\n", "</think>"),
        (OPENING, {"messages": chat, "enable_thinking": False}, None),
        (THINKING, chat, None),
        (PREFILLING, chat, None),
        (PLAIN, chat, None),
        (PLAIN, "<think> is a", None),
    ]:
        target.tokenizer.chat_template = template
        (request,) = Engine(target).make_requests([prompt], sampling=Sampling(json_schema=SCHEMA))
        assert request.sampling.guide_after == marker, template
        assert ("guide_after" in rollout_settings(request.sampling)) == bool(marker)


@pytest.mark.parametrize("special", [False, True])
def test_the_masks_are_those_of_one_regex_over_the_whole_output(special):
    pieces = ["</think>", ">\n", ">\n\n\n", ">1", "\n\n", "x</th"]
    target, rng = target_for(CUTTING, tokens=pieces, special=special), random.Random(0)
    pieces += ["</", "think", "ink", "<", ">", "\n", "1", "x"]
    whole = regex.compile(r"(?s)(?:(?!</think>).)*</think>\n{0,2}1{2}")
    tokens = {piece: target.tokenizer.encode(piece) for piece in pieces}
    finished = 0
    for _ in range(100):
        state, text = start_grammar(target, Sampling(regex="1{2}", guide_after="</think>")), ""
        for piece in rng.choices(pieces, k=30):
            after = state
            for token in tokens[piece]:
                after = after and after.after(token)
            head, closed, answer = (text + piece).partition("</think>")
            overruns = closed and closed not in text and answer.strip("\n")
            assert bool(after) == bool(not overruns and regex.fullmatch(r"\n{0,2}1{0,2}", answer)), (head, piece)
            if after:
                state, text = after, text + piece
            assert state.allows(target.eos_ids[0]) == bool(whole.fullmatch(text))
        finished += bool(whole.fullmatch(text))
    assert finished > 10


@pytest.mark.parametrize("template", [CUTTING, OPENING], ids=["cutting", "opening"])
def test_reasoning_is_free_and_the_next_turn_holds_the_answer(template):
    target = target_for(template, tokens=["</think>"])
    sampling = Sampling(json_schema=SCHEMA, temperature=50.0, seed=1)
    schedule = Schedule(target, [Prompt(0, "all", ("Hi", "Why?"))], max_new_tokens=1500, sampling=sampling)
    rounds = (wave[0] for wave in schedule.waves(1, 1))
    (question,) = next(rounds)
    (plain,) = Engine(target).run([question.request]).outputs
    (drafted,) = Engine(target, drafter=NGram(), tree=Chain(3)).run([question.request]).outputs
    reasoning, answer = plain.text.split("</think>")
    assert len(reasoning) > 1 and json.loads(answer) == {"a": 1} and drafted.token_ids == plain.token_ids
    schedule.answer(question, plain)
    (second,) = next(rounds)
    assert '{"a":1}<|end|>' in target.tokenizer.decode(second.request.prompt_ids)
