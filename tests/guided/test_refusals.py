"""What cannot be enforced is refused before any decoding."""

import sys

import pytest

from specloop import Engine, Sampling, SpecloopError, Target
from tests.guided.setting import TOKENIZER, byte_target
from tests.models import tiny_model, tiny_target


@pytest.mark.parametrize(
    ("guide", "cause"),
    [
        (dict(json_schema={"type": "strin"}), "Invalid type: strin"),
        (dict(json_schema={"properties": {"a": {"maxLenght": 3}}}), "'maxLenght' at #/properties/a .*'maxLength'"),
        (dict(json_schema={"anyOf": [{}, {"items": {"nullable": True}}]}), "'nullable' at #/anyOf/1/items"),
        (dict(json_schema={"type": "array", "uniqueItems": True}), "'uniqueItems' at # is not supported"),
        (dict(json_schema={"items": {"x-guidance": {}}}), "'x-guidance' at #/items"),
        (dict(json_schema={"type": "string", "format": "postcode"}), "Unknown format: postcode"),
        (dict(json_schema={"type": "string", "minLength": 5, "maxLength": 2}), "Unsatisfiable"),
        (dict(json_schema={"$ref": "#/$defs/absent"}), "does not exist"),
        (dict(json_schema={"$ref": "#"}), "allows no output"),
        (
            dict(
                json_schema={"oneOf": [{"type": "integer"}, {"type": "number"}], "x-guidance": {"coerce_one_of": True}}
            ),
            "oneOf",
        ),
        (dict(regex="("), "unclosed group"),
        (dict(regex="a(?=b)"), "look-around"),
        (dict(regex=r"[^\s\S]"), "allows no output"),
        (dict(grammar='start: "a" absent'), 'unknown name: "absent"'),
        (dict(grammar='root ::= "a" absent'), "'absent' not found"),
        (dict(grammar="start: word\nword[temperature=0.5]: /a+/"), "use sampling.temperature"),
        (dict(grammar='start: %json {"typ": "string"}'), "did you mean 'type'"),
    ],
)
def test_a_bad_guide_is_refused_before_any_forward_pass(monkeypatch, guide, cause):
    engine = Engine(byte_target())
    monkeypatch.setattr(Target, "forward", lambda *_: pytest.fail("decoding began"))
    with pytest.raises(SpecloopError, match=f"(?s)prompt 1: sampling.{next(iter(guide))}.*{cause}"):
        engine.generate([[1], [2]], sampling=[Sampling(), Sampling(**guide)])


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('?start: "a"', "a"),
        ('!start: "a"', "a"),
        ('?start:"a"', "a"),
        ('start[capture]: "a"', "a"),
        ('// a comment\r\n?word: "a"\r\n  ?start : word\r\n', "a"),
        ('%import common.WS\n?start: "a" -> first', "a"),
        ('?start: "root ::= a"', "root ::= a"),
        ('start: "%json {"  // or %json {', "%json {"),
        ('start: word\nword[capture]: "temperature=" /temperature=/', "temperature=" * 2),
        ('?start: %json {"const": 1}', "1"),
        ('root ::= word\nword ::= "a"', "a"),
    ],
)
def test_each_form_of_a_grammar_is_taken(grammar, text):
    (output,) = Engine(byte_target()).generate([[1]], sampling=Sampling(grammar=grammar))
    assert (output.text, output.finish_reason) == (text, "stop")


def test_property_names_and_data_are_not_taken_for_keywords():
    schema = {"title": "T", "const": {"nullable": 1}, "properties": {"nullable": {"default": {"any": 0}}}}
    (output,) = Engine(byte_target()).generate([[1]], sampling=Sampling(json_schema=schema))
    assert "".join(output.text.split()) == '{"nullable":1}'


def test_a_target_needs_a_tokenizer_and_an_eos():
    without_eos = Target(tiny_model(vocab_size=258), tokenizer=TOKENIZER)
    without_eos.eos_ids = ()
    for target, cause in [(tiny_target(), "needs a tokenizer"), (without_eos, "eos_token_id")]:
        with pytest.raises(SpecloopError, match=cause):
            Engine(target).generate([[1]], sampling=Sampling(regex="a"))


def test_unguided_requests_do_not_need_llguidance(monkeypatch):
    for name in ("llguidance", "llguidance.hf"):
        monkeypatch.setitem(sys.modules, name, None)
    assert len(Engine(tiny_target()).generate([[1]], max_new_tokens=3)[0].token_ids) == 3
