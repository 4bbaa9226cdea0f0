"""Every setting of a row is applied or refused, wherever the row is decoded."""

import json
from dataclasses import replace
from functools import cache

import pytest

from specloop import Chain, Engine, NGram, Sampling, SpecloopError, Target, TrainingData
from specloop.data import load_prompts
from specloop.evaluation.conditions import fingerprint
from specloop.evaluation.rollout import Rollout
from specloop.evaluation.schedule import Schedule
from specloop.rollouts.shards import Shard
from specloop.storage import digest
from specloop.training.sources import gather
from tests.models import tokens_of

SCHEMA = {"enum": ["yes", "no"]}
RUN = Sampling(temperature=0.5, top_k=7, regex="[a-z]+")
APPLIED = [
    ({"temperature": 0}, dict(temperature=0)),
    ({"temperature": "1.5", "top_k": -1, "seed": 3.0}, dict(temperature=1.5, top_k=0, seed=3)),
    ({"do_sample": False, "temperature": 2}, dict(temperature=0)),
    ({"stop": "\n"}, dict(stop=["\n"])),
    ({"stop_strings": '["a", "e"]'}, dict(stop=["a", "e"])),
    ({"sampling_params": {"top_p": 0.5, "presence_penalty": 2}}, dict(top_p=0.5, presence_penalty=2)),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        dict(json_schema=SCHEMA, regex=None),
    ),
    ({"response_format": {"type": "json_object"}}, dict(json_schema={"type": "object"}, regex=None)),
    ({"response_format": {"type": "text"}, "ignore_eos": "TRUE"}, dict(regex=None, ignore_eos=True)),
    ({"guided_regex": "[0-9]+"}, dict(regex="[0-9]+")),
    ({"min_tokens": 0, "n": 1, "tool_choice": "auto", "logit_bias": {}, "seed": "def f(): ...", "top_p": None}, {}),
]
ROWS = [{"prompt": f"Question {index}"} | row for index, (row, _) in enumerate(APPLIED)]
MEANT = [replace(RUN, **settings) for _, settings in APPLIED]


@cache
def target():
    return Target.from_pretrained("tiny", device="cpu")


def test_generate_and_replay_decode_each_row_with_its_settings(write, tmp_path):
    prompts = load_prompts(write("p.jsonl", "\n".join(map(json.dumps, ROWS))))
    bare = [{"prompt": row["prompt"]} for row in ROWS]
    engine = Engine(target(), drafter=NGram(), tree=Chain(2), batch_size=4)
    expected = tokens_of(engine.generate(bare, max_new_tokens=8, sampling=MEANT))
    assert tokens_of(engine.generate(prompts, max_new_tokens=8, sampling=RUN)) == expected
    without = Rollout(target(), bare, max_new_tokens=8, sampling=RUN, cache_dir=tmp_path)
    rollout = Rollout(target(), prompts, max_new_tokens=8, sampling=RUN, cache_dir=tmp_path)
    assert tokens_of(rollout.replay(engine)) == expected != tokens_of(without.replay(engine))
    assert fingerprint(rollout.schedule.prompts) != fingerprint(without.schedule.prompts)
    assert [finding.code for finding in rollout.schedule.findings()] == ["row_settings"]


def test_a_rows_stop_string_cuts_the_history_of_its_next_turn():
    row = {"turns": ["Hi", "Why?"], "regex": "one;two", "stop": ";"}
    schedule = Schedule(target(), [row], max_new_tokens=9, sampling=Sampling())
    rounds = schedule.rounds(1)
    (question,) = next(rounds)
    schedule.answer(question, Engine(target()).run([question.request]).outputs[0])
    assert "assistant\none<|end|>" in target().tokenizer.decode(next(rounds)[0].request.prompt_ids)


def test_training_answers_follow_the_rows_and_plain_shards_keep_their_names():
    rows = [{"prompt": "a", "top_k": 3, "temperature": 1, "output_len": 5}, {"prompt": "b"}]
    sources = gather(target(), rows, TrainingData(temperature=0.0))
    plain, own = sorted([*sources.requests, *sources.held_out], key=lambda request: request.sampling.top_k)
    assert (own.sampling, own.limit) == (Sampling(temperature=1, top_k=3), len(own.prompt_ids) + 5)
    assert Shard([own]).key != Shard([replace(own, sampling=Sampling(temperature=1))]).key
    assert Shard([plain]).key == digest([(plain.prompt_ids, plain.limit, 0.0, plain.stream)], [])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"min_tokens": 5}, "min_tokens=5 cannot be applied"),
        ({"sampling_params": {"min_new_tokens": 5}}, "min_new_tokens=5 cannot be applied"),
        ({"sampling_params": {"temprature": 1}}, "sampling_params.temprature cannot be applied"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"n": 4}, "n=4"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"images": ["a.png"]}, "images cannot be given"),
        ({"documents": ["text"]}, "documents cannot be given"),
        ({"temperature": 1, "extra_body": {"temperature": 2}}, "set twice"),
        ({"temperature": "warm"}, "sampling.temperature"),
        ({"stop": 5}, "sampling.stop"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"json_schema": "schema.json"}, "must be a JSON object"),
        ({"grammar": "answer.gbnf"}, "must be Lark or GBNF text"),
        ({"regex": "("}, "unclosed group"),
    ],
)
def test_a_setting_that_cannot_be_applied_makes_a_bad_row(settings, cause):
    rows = [{"prompt": "a"} | settings, {"prompt": "b"}]
    with pytest.raises(SpecloopError, match=f"(?s)prompt 0: .*{cause}"):
        Engine(target()).generate(rows)
    with pytest.raises(SpecloopError, match=cause):
        gather(target(), rows, TrainingData())
    assert len(Schedule(target(), rows, max_new_tokens=2, sampling=Sampling(), bad_rows="skip").prompts) == 1
