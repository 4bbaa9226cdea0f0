"""A drafter's copying of its own answer to the same prompt is no acceptance. The oracle is a run without repeats."""

import random
from dataclasses import replace
from functools import cache
from itertools import chain

import pytest

from specloop import Engine, Merged, NGram, Sampling, SuffixDecoding, Target, TokenRecycling
from specloop.data import Prompt
from specloop.engine import Output
from specloop.evaluation import Rollout
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.metrics import summarise
from specloop.evaluation.rounds import Journal
from specloop.evaluation.schedule import Schedule
from specloop.planning.work import replay_work

DISTINCT = [Prompt(0, "a", ("one two",)), Prompt(1, "a", ("three", "and then?")), Prompt(2, "b", ("four five",))]
REPEATED = [replace(prompt, id=f"{prompt.id}-{copy}") for prompt in DISTINCT for copy in range(2)]
STEPS = ("steps", "emitted", "proposed", "accepted", "accepted_by_depth", "tried_by_depth")


@cache
def target():
    return Target.from_pretrained("tiny", dtype="float64")


def with_a_table():
    """A function has no `forget_requests`."""
    following = {}

    def propose(history, max_tokens):
        for end in range(2, len(history)):
            following[tuple(history[end - 2 : end])] = history[end]
        return [following.get(tuple(history[-2:]), 0)]

    return propose


def live(prompts, drafter, *, batch_size=1, temperature=0, journal=None, **options):
    engine = Engine(target(), drafter=drafter, batch_size=batch_size)
    sampling = Sampling(temperature=temperature, seed=0)
    evaluation = LiveEvaluation(engine, prompts, max_new_tokens=10, sampling=sampling, **options)
    return summarise(list(evaluation.rounds(journal)))


def steps_of(results):
    return {key: results["counts"][key] for key in STEPS}


def codes_of(results):
    return [finding["code"] for finding in results["findings"]]


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        (SuffixDecoding, {}),
        (SuffixDecoding, dict(batch_size=2, unmixed=True)),
        (SuffixDecoding, dict(temperature=0.05)),
        (with_a_table, {}),
        pytest.param(lambda: Merged(NGram(), TokenRecycling()), dict(batch_size=2), marks=pytest.mark.slow),
    ],
)
def test_live(drafter, options):
    once, twice = (live(prompts, drafter(), **options) for prompts in (DISTINCT, REPEATED))
    assert steps_of(twice) == steps_of(once) and twice["by_position"] == once["by_position"]
    assert twice["metrics"]["acceptance_length"] == once["metrics"]["acceptance_length"]
    assert [row["new_tokens"] for row in twice["rounds"]] == [row["new_tokens"] for row in once["rounds"]]
    assert [twice["counts"][key] for key in ("turns", "identical_turns", "repeated_turns")] == [8, 8, 4]
    assert codes_of(twice) == [*codes_of(once), "uncounted_repeats"]


def test_replay_and_planning(tmp_path):
    once, twice = (Rollout(target(), each, max_new_tokens=10, cache_dir=tmp_path) for each in (DISTINCT, REPEATED))
    engine = Engine(target(), drafter=SuffixDecoding())
    assert steps_of(twice.score(engine)) == steps_of(once.score(engine))
    assert [work.steps for work in replay_work(engine, twice)] == [work.steps for work in replay_work(engine, once)]
    asked = twice.score(engine, count_repeats=True)
    assert asked["metrics"]["acceptance_length"] > 1.2 * once.score(engine)["metrics"]["acceptance_length"]
    assert "counted_repeats" in codes_of(asked)
    forgetful = twice.score(Engine(target(), drafter=NGram()))
    assert forgetful["counts"]["emitted"] == 2 * once.score(engine)["counts"]["emitted"] and not codes_of(forgetful)


def test_a_new_question_after_a_repeated_one_counts_and_the_journal_keeps_which(tmp_path):
    prompts = [Prompt(0, "a", ("three", "and then?")), Prompt(1, "a", ("three", "why?"))]
    first, resumed = (live(prompts, SuffixDecoding(), journal=Journal(tmp_path / "journal", "job")) for _ in range(2))
    assert (first["counts"]["turns"], first["counts"]["repeated_turns"], len(first["rounds"])) == (4, 1, 3)
    assert resumed["counts"] == first["counts"]


def test_a_journal_that_counted_repeats_is_kept_up_to_the_first(tmp_path):
    path = tmp_path / "journal"
    earlier = live(REPEATED, SuffixDecoding(), journal=Journal(path, "job"), count_repeats=True)
    resumed = live(REPEATED, SuffixDecoding(), journal=Journal(path, "job"))
    assert resumed["rounds"][0] == earlier["rounds"][0]
    assert steps_of(resumed) == steps_of(live(DISTINCT, SuffixDecoding()))
    assert [round.turns[0].repeat for round in Journal(path, "job").finished] == [False] * 4 + [True] * 4


def test_copies_of_the_target_are_given_one_processs_rounds():
    def asked(prompts, batch_size, width):
        schedule = Schedule(target(), prompts, max_new_tokens=2, sampling=Sampling(), repeats_last=True)
        rounds = []
        for wave in schedule.waves(batch_size, width):
            rounds += wave
            for question in chain(*wave):
                schedule.answer(question, Output(id=0, category="", prompt_ids=[], text="yes"))
        assert all(len({schedule.is_put_last(question.place) for question in round}) == 1 for round in rounds)
        return rounds

    draw = random.Random(0)
    for _ in range(10):
        prompts = [Prompt(index, "a", tuple(draw.choices("abc", k=draw.randint(1, 3)))) for index in range(12)]
        batch_size = draw.randint(1, 2)
        assert asked(prompts, batch_size, draw.randint(2, 4)) == asked(prompts, batch_size, 1)
