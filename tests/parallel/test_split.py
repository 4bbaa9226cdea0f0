"""Stages and shards against one process. Each layout is launched once, and runs every case."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.distributed as dist

from specloop import (
    MTP,
    Chain,
    DFlash,
    DraftModel,
    DynamicTree,
    Eagle3,
    NGram,
    Policy,
    Rejection,
    Sampling,
    SpecloopError,
    StaticTree,
)
from specloop.evaluation.likelihood import log_likelihoods
from specloop.parallel import Parallel
from tests.hybrids import tiny_hybrid
from tests.models import FAMILIES, perturbed, random_prompts, reference, static, tiny_model, tokens_of
from tests.parallel.ranks import launch

LAYOUTS = {
    "2 stages": dict(pipeline=2),
    "3 stages": dict(pipeline=3),
    "2 shards": dict(tensor=2),
    "2 stages of 2 shards": dict(pipeline=2, tensor=2),
}
VOCAB, LAYERS = 6, 4  # with six tokens, even a random head is often right
PROMPTS = random_prompts([7, 1, 4], vocab=VOCAB)
SAMPLED = Sampling(temperature=1.5, top_k=5, seed=3)
MIXED = [Sampling(), SAMPLED, Sampling(temperature=0.7, repetition_penalty=1.2)]
TAPS = [LAYERS, 0, 3, 1, 2]


def echoes(history, max_tokens):
    """A host drafter whose tree changes width from step to step."""
    return [history[-back:][:max_tokens] for back in range(1, 1 + len(history) % 4)]


def short_sighted():
    drafter = NGram()
    attach = drafter.attach
    drafter.attach = lambda *arguments: (attach(*arguments), setattr(drafter, "context_limit", 9))
    return drafter


class Fickle(Policy):
    """As one that goes by a clock, it would choose otherwise on each rank. The last rank's is the lone process's."""

    def attach(self, shape):
        self.shapes = [None, None, shape.within(depth=1), shape]
        self.step = dist.get_world_size() - 1 - dist.get_rank() if dist.is_initialized() else 0

    def choose(self, batch_size):
        return self.shapes[self.step % 4]

    def observe(self, report):
        self.step += 1


def whole():
    return tiny_model(vocab_size=VOCAB, num_hidden_layers=LAYERS)


DRAFTERS = {
    "ngram": NGram,
    "eagle3": lambda: Eagle3(load_format="dummy", vocab_size=5),
    "mtp": lambda: MTP(load_format="dummy"),
}
SHAPES = {"chain": Chain(depth=3), "tree": StaticTree([[0], [1], [0, 0], [0, 1], [1, 0]])}
CASES = {
    **{
        f"{drafter} {shape}": lambda drafter=drafter, shape=shape: dict(drafter=DRAFTERS[drafter](), tree=SHAPES[shape])
        for drafter in DRAFTERS
        for shape in SHAPES
    },
    "plain": dict,
    "dflash": lambda: dict(drafter=DFlash(load_format="dummy"), tree=DynamicTree(nodes=7, depth=3, top_k=2)),
    "draft model": lambda: dict(drafter=DraftModel(perturbed(whole())), verifier=Rejection(), tree=Chain(depth=2)),
    "policy": lambda: dict(drafter=DRAFTERS["eagle3"](), policy=Fickle()),
    "function": lambda: dict(drafter=echoes),
    "context limit": lambda: dict(drafter=short_sighted()),
}


def cases_of(layout):
    """Three stages and two shards leave out those that do not depend on the layout."""
    return {"2 stages": list(CASES), "2 stages of 2 shards": ["eagle3 tree"]}.get(layout, list(CASES)[:7])


def record(outputs):
    counts = [f"{count}_per_step" for count in ("emitted", "accepted", "proposed", "tried")]
    return [
        {key: getattr(output, key) for key in ["token_ids", "text", "finish_reason", *counts]} for output in outputs
    ]


def decode(parallel, folder, cases):
    def generate(target, sampling=MIXED, prompts=PROMPTS, mode=lambda engine: engine, **options):
        engine = mode(parallel.engine(target, batch_size=2, max_num_tokens=5, **options))
        return record(engine.generate(prompts, max_new_tokens=8, sampling=sampling))

    target = parallel.load_target(folder / "untied", dtype="float64")
    found = {case: generate(target, **CASES[case]()) for case in cases}
    found["greedy"] = generate(target, Sampling(), **CASES["eagle3 tree"]())
    found["static"] = generate(target, mode=static, **CASES["mtp chain"]())
    found["likelihoods"] = log_likelihoods(target, PROMPTS[0], PROMPTS[1:])
    found["cache"] = tuple(target.new_cache(slots=1, positions=3).kv.store.shape[:2])  # layers, KV heads
    found["weights"] = {name: weight.numel() for name, weight in target.model.named_parameters()}

    tied = parallel.load_target(folder / "tied", dtype="float64")
    found["tied"] = generate(tied, **CASES["eagle3 chain"]())
    if parallel.pipeline < 3:
        guide = Sampling(temperature=1, regex="(ab|c){3,5}!")
        found["grammar"] = generate(parallel.load_target("tiny", dtype="float64"), guide, ["ab", "cab"], drafter=echoes)

    with parallel.engine(target, drafter=(drafter := DRAFTERS["eagle3"]()), batch_size=2) as engine:
        stream = engine.stream(PROMPTS, max_new_tokens=4)
        next(stream)
        stream.cancel(1)
        found["read"] = target.read(torch.tensor(PROMPTS[0]), TAPS)  # between two steps
        found["stream"] = [(delta.index, delta.token_ids) for delta in stream]
        engine.sleep()
        requests = engine.make_requests(PROMPTS, max_new_tokens=4, sampling=SAMPLED)
        late = engine.run([replace(request, arrival=0.02 * index) for index, request in enumerate(requests)])
        found["arrivals"] = record(late.outputs)
    found["drafter"] = sum(weight.numel() for weight in drafter.parameters()), engine.drafter.taps
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    whole().save_pretrained(folder / "untied")
    tiny_model(vocab_size=VOCAB, num_hidden_layers=3, tie_word_embeddings=True).save_pretrained(folder / "tied")
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    return decode(Parallel(device="cpu"), folder, CASES)


@pytest.fixture(scope="module")
def ranks_of(folder, alone):
    return cache(lambda layout: succeeded(launch(lambda p: decode(p, folder, cases_of(layout)), **LAYOUTS[layout])))


def succeeded(results):
    assert all(isinstance(result, dict) for result in results), results
    return results


def test_the_single_process_is_a_fair_oracle(alone):
    assert [output["token_ids"] for output in alone["greedy"]] == [reference(whole(), p, 8) for p in PROMPTS]
    for case in [*CASES.keys() - {"plain"}, "tied", "grammar"]:
        accepted, tried = (sum(sum(o[f"{count}_per_step"]) for o in alone[case]) for count in ("accepted", "tried"))
        assert 0 < accepted < tried, case
    assert alone["context limit"][0]["proposed_per_step"][-3:] == [0, 0, 0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_has_the_single_process_tokens_and_counts(layout, ranks_of, alone):
    cases = [*cases_of(layout), "greedy", "static", "tied", "stream", "arrivals", *["grammar"] * (layout != "3 stages")]
    for found in ranks_of(layout):
        assert {case: found[case] for case in cases} == {case: alone[case] for case in cases}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_reads_the_logits_and_the_taps_of_every_stage(layout, ranks_of, alone):
    with torch.no_grad():
        expected = whole()(torch.tensor(PROMPTS[:1]), output_hidden_states=True)
    features = torch.cat([expected.hidden_states[tap] for tap in TAPS], dim=-1)
    for found in ranks_of(layout):
        torch.testing.assert_close(tuple(found["read"]), (expected.logits[:, -1:], features), atol=1e-5, rtol=0)
        assert found["likelihoods"] == pytest.approx(alone["likelihoods"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_last_rank_has_drafter_weights(layout, ranks_of, alone):
    *others, last = (found["drafter"] for found in ranks_of(layout))
    size, taps = alone["drafter"]
    assert size > 0 and last == (size, taps)
    assert set(others) == {(0, taps)}


def test_a_stage_holds_only_its_own_layers_and_their_cache(ranks_of, alone):
    shares = [("model.embed_tokens", "model.layers.0", "model.layers.1"), ("model.layers.2",), ("model.layers.3", "lm")]
    for found, share, layers in zip(ranks_of("3 stages"), shares, [2, 1, 1], strict=True):
        own = {name: size for name, size in alone["weights"].items() if name.startswith((*share, "model.norm"))}
        assert found["weights"] == own
        assert found["cache"] == (layers, 2)


def test_a_shard_holds_half_of_each_projection_and_of_the_heads(ranks_of, alone):
    for found in ranks_of("2 shards"):
        assert all(found["weights"][name] * 2 == size for name, size in alone["weights"].items() if "_proj" in name)
        assert found["cache"] == (LAYERS, 1)


WITHOUT_A_PLAN = {"gpt2", "gpt_oss", "opt"}
SOME_FAMILIES = ["gemma3_text", "deepseek_v3", "olmo2", "opt"]


@pytest.mark.parametrize("layout", ["2 stages", "2 shards"])
@pytest.mark.parametrize(
    "families",
    [SOME_FAMILIES, pytest.param([f for f in FAMILIES if f not in SOME_FAMILIES], marks=pytest.mark.slow)],
    ids=["some", "the rest"],
)
def test_families(layout, families, tmp_path):
    prompts, expected = random_prompts([9, 2]), {}
    for family in families:
        (model := tiny_model(family)).save_pretrained(tmp_path / family)
        refused = layout == "2 shards" and family in WITHOUT_A_PLAN
        expected[family] = "no plan" if refused else [reference(model, prompt, 6) for prompt in prompts]

    def tokens(parallel, family):
        try:
            target = parallel.load_target(tmp_path / family, dtype="float64")
        except SpecloopError as error:
            return "no plan" if "no tensor-parallel plan" in str(error) else str(error)
        engine = parallel.engine(target, drafter=DRAFTERS["eagle3"](), tree=SHAPES["tree"], batch_size=2)
        return [output.token_ids for output in engine.generate(prompts, max_new_tokens=6)]

    assert launch(lambda p: {family: tokens(p, family) for family in families}, **LAYOUTS[layout]) == [expected] * 2


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("nemotron_h", marks=pytest.mark.slow)])
def test_stages_of_a_hybrid(tmp_path, family):
    (model := tiny_hybrid(family, vocab_size=VOCAB)).save_pretrained(tmp_path)

    def generate(parallel):
        target = parallel.load_target(tmp_path, dtype="float64")
        engine = parallel.engine(target, batch_size=2, max_num_tokens=5, **CASES["eagle3 tree"]())
        return {"tokens": tokens_of(engine.generate(PROMPTS, max_new_tokens=12))}

    for found in succeeded(launch(generate, pipeline=2)):
        assert found["tokens"] == [reference(model, prompt, 12) for prompt in PROMPTS]
