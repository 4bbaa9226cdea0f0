"""Every setting of a row is applied or refused, wherever the row is decoded."""

import json
from dataclasses import replace
from functools import cache

import pytest
from omegaconf import OmegaConf
from transformers import GenerationConfig

from specloop import Chain, Engine, NGram, Sampling, SpecloopError, Target, TrainingData
from specloop.cli.config import CONFIG_DIR, shipped_config
from specloop.data import load_prompts
from specloop.data.setting_names import WITHOUT_EFFECT
from specloop.evaluation.conditions import fingerprint
from specloop.evaluation.rollout import Rollout
from specloop.evaluation.schedule import Schedule
from specloop.released import without_new_defaults
from specloop.rollouts.shards import Shard
from specloop.storage import digest
from specloop.training.sources import gather, read_prompts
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
    rounds = (wave[0] for wave in schedule.waves(1, 1))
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
        ({"temperature": "warm"}, "a row's temperature"),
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


def read(write, fields, **options):
    (prompt,) = load_prompts(write("p.jsonl", json.dumps({"prompt": "a"} | fields)), **options)
    return prompt.sampling, prompt.max_new_tokens


def guide(**own):
    return dict.fromkeys(("json_schema", "regex", "grammar")) | own


@pytest.mark.parametrize(
    ("fields", "sampling", "limit"),
    [
        *[({name: 7}, {}, 7) for name in ("max_output_tokens", "max_gen_toks", "num_predict")],
        ({"until": "\n"}, {"stop": ("\n",)}, None),
        ({"gen_kwargs": {"until": ["Q:"], "max_gen_toks": 3}}, {"stop": ("Q:",)}, 3),
        ({"options": {"num_predict": 4, "top_k": 2, "num_gpu": 1}}, {"top_k": 2}, 4),
        ({"format": "json"}, guide(json_schema='{"type": "object"}'), None),
        ({"ebnf": 'root ::= "a"', "sampling_seed": 4}, guide(grammar='root ::= "a"', seed=4), None),
        ({"sampling_params": {"temperature": 25}}, {"temperature": 25}, None),
        ({"generation_config": {"length_penalty": 1.0, "epsilon_cutoff": 0.0, "use_cache": True}}, {}, None),
        ({"format": "essay", "verbosity": 3, "reasoning": "Hm", "template": "Q: {}", "raw": "text"}, {}, None),
    ],
)
def test_other_engines_spellings(write, fields, sampling, limit):
    assert read(write, fields) == (sampling, limit)


def test_no_setting_of_transformers_is_ignored(write):
    # Its constraints are Python objects, and a column of that name is data.
    for name in vars(GenerationConfig()).keys() - WITHOUT_EFFECT - {"constraints", "_original_object_hash"}:
        try:
            assert read(write, {name: 2}) != ({}, None), name
        except SpecloopError as error:
            assert "data.row_settings=false" in str(error)


@pytest.mark.parametrize(
    "fields",
    [
        *[{"temperature": value} for value in (25, "25", -4, "warm")],
        {"parameters": {"temperature": 25}},
        *[{"n": 5}, {"grammar": "good"}, {"regex": "[0-9]+"}, {"json_schema": SCHEMA}, {"frequency_penalty": 30}],
        *[{"length_penalty": 2}, {"epsilon_cutoff": 0.1}, {"eos_token_id": 0}, {"num_predict": -1}, {"think": False}],
        *[{"stop_regex": "a"}, {"options": {"tfs_z": 2}}, {"max_tokens": 3, "max_gen_toks": 4}, {"verbosity": "low"}],
    ],
)
def test_columns_that_may_be_data_are_refused_with_the_key_that_says_so(write, fields):
    with pytest.raises(SpecloopError, match=r" data\.row_settings=false"):
        read(write, fields, column="prompt")
    assert read(write, fields, column="prompt", row_settings=False) == ({}, None)


@pytest.mark.parametrize("fields", [{"regex": "("}, {"top_k": "best"}, {"stop": 5}])
def test_the_engines_refusal_names_the_key_too(fields):
    with pytest.raises(SpecloopError, match=r"data\.row_settings=false"):
        Engine(target()).generate([{"prompt": "a"} | fields])


def test_the_key_applies_a_guide_and_reaches_training(write):
    assert read(write, {"regex": "a+"}, column="prompt", row_settings=True) == (guide(regex="a+"), None)
    path = write("t.jsonl", '{"prompt": "a", "temperature": 25}')
    with pytest.raises(SpecloopError, match=r"train\.data\.row_settings=false"):
        read_prompts(TrainingData(path=path))
    assert read_prompts(TrainingData(path=path, row_settings=False))[0].sampling == {}


def test_the_key_is_in_a_jobs_identity_only_when_set():
    data = OmegaConf.to_container(OmegaConf.load(f"{CONFIG_DIR}/data/default.yaml"))
    assert "row_settings" in data.keys() - without_new_defaults("data", data, shipped_config).keys()
    assert without_new_defaults("data", data | {"row_settings": False}, shipped_config)["row_settings"] is False
