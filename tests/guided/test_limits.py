"""A guide that would crash or stall llguidance is refused first, and one that is compiled is found ready."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from specloop import Engine, Sampling, SpecloopError
from specloop.guided import compile_grammar, grammar, limits
from tests.guided.setting import byte_target


def chain(length, link=lambda reference: reference, *, last=None, name="#/$defs/{}".format):
    links = {f"n{index}": link({"$ref": name(f"n{index + 1}")}) for index in range(length)}
    return {"$ref": name("n0"), "$defs": links | {f"n{length}": last or {"type": "integer"}}}


def anchored(length):
    schema = chain(length, name="#{}".format)
    return schema | {"$defs": {name: each | {"$anchor": name} for name, each in schema["$defs"].items()}}


def in_object(schema):
    return {"type": "object", "properties": {"a": schema}}


def rules(length, form="r{}: r{}", start="start: r0", end='r{}: "a"'):
    return "\n".join([start, *(form.format(index, index + 1) for index in range(length)), end.format(length)])


def nested(depth):
    return '{"items":' * depth + "{}" + "}" * depth


REFUSED = {
    "refs": (dict(json_schema=chain(2000)), r"chain of \$refs"),
    "refs in objects": (dict(json_schema=chain(200, in_object)), r"chain of \$refs"),
    "a cycle of refs": (dict(json_schema=chain(2000, last={"$ref": "#/$defs/n0"})), r"chain of \$refs"),
    "escaped refs": (dict(json_schema=chain(2000, name="#/%24defs/{}".format)), r"chain of \$refs"),
    "anchors": (dict(json_schema=anchored(2000)), r"chain of \$refs"),
    "properties": (dict(json_schema={"properties": {f"p{index}": {} for index in range(5000)}}), "5,000 properties"),
    "required": (dict(json_schema={"required": [f"p{index}" for index in range(5000)]}), "5,000 properties"),
    "patterns": (dict(json_schema={"patternProperties": {f"^{n}b": {} for n in range(500)}}), "500 patternProperties"),
    "a pattern": (dict(json_schema={"pattern": "a?" * 50_000}), "characters of regex"),
    "nesting": (dict(json_schema=nested(100)), "nested deeper"),
    "nesting past Python's": (dict(json_schema=nested(20_000)), "nested"),
    "size": (dict(json_schema={"const": "a" * 2**18}), "characters, and the limit is 262,144"),
    "regex": (dict(regex="a?" * 50_000), "characters of regex"),
    "rules": (dict(grammar=rules(5000)), "chain of rules"),
    "terminals": (dict(grammar=rules(5000, "R{}: R{}", "start: R0", 'R{}: "a"')), "chain of rules"),
    "alternatives": (dict(grammar=rules(5000, 'r{}: "b" // c\n\n  | r{}')), "chain of rules"),
    "brackets": (dict(grammar=rules(100, "r{}: (((((((r{})))))))")), "chain of rules"),
    "GBNF": (dict(grammar=rules(500, 'r{} ::= "a" r{}', "root ::= r0", 'r{} ::= "a"')), "chain of rules|invalid GBNF"),
    "a long rule": (dict(grammar="start: A\nA: " + '"a"? ' * 40_000), "in one rule"),
    "JSON in Lark": (dict(grammar=f"start: %json {nested(20_000)}"), "nested deeper"),
    "blank lines": (dict(grammar="\n" * 200_000), "must be Lark"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_guide_past_a_limit_never_reaches_llguidance(monkeypatch, name):
    guide, cause = REFUSED[name]
    monkeypatch.setattr("llguidance.LLMatcher", None)
    with pytest.raises(SpecloopError, match=cause):
        compile_grammar(byte_target(), Sampling(**guide))


def test_guides_at_the_limits_compile_within_a_threads_stack():
    most = limits.MAX_CHAIN
    flat = {f"n{index}": {"const": index} for index in range(1000)}
    guides = [
        dict(json_schema=chain(most - 3)),
        dict(json_schema=chain(most // 3 - 1, in_object)),
        dict(json_schema=chain(most // 2 - 2, lambda each: {"allOf": [each], "type": "integer"})),
        dict(json_schema={"anyOf": [{"$ref": f"#/$defs/{name}"} for name in flat], "$defs": flat}),
        dict(json_schema=in_object({"$ref": "#"})),
        dict(json_schema=anchored(3)),
        dict(grammar=rules(most - 2)),
    ]
    with ThreadPoolExecutor(1) as pool:
        for guide in guides:
            assert pool.submit(compile_grammar, byte_target(), Sampling(**guide)).result().start().allowed


def test_a_request_made_on_another_thread_is_ready_and_its_grammar_goes_with_it(monkeypatch):
    engine = Engine(byte_target())
    with ThreadPoolExecutor(1) as pool:
        requests = pool.submit(engine.make_requests, [[1]], sampling=Sampling(regex="ready")).result()
    monkeypatch.setattr(grammar, "_new_matcher", lambda *_: pytest.fail("it was compiled again"))
    assert engine.run(requests).outputs[0].text == "ready"
    held = weakref.ref(requests.pop().compiled)
    gc.collect()
    assert held() is None
