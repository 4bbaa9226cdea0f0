"""Guided output is plain guided decoding's, and valid."""

import json
import re
from collections import Counter

import jsonschema
import pytest
import torch
from scipy.stats import chisquare

import specloop
from specloop import Chain, DraftModel, Engine, NGram, Sampling, StaticTree
from tests.guided.setting import EOS_IDS, TOKENIZER, allowed_after, byte_target, ids
from tests.models import last_sibling_is_right, perturbed, reference, scripted, static, tiny_model, tokens_of

PATTERN = r"([a-c]{2,3}-[0-9];){2,3}"
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 90}, "k": {"enum": ["up", "down"]}},
    "required": ["n", "k"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
LARK = 'start: "(" item "," item ")"\nitem: /[xy]/ | "[" /[xy]/ "]"'
GBNF = 'root ::= "<" [p-s] [p-s]? [p-s]? ">"'
GUIDES = [dict(regex=PATTERN), dict(json_schema=SCHEMA), dict(grammar=LARK), {}, dict(grammar=GBNF)]
PROMPTS = [ids(text) for text in ("ab-1;abc-2;", '{"n":12,"k":"up"}', "(x,[y])", "free", "q")]
SETTINGS = {"greedy": {}, "sampled": dict(temperature=1.2, top_k=4, repetition_penalty=1.3, seed=3)}
LENGTH = 22


def generate(engine, mode):
    return engine.generate(PROMPTS, max_new_tokens=LENGTH, sampling=[Sampling(**SETTINGS[mode], **g) for g in GUIDES])


@pytest.fixture(scope="module")
def plain():
    return {mode: generate(Engine(byte_target()), mode) for mode in SETTINGS}


@pytest.mark.parametrize("mode", SETTINGS)
def test_outputs_are_valid_and_end_with_the_grammar(plain, mode):
    by_regex, by_schema, by_lark, free, by_gbnf = plain[mode]
    assert re.fullmatch(PATTERN, by_regex.text)
    jsonschema.validate(json.loads(by_schema.text), SCHEMA)
    assert " " not in by_schema.text
    assert re.fullmatch(r"\(([xy]|\[[xy]\]),([xy]|\[[xy]\])\)", by_lark.text)
    assert re.fullmatch("<[p-s]{1,3}>", by_gbnf.text)
    for output in (by_regex, by_schema, by_lark, by_gbnf):
        assert output.finish_reason == "stop" and output.token_ids[-1] in EOS_IDS
    (alone,) = Engine(byte_target()).generate(PROMPTS[3:4], max_new_tokens=LENGTH, sampling=Sampling(**SETTINGS[mode]))
    assert free.token_ids == alone.token_ids


@pytest.mark.parametrize(
    ("mode", "shape", "batch_size"),
    [
        ("greedy", Chain(3), 4),
        ("sampled", StaticTree(), 4),
        ("greedy", StaticTree(), 1),
        ("sampled", Chain(3), 1),
        pytest.param("greedy", Chain(3), 1, marks=pytest.mark.slow),
        pytest.param("sampled", StaticTree(), 1, marks=pytest.mark.slow),
        pytest.param("greedy", StaticTree(), 4, marks=pytest.mark.slow),
        pytest.param("sampled", Chain(3), 4, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("drafter", ["ngram", "function", "illegal", "draft_model"])
def test_output_equals_plain_guided_decoding(plain, drafter, mode, shape, batch_size):
    target, expected = byte_target(), tokens_of(plain[mode])
    make = {
        "ngram": NGram,
        "function": lambda: scripted(PROMPTS, expected, last_sibling_is_right),
        "illegal": lambda: lambda history, depth: [ids("#") * depth, [260] * depth],
        "draft_model": lambda: DraftModel(perturbed(target.model)),
    }
    outputs = generate(Engine(target, drafter=make[drafter](), tree=shape, batch_size=batch_size), mode)
    assert tokens_of(outputs) == expected
    assert [output.finish_reason for output in outputs] == [output.finish_reason for output in plain[mode]]
    accepted = sum(sum(output.accepted_per_step) for output, guide in zip(outputs, GUIDES, strict=True) if guide)
    assert (accepted == 0) == (drafter == "illegal")


@pytest.mark.parametrize(("mode", "shape"), [("sampled", StaticTree()), ("greedy", specloop.DynamicTree())])
@pytest.mark.parametrize("kind", ["Eagle3", "MTP", "DFlash"])
def test_learned_drafters_are_constrained_through_a_reduced_vocabulary(plain, kind, mode, shape):
    """Even an untrained head guesses the tokens that the grammar forces, if its vocabulary holds them."""
    drafter = getattr(specloop, kind)(load_format="dummy", vocab_size=150)
    outputs = generate(Engine(byte_target(), drafter=drafter, tree=shape, batch_size=5), mode)
    assert tokens_of(outputs) == tokens_of(plain[mode])
    assert sum(outputs[1].accepted_per_step) >= 4


def test_padded_shapes_and_chunked_prompts_change_nothing(plain):
    target = byte_target()
    engine = Engine(target, drafter=DraftModel(target), tree=StaticTree(), batch_size=3, max_num_tokens=7)
    assert tokens_of(generate(static(engine), "sampled")) == tokens_of(plain["sampled"])


def test_greedy_output_equals_transformers_with_a_brute_force_mask():
    target, prompts = byte_target(), PROMPTS[:4]

    def masked(prompt):
        return lambda text, scores: scores.masked_fill(
            ~allowed_after(PATTERN, TOKENIZER.decode(text[0, len(prompt) :])), -torch.inf
        )

    expected = [reference(target.model, prompt, LENGTH, logits_processor=[masked(prompt)]) for prompt in prompts]
    assert {tokens[-1] for tokens in expected} == set(EOS_IDS)
    engine = Engine(target, drafter=DraftModel(perturbed(target.model)), tree=StaticTree(), batch_size=4)
    assert tokens_of(engine.generate(prompts, max_new_tokens=LENGTH, sampling=Sampling(regex=PATTERN))) == expected


def exact_distribution(pattern, prompt, temperature, text="", mass=1.0):
    logits = byte_target().model(torch.tensor([prompt + ids(text)])).logits[0, -1]
    p = (logits / temperature).masked_fill(~allowed_after(pattern, text), -torch.inf).softmax(0)
    found = {text: mass * float(p[EOS_IDS].sum())} if p[EOS_IDS].any() else {}
    for token in p[:256].nonzero()[:, 0].tolist():
        longer = text + TOKENIZER.decode([token])
        found |= exact_distribution(pattern, prompt, temperature, longer, mass * float(p[token]))
    return found


@pytest.mark.parametrize("drafter", ["draft_model", "partly_illegal"])
@pytest.mark.parametrize(
    ("verifier", "shape"),
    [
        ("Match", StaticTree(depth=2)),
        ("Rejection", StaticTree(depth=2)),
        ("Traversal", StaticTree(depth=2)),
        ("BlockVerification", Chain(2)),
    ],
)
@torch.inference_mode()
def test_sampled_output_follows_the_masked_distribution(verifier, shape, drafter):
    target, pattern, prompt, draws = byte_target(), "x[abc][ab]c?", ids("go"), 500
    exact = exact_distribution(pattern, prompt, 4.0)

    class Unconstrained(DraftModel):
        """Samples from a q that puts mass on forbidden tokens."""

        def propose(self, sequences, budget):
            def leak(logits, tree, nodes, d2t=None):
                return logits.masked_fill(~allowed_after("[abcz]", ""), -torch.inf)

            return super().propose(sequences, specloop.Budget(budget.shape, budget.depth, budget.draw, leak))

    drafter = (DraftModel if drafter == "draft_model" else Unconstrained)(perturbed(target.model, 0.3))
    engine = Engine(target, drafter=drafter, tree=shape, verifier=getattr(specloop, verifier)(), batch_size=draws)
    outputs = engine.generate([prompt] * draws, max_new_tokens=6, sampling=Sampling(temperature=4.0, regex=pattern))
    seen = Counter(output.text for output in outputs)
    assert set(seen) <= set(exact) and {output.finish_reason for output in outputs} == {"stop"}
    assert min(exact.values()) * draws > 5
    assert chisquare([seen[text] for text in exact], [p * draws for p in exact.values()]).pvalue > 1e-3


def test_constraining_the_drafter_raises_acceptance():
    class Unconstrained(DraftModel):
        def propose(self, sequences, budget):
            return super().propose(sequences, specloop.Budget(budget.shape, budget.depth, budget.draw))

    target = byte_target()
    constrained, free = (
        Engine(target, drafter=kind(target), tree=Chain(3), batch_size=3).generate(
            PROMPTS[:3], max_new_tokens=13, sampling=Sampling(regex="[a-c]{20}")
        )
        for kind in (DraftModel, Unconstrained)
    )
    assert tokens_of(constrained) == tokens_of(free)
    assert [output.emitted_per_step for output in constrained] == [[4, 4, 4]] * 3
    assert all(len(output.emitted_per_step) > 9 for output in free)


@pytest.mark.parametrize("verifier", ["Typical", "Relaxed"])
def test_the_most_lenient_lossy_rules_keep_to_the_grammar(verifier):
    options = dict(epsilon=0.0, delta=0.0) if verifier == "Typical" else dict(top_k=300, delta=1.0)
    engine = Engine(
        byte_target(),
        drafter=lambda history, depth: ids("a#a#")[:depth],
        verifier=getattr(specloop, verifier)(**options),
    )
    settings = [Sampling(regex="[ab]{7}", temperature=temperature) for temperature in (0, 1.0)]
    for output in engine.generate(PROMPTS[:2], sampling=settings):
        assert re.fullmatch("[ab]{7}", output.text) and output.finish_reason == "stop"


def test_an_unfinished_text_is_not_reported_as_stopped():
    (output,) = Engine(byte_target(), drafter=NGram()).generate(
        [ids("aaa")], max_new_tokens=5, sampling=Sampling(regex="a{9}")
    )
    assert (output.text, output.finish_reason) == ("aaaaa", "length")


def test_an_eos_that_is_also_text_ends_only_a_complete_output():
    (line_end,) = ids("\n")
    model = tiny_model(vocab_size=258, eos_token_id=line_end)
    model.lm_head.bias = torch.nn.Parameter(1e3 * (torch.arange(258) == line_end).double())
    engine = Engine(specloop.Target(model, tokenizer=TOKENIZER))
    (output,) = engine.generate([[1]], sampling=Sampling(regex="[a\n]{3}"))
    assert (output.token_ids, output.finish_reason) == (ids("aaa\n"), "stop")


def test_a_dead_end_fails_its_own_request(plain):
    engine = Engine(byte_target(), drafter=NGram(), batch_size=2)
    endless = Sampling(grammar='start: "ab" loop\nloop: loop "c"')
    settings = [endless, Sampling(regex=PATTERN), Sampling(regex=PATTERN)]
    failed, *others = engine.generate(PROMPTS[:1] * 3, max_new_tokens=LENGTH, sampling=settings)
    assert (failed.text, failed.finish_reason) == ("ab", "error")
    assert failed.error == "the grammar allows nothing as new token 2: no token can continue or end the text"
    assert tokens_of(others) == [plain["greedy"][0].token_ids] * 2
    deltas = engine.stream(PROMPTS[:1] * 2, max_new_tokens=LENGTH, sampling=settings[:2])
    assert [delta.index for delta in deltas if delta.is_dead_end] == [0]


def test_a_verifier_that_ignores_the_mask_fails_the_request():
    def accept_all(tree, p, q, rng):
        return list(range(len(tree))), int(p[-1].argmax())

    engine = Engine(byte_target(), drafter=lambda history, depth: ids("a#")[:depth], verifier=accept_all, batch_size=2)
    failed, free = engine.generate(PROMPTS[:2], max_new_tokens=7, sampling=[Sampling(regex="a+b"), Sampling()])
    assert (failed.finish_reason, free.finish_reason) == ("error", "length")
    assert re.fullmatch("a+b?", failed.text) and "which the grammar forbids" in failed.error
    assert sum(failed.emitted_per_step) == len(failed.token_ids) - 1
