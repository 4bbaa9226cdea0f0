import json
from dataclasses import replace

import pytest

from specloop import Sampling, SpecloopError
from specloop.core.sampling import Streams


def test_streams_are_pinned():
    """Seeded results in papers depend on these values."""
    streams = Streams()
    found = [streams.next(0, [1, 2, 3]), streams.next(7, [1, 2, 3]), streams.next(0, [1, 2, 3])]
    assert found == [-8887304555841357161, -2974543777832120001, 4372586457845435069]


@pytest.mark.parametrize(
    "options",
    [
        dict(temperature=-1),
        dict(temperature=float("nan")),
        dict(temperature=float("inf")),
        dict(temperature="hot"),
        dict(top_k=-1),
        dict(top_k=1.5),
        dict(top_p=0),
        dict(top_p=1.1),
        dict(min_p=2),
        dict(seed=1.5),
        dict(stop=[""]),
        dict(stop=3),
        dict(repetition_penalty=0),
        dict(presence_penalty=float("nan")),
        dict(frequency_penalty="high"),
        dict(json_schema="{type: object}"),
        dict(json_schema="[1]"),
        dict(json_schema={"enum": {1, 2}}),
        dict(regex=""),
        dict(regex=7),
        dict(grammar="value: /a/"),
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(SpecloopError, match=f"sampling.{next(iter(options))} must be"):
        Sampling(**options)


def test_a_schema_may_be_a_dict_text_or_a_file_and_keeps_its_order(tmp_path):
    text, path = '{"properties": {"b": {}, "a": {}}}', tmp_path / "schema.json"
    path.write_text(text)
    forms = {Sampling(json_schema=form) for form in (json.loads(text), text, path, str(path))}
    assert [replace(sampling, seed=1).guide for sampling in forms] == [("json_schema", text)]
    assert Sampling(json_schema={}).guide == ("json_schema", "{}") and Sampling().guide is None


@pytest.mark.parametrize("text", ['start: "a"', 'root ::= "a"', 'start:"a"'])
def test_a_grammar_may_be_text_or_a_file(tmp_path, text):
    path = tmp_path / "my rules.lark"
    path.write_text(text)
    assert {Sampling(grammar=form).guide for form in (text, path, str(path))} == {("grammar", text)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(regex="a", json_schema={}), "at most one .* got json_schema and regex"),
        (dict(json_schema="absent.json"), "cannot read .*absent.json: No such file"),
        (dict(grammar="absent.gbnf"), "cannot read .*absent.gbnf: No such file"),
    ],
)
def test_bad_guides_are_named(options, message):
    with pytest.raises(SpecloopError, match=message):
        Sampling(**options)
