"""After `isolate_requests`, a request drafts as it would on a fresh engine of its own."""

from contextlib import nullcontext

import pytest

import specloop
from specloop import Engine, Merged, SuffixDecoding, TokenRecycling
from tests.models import random_prompts, tiny_target

DRAFTERS = {
    "suffix": SuffixDecoding,
    "token_recycling": TokenRecycling,
    "merged": lambda: Merged(SuffixDecoding(), TokenRecycling()),
}


@pytest.mark.parametrize("name", DRAFTERS)
def test_no_request_changes_the_drafts_of_another(name):
    def outputs(prompts, *, isolated):
        engine = Engine(tiny_target(), drafter=DRAFTERS[name](), batch_size=2)
        if isolated:
            engine.drafter.isolate_requests()
        return [output.trees for output in engine.generate(prompts, max_new_tokens=16, trace=True)]

    first, second = random_prompts([4, 6])
    prompts = [first, second, first, second, first]
    alone = [outputs([prompt], isolated=False)[0] for prompt in prompts]
    assert outputs(prompts, isolated=True) == alone != outputs(prompts, isolated=False)


def test_a_drafter_with_a_memory_that_cannot_be_isolated_is_refused():
    class Remembering(specloop.NGram):
        remembers = None

        def forget_requests(self): ...

    specloop.NGram().isolate_requests()
    with pytest.raises(specloop.SpecloopError, match="share_drafter_memory"):
        Remembering().isolate_requests()


@pytest.mark.parametrize("remembers", [False, True])
def test_a_function_is_refused_if_it_keeps_what_it_sees(tmp_path, remembers):
    keeps = "TABLE[history[-1]] = history[0]" if remembers else "pass"
    source = f"TABLE = {{1: 2}}\ndef propose(history, most):\n    {keeps}\n    return [TABLE.get(history[-1], 0)]\n"
    (tmp_path / "table.py").write_text(source)
    drafter = Engine(tiny_target(), drafter=specloop.FunctionDrafter(f"{tmp_path}/table.py:propose")).drafter
    with pytest.raises(specloop.SpecloopError, match="remembers") if remembers else nullcontext():
        drafter.isolate_requests()
