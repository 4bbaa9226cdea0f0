"""Whole configurations, each drawn from a seed, against plain decoding. A failure prints what was drawn."""

import random
from dataclasses import replace
from functools import cache
from itertools import accumulate

import pytest

import specloop
from examples import rejection, successors
from examples.medusa import Medusa
from specloop import MTP, Chain, DFlash, DraftModel, DynamicTree, Eagle3, Engine, NGram, Sampling, StaticTree, Target
from specloop.target.tiny import tiny_tokenizer
from tests.engine.parts import Scripted
from tests.models import FAMILIES, in_mode, perturbed, reference, tiny_model, tokens_of
from tests.simulated_cuda import simulated_cuda

VOCAB = 7  # so small that a random head is often right; each token is one character
CONTEXT = 144  # just past the first bucket of padded shapes
DEEPEST = 4

SCORING = {
    "draft_model": lambda target: DraftModel(perturbed(target.model)),
    "eagle3": lambda target: Eagle3(load_format="dummy", vocab_size=VOCAB - 1),
    "mtp": lambda target: MTP(load_format="dummy"),
    "mtp by depth": lambda target: MTP(load_format="dummy", modules=DEEPEST),
    "dflash": lambda target: DFlash(load_format="dummy"),
    "medusa": lambda target: Medusa(),
    # With a memory of other requests, its drafts would depend on the schedule.
    "suffix": lambda target: specloop.SuffixDecoding(max_cached_tokens=0),
    "merged": lambda target: specloop.Merged(Eagle3(load_format="dummy"), specloop.SuffixDecoding(max_cached_tokens=0)),
}
DRAFTERS = SCORING | {
    "ngram": lambda target: NGram(),
    "successors": lambda target: successors.propose,
    "none": lambda target: None,
}
VERIFIERS = ["Match"] * 6 + ["Greedy", "Rejection", "BlockVerification", "Traversal", "Typical", "Relaxed", "user"]
MODES = ["trimmed", "padded", "graphs"]


def new_target(family, device="cpu"):
    limit = {} if "max_position_embeddings" in FAMILIES[family] else dict(max_position_embeddings=CONTEXT)
    return Target(tiny_model(family, vocab_size=VOCAB, **limit).to(device), tokenizer=tiny_tokenizer())


target_of = cache(new_target)


def draw_shape(rng, drafter):
    depth = rng.randint(1, DEEPEST)
    shapes = [Chain(depth), StaticTree(depth=depth)]
    if drafter in SCORING:
        floor = rng.choice([0.0, 0.1])
        shapes.append(DynamicTree(nodes=rng.randint(2, 12), depth=depth, top_k=rng.randint(1, 3), keep_above=floor))
    return rng.choice(shapes)


def draw_verifier(rng, drafter, shape):
    name = rng.choice(VERIFIERS)
    if name == "BlockVerification" and (shape.width > 1 or drafter in ("successors", "merged")):
        name = "Traversal"
    return rejection.verify if name == "user" else getattr(specloop, name)()


def draw_gates(rng, shape):
    return rng.choice(
        [
            *[{}] * 5,
            dict(max_concurrency=rng.randint(0, 2)),
            dict(policy=Scripted([rng.randint(0, shape.depth) for _ in range(5)])),
            dict(policy=specloop.DepthSchedule({1: shape.depth, 2: 1}), max_concurrency=rng.choice([None, 2])),
            dict(policy=specloop.AcceptanceGate(threshold=0.6, window=2, retry_after=2)),
            dict(policy=specloop.Adaptive()),
        ]
    )


def draw_sampling(rng, *, greedy):
    def some(**settings):
        return {name: value for name, value in settings.items() if rng.random() < 0.3}

    if greedy or rng.random() < 0.4:
        return Sampling(**some(repetition_penalty=1.5))
    filters = some(top_k=4, top_p=0.8, min_p=0.1, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.2)
    return Sampling(temperature=rng.choice([0.6, 1.5]), seed=rng.randrange(100), **filters)


def draw_prompts(rng):
    lengths = [rng.choice([1, 2, 3, 5, 5, 9, 17]) for _ in range(rng.randint(1, 4))]
    if rng.random() < 0.2:
        lengths[-1] = rng.choice([123, CONTEXT - 6])
    return [[rng.randrange(VOCAB) for _ in range(length)] for length in lengths]


def ending(target, request, tokens):
    """The tokens, text and finish reason of a request that would otherwise go on with `tokens`."""
    characters = "".join(target.tokenizer.convert_ids_to_tokens(tokens))
    room = request.limit - len(request.prompt_ids)
    for count in range(1, room + 1):
        text = characters[:count]
        found = [text.index(stop) for stop in request.sampling.stop if stop in text]
        if found or tokens[count - 1] in target.eos_ids:
            return tokens[:count], text[: min(found, default=count)], "stop"
    return tokens[:room], characters[:room], "length"


def check_counts(output, engine):
    """Each step's counts, worked out again from its tree and the text."""
    assert sum(output.emitted_per_step) == len(output.token_ids) - 1
    counts = output.emitted_per_step, output.accepted_per_step, output.tried_per_step, output.proposed_per_step
    firsts = list(accumulate([0, *output.emitted_per_step]))[:-1]
    for first, tree, emitted, accepted, tried, proposed in zip(firsts, output.trees, *counts, strict=True):
        tokens, parents, path = tree["tokens"], tree["parents"], tree["path"]
        *walked, last = output.token_ids[first : first + emitted + 1]
        assert [tokens[node] for node in path] == walked
        assert [parents[node] for node in path] == [-1, *path[:-1]]
        children = [token for token, parent in zip(tokens, parents, strict=True) if parent == path[-1]]
        assert (proposed, tried) == (len(tokens) - 1, emitted - 1 + bool(children))
        assert 1 <= emitted <= engine.tree.depth + 1
        # Only the end of a request leaves a step without a token of the target's own.
        cut_short = first + emitted + 1 == len(output.token_ids) and last in children
        assert emitted - 1 <= accepted <= emitted - 1 + cut_short
        if engine.verifier.identical:
            assert accepted == emitted - 1 + (last in children)


def check_configuration(monkeypatch, seed, backend):
    rng = random.Random(seed)
    family, name = rng.choice(list(FAMILIES)), list(DRAFTERS)[seed % len(DRAFTERS)]
    target, shape, prompts = target_of(family), draw_shape(rng, name), draw_prompts(rng)
    parts = dict(drafter=DRAFTERS[name](target), tree=shape, verifier=draw_verifier(rng, name, shape))
    samplings = [draw_sampling(rng, greedy=isinstance(parts["verifier"], specloop.Greedy)) for _ in prompts]
    new_tokens = rng.choice([1, 2, 7, 12, 12, 12]) if backend == "torch" else 5

    plain = Engine(target)
    texts = plain.generate(prompts, max_new_tokens=new_tokens, sampling=samplings)
    for prompt, sampling, tokens in zip(prompts, samplings, tokens_of(texts), strict=True):
        assert len(tokens) == min(new_tokens, target.context_limit - len(prompt))
        if not sampling.temperature:
            penalty = sampling.repetition_penalty
            assert tokens == reference(target.model, prompt, len(tokens), repetition_penalty=penalty)

    monkeypatch.setattr(target, "eos_ids", tuple(rng.sample(range(VOCAB), rng.choice([0, 0, 0, 1, 2]))))
    requests = []
    for request, output in zip(
        plain.make_requests(prompts, max_new_tokens=new_tokens, sampling=samplings), texts, strict=True
    ):
        stop = output.text[rng.randint(2, 8) :][: rng.randint(1, 4)] if rng.random() < 0.3 else ""
        limit = max(request.limit - rng.choice([0, 0, 3]), len(request.prompt_ids) + 1)
        requests.append(replace(request, sampling=replace(request.sampling, stop=stop or ()), limit=limit, trace=True))

    gates, mode = draw_gates(rng, shape), rng.choice(MODES if backend == "torch" else ["trimmed", "padded"])
    budgets = [2, 7, 24, 1024] if max(map(len, prompts)) < 100 else [48, 1024]
    schedule = dict(batch_size=rng.randint(1, 4), max_num_tokens=rng.choice(budgets), overlap=rng.random() < 0.5)
    print(family, name, parts, gates, mode, schedule, f"EOS {target.eos_ids}", *requests, sep="\n")
    if mode == "graphs":
        with simulated_cuda():
            on_gpu = new_target(family, "cuda")
            monkeypatch.setattr(on_gpu, "eos_ids", target.eos_ids)
            own_parts = parts | dict(drafter=DRAFTERS[name](on_gpu))
            schedule |= dict(overlap="auto", backend=rng.choice(["torch", "triton", "triton"]))
            engine = Engine(on_gpu, **own_parts, **gates, **schedule)
            run = engine.run(requests)
    else:
        engine = in_mode(mode, Engine(target, backend=backend, **parts, **gates, **schedule))
        run = engine.run(requests)

    if not any("expert" in key for key in FAMILIES[family]):  # in float64, routing to experts reads the device
        assert not any("cannot be captured" in note for note in engine.notes)
    greedy_is_exact = not isinstance(engine.verifier, specloop.Relaxed)
    for request, output, text in zip(requests, run.outputs, texts, strict=True):
        identical = engine.verifier.identical or (greedy_is_exact and not request.sampling.temperature)
        expected = ending(target, request, (text if identical else output).token_ids)
        assert (output.token_ids, output.text, output.finish_reason) == expected
        check_counts(output, engine)
    steps = [len(output.emitted_per_step) for output in run.outputs]
    assert max(steps) <= run.steps <= sum(steps) <= run.steps * engine.config.batch_size
    assert run.decode_tokens <= sum(sum(output.emitted_per_step) for output in run.outputs)
    if not gates:  # then the drafts do not depend on the schedule either, and a drafter's slips show in them
        assert run.outputs == Engine(target, **parts).run(requests).outputs


@pytest.mark.parametrize("seed", range(198))
@pytest.mark.sample(30)
def test_any_configuration(monkeypatch, seed):
    check_configuration(monkeypatch, seed, "torch")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1001, 1006))
def test_any_configuration_on_the_triton_back_end(monkeypatch, seed):
    pytest.importorskip("triton")
    check_configuration(monkeypatch, seed, "triton")
