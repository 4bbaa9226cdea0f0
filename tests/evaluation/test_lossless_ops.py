"""What the lossless check sees that a logit's tolerance hides: single ops, and the timed graphs and overlap."""

from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import count
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import specloop
from experiments.lossless_check import FAULTS, lowering_for_a_gpu, missing_every_32nd_entry
from specloop import Engine, Sampling, Target
from specloop.engine.results import StepResult
from specloop.evaluation.lossless import LosslessCheck
from specloop.evaluation.redecoding import Redecoder
from specloop.target import KVCache, ModelState, recurrent
from specloop.target.flat_block import FlatBlock
from tests.hybrids import HYBRIDS, tiny_hybrid
from tests.models import FAMILIES, perturbed, quick_first, random_prompts, tiny_model
from tests.parallel.ranks import launch

each_dtype = pytest.mark.parametrize("dtype", quick_first([torch.bfloat16, torch.float16]))
SAMPLED = Sampling(temperature=0.8, seed=2)


def engine_for(model, **settings):
    with lowering_for_a_gpu():
        target, draft = Target(model), Target(perturbed(model, 0.01))
    parts = {"drafter": specloop.DraftModel(draft), "tree": specloop.StaticTree(), "batch_size": 2}
    return Engine(target, **parts | settings)


def checks_of(engine, lengths=(33, 9, 40), tokens=12, sampling=SAMPLED):
    requests = engine.make_requests(random_prompts(lengths), max_new_tokens=tokens, sampling=sampling, trace=True)
    outputs = engine.run(requests).outputs
    return [check for check, _ in LosslessCheck(engine)(requests, outputs, outputs)]


def causes(checks):
    return {check.op_cause for check in checks} - {None}


def assert_sound(checks):
    assert not any(check.failed for check in checks) and all(check.repeated for check in checks)
    assert all(0 < check.op_ulps < 1 for check in checks)  # the limit is 2


@pytest.mark.sample(3)
@pytest.mark.parametrize("family", ["gemma2", "llama4_text", "deepseek_v3", "mistral", "gpt2", "gpt_oss", *HYBRIDS])
def test_sound_ops_lie_within_an_ulp_of_their_twins(family):
    make = tiny_model if family in FAMILIES else tiny_hybrid
    checks = checks_of(engine_for(make(family, dtype=torch.bfloat16)).variant(static=True), lengths=(13, 4), tokens=8)
    assert_sound(checks)
    assert all(check.attention_calls and bool(check.recurrent_calls) == (family in HYBRIDS) for check in checks)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"max_num_tokens": 16}, {"backend": "triton"}, {"drafter": specloop.NGram()}])
def test_sound_ops_pass_in_fp16_however_a_step_is_laid_out(settings):
    settings = {"drafter": specloop.TokenRecycling(), "batch_size": 3} | settings
    assert_sound(checks_of(engine_for(tiny_model(dtype=torch.float16), **settings), tokens=5))


@each_dtype
@pytest.mark.parametrize(("fault", "cause"), [*zip(FAULTS, ["attention", "attention", "input", "cache"], strict=True)])
def test_a_planted_fault_is_traced_to_its_op(dtype, fault, cause):
    engine = engine_for(tiny_model(dtype=dtype)).variant(static=True)
    with FAULTS[fault]():
        assert causes(checks_of(engine, lengths=(33, 40))) == {cause}


@pytest.mark.slow
def test_a_compiled_target_is_witnessed(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # Inductor would take a minute
    target = Target(tiny_model(dtype=torch.bfloat16, num_hidden_layers=1), compile=True)
    assert_sound(checks_of(Engine(target, drafter=specloop.TokenRecycling()), lengths=[9]))


@pytest.mark.parametrize("layout", quick_first(["pipeline", "tensor"]))
def test_every_rank_of_a_split_target_learns_of_the_first_ranks_fault(tmp_path, layout):
    tiny_model().save_pretrained(tmp_path)

    def work(parallel):
        target = parallel.load_target(tmp_path, dtype="bfloat16")
        engine = parallel.engine(target, drafter=specloop.TokenRecycling())
        sound = checks_of(engine, lengths=[40], tokens=8)
        with nullcontext() if target.replica.leads else missing_every_32nd_entry():
            return sound, checks_of(engine, lengths=[40], tokens=8)

    (sound, spoilt), leaders = launch(work, **{layout: 2})
    assert (sound, spoilt) == leaders and causes(spoilt) == {"attention"}
    assert_sound(sound)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "settings",
    [
        {"policy": specloop.DepthSchedule({1: 4, 2: 1}), "overlap": True},
        {"max_concurrency": 1},
        {"max_kv_tokens": 30},
        {"drafter": specloop.NGram(), "max_num_tokens": 12},
    ],
)
def test_the_passes_have_the_timed_shapes_and_padding(settings):
    engine = engine_for(tiny_model(dtype=torch.bfloat16), **settings).variant(static=True)
    forward, passes = engine.target.forward, []

    def noted(cache, blocks, *others, **options):
        if any((block.tokens >= 0).any() for block in blocks):  # with overlap, a last step may be idle
            passes.append([(block.first_row, block.tokens.tolist()) for block in blocks])
        return forward(cache, blocks, *others, **options)

    prompts = [[1, 2, 3, 1, 2, 4, 1], [5] * 4, [6, 7]]
    requests = engine.make_requests(prompts, max_new_tokens=[6, 14, 9], trace=True)
    with mock.patch.object(engine.target, "forward", noted):
        run = engine.run(requests)
        timed, passes = passes, []
        redecoder = Redecoder(engine, requests, run.outputs, run.treatment.kv_tokens)
        redecoder.witnessed()
        redecoder.as_timed()
    assert passes == timed * 2


def test_every_layer_gets_its_turn_in_a_large_batch():
    """Each row has one twin a step, and one cached value of the last layer is off by an ulp."""
    engine = engine_for(tiny_model(dtype=torch.bfloat16, num_hidden_layers=3), batch_size=9, tree=specloop.Chain(1))
    keep_path = KVCache.keep_path

    def spoil(cache, *arguments):
        keep_path(cache, *arguments)
        if len(cache.store) == 3 and 4 in cache.runs:
            cache.store[2, 0, cache.runs[4].start, -1:].view(torch.int16).add_(1)

    with mock.patch.object(KVCache, "keep_path", spoil):
        checks = checks_of(engine, lengths=[3] * 9, tokens=10)
    assert [check.op_cause for check in checks] == [None] * 4 + ["cache"] + [None] * 4


def forgetting_the_last_node(commit):
    return lambda states, nodes, path, count, **options: commit(
        states, nodes, path, (count - 1).clamp(min=0), **options
    )


def seeing_siblings(op):
    def spoilt(*arguments, **options):
        *others, visible = arguments
        return op(*others, torch.ones_like(visible).tril() & visible.any(2, keepdim=True), **options)

    return spoilt


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("op", "spoil", "cause"),
    [
        ("tree_scan", seeing_siblings, "recurrence"),
        ("tree_convolution", seeing_siblings, "recurrence"),
        ("commit_convolution", forgetting_the_last_node, "cache"),
        ("commit_scan", forgetting_the_last_node, "cache"),
    ],
)
def test_a_fault_of_a_recurrent_layer_is_caught(op, spoil, cause):
    engine = engine_for(tiny_hybrid(dtype=torch.bfloat16), drafter=specloop.TokenRecycling())
    with mock.patch.object(recurrent, op, spoil(getattr(recurrent, op))):
        assert causes(checks_of(engine, lengths=[9], tokens=20)) == {cause}


def test_a_native_program_in_bf16_is_held_to_every_bit():
    target = Target(tiny_model(dtype=torch.bfloat16))
    if "native" not in target.matmul:
        pytest.skip("needs a C compiler")
    engine = Engine(target, drafter=specloop.DraftModel(target), tree=specloop.Chain(3))
    (sound,) = checks_of(engine, lengths=[33])
    assert (sound.failed, sound.error, sound.attention_calls) == (False, 0, 0)
    keep_path = KVCache.keep_path

    def spoil(cache, *arguments):
        keep_path(cache, *arguments)
        cache.store[-1, 0, cache.runs[0].start + 31] *= 1.05

    with mock.patch.object(KVCache, "keep_path", spoil):
        (spoilt,) = checks_of(engine, lengths=[33])
    assert set(spoilt.faults) == {"target"} and 0 < spoilt.error < sound.tolerance


@pytest.mark.parametrize("overlap", [True, False])
def test_a_fault_that_needs_overlap_is_caught_where_steps_overlap(overlap):
    unread, (start, wait, keep_path) = set(), (StepResult.__init__, StepResult.wait, ModelState.keep_path)
    with ExitStack() as stack:
        for kind, name, function in [
            (StepResult, "__init__", lambda result, *given: unread.add(result) or start(result, *given)),
            (StepResult, "wait", lambda result: unread.remove(result) or wait(result)),
            (ModelState, "keep_path", lambda *given: None if unread else keep_path(*given)),
        ]:
            stack.enter_context(mock.patch.object(kind, name, function))
        (check,) = checks_of(engine_for(tiny_model(dtype=torch.bfloat16), overlap=overlap), lengths=[9], tokens=20)
    assert (check.op_cause, check.overlap) == ("cache" if overlap else None, overlap)


@pytest.fixture
def one_sdpa_kernel():
    """A simulated graph chooses SDPA's kernel anew at each replay, where a real one keeps that of its capture."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def on_the_gpu(**settings):
    target = Target(tiny_model(dtype=torch.bfloat16, num_hidden_layers=1).cuda())
    return Engine(target, **{"drafter": specloop.TokenRecycling(), "tree": specloop.StaticTree(), **settings})


def repeat_last(history, max_tokens):
    return history[-1:] * min(max_tokens, 1 + len(history) % 3)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 2},
        pytest.param({"batch_size": 3, "max_num_tokens": 16, "backend": "torch"}, marks=pytest.mark.slow),
        pytest.param({"drafter": repeat_last}, marks=pytest.mark.slow),
        pytest.param({"batch_size": 2, "policy": specloop.DepthSchedule({1: 2})}, marks=pytest.mark.slow),
    ],
)
def test_the_graphs_give_the_witnessed_bits(one_sdpa_kernel, settings):
    checks = checks_of(on_the_gpu(**settings), lengths=(9, 4, 6), tokens=5)
    assert_sound(checks)
    assert all(check.graphs and check.overlap == ("drafter" not in settings) for check in checks)
    assert all(check.attention_calls for check in checks)


@pytest.mark.slow
@pytest.mark.simulated_gpu
def test_a_hybrid_passes_through_its_graphs():
    target = Target(tiny_hybrid(dtype=torch.float16).cuda())
    engine = Engine(target, drafter=specloop.TokenRecycling(), tree=specloop.StaticTree(), batch_size=2)
    checks = checks_of(engine, lengths=(9, 4), tokens=3)
    assert_sound(checks)
    assert all(check.graphs and check.recurrent_calls for check in checks)


def test_answers_of_one_token_have_no_tree_to_check():
    (check,) = checks_of(engine_for(tiny_model(dtype=torch.bfloat16), overlap=True), lengths=[4], tokens=1)
    assert (check.failed, check.tokens, check.attention_calls) == (False, 1, 0)


@pytest.mark.simulated_gpu
def test_a_fault_that_only_a_graph_holds_is_caught(one_sdpa_kernel):
    engine, sound = on_the_gpu(backend="torch", tree=specloop.Chain(2), drafter=specloop.LayerSkip()), FlatBlock.bias
    with missing_every_32nd_entry():
        spoilt = FlatBlock.bias

    def bias(*given):
        return (spoilt if torch.cuda.is_current_stream_capturing() else sound)(*given)

    with mock.patch.object(FlatBlock, "bias", bias):
        reaches_the_entry, stops_short = checks_of(engine, lengths=[33, 9], tokens=4)
    assert reaches_the_entry.rerun_fault == 1 and stops_short.faults == {}
    assert reaches_the_entry.op_cause in (None, "timed")  # the timed graphs held it too, and may have changed a token


def test_kernels_that_do_not_repeat_themselves_are_not_blamed_on_overlap():
    engine, calls = engine_for(tiny_model(dtype=torch.float32), overlap=True), count()
    forward = engine.target.forward

    def unsteady(*given, **options):
        outputs = forward(*given, **options)
        return [output._replace(logits=output.logits + 1e-6 * (next(calls) % 97)) for output in outputs]

    with mock.patch.object(engine.target, "forward", unsteady):
        (check,) = checks_of(engine, lengths=[9], tokens=6)
    assert (check.failed, check.unsteady, check.overlap) == (False, True, False)
