"""The engine on a real CUDA device, where there is one, and on the simulated one. No Hydra, and no download."""

import pytest
import torch

import specloop
from specloop import Engine, Sampling
from specloop.engine.cuda_graphs import CudaCapture, Graphs
from specloop.evaluation.divergence import find_divergence
from tests.host_reads import guard_steps, no_synchronisation
from tests.hybrids import HYBRIDS, tiny_hybrid
from tests.models import FAMILIES, perturbed, random_prompts, reference, tiny_model, tokens_of

PROMPTS = [prompt * 2 for prompt in random_prompts([1, 5, 17, 3])]


@pytest.fixture(autouse=True, params=[pytest.param("real", marks=pytest.mark.gpu), "simulated"])
def card(request):
    if request.param == "simulated":
        request.getfixturevalue("simulated_gpu")


def engine_on_gpu(model, drafter="DraftModel", tree="StaticTree", verifier="Match", **settings):
    options = {"DraftModel": dict(name=perturbed(model)), "NGram": {}}.get(drafter, dict(load_format="dummy"))
    parts = dict(tree=getattr(specloop, tree)(), verifier=getattr(specloop, verifier)())
    return Engine(
        specloop.Target(model), drafter=getattr(specloop, drafter)(**options), batch_size=3, **parts, **settings
    )


def as_loaded(model):
    """With the grouped experts that a checkpoint gets. `tiny_model` asks for eager ones, to serve float64."""
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        model.config._experts_implementation = "grouped_mm"
    return model.cuda()


@pytest.mark.sample(1)
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_equals_generate(family):
    model = tiny_model(family).cuda()
    engine = engine_on_gpu(model)
    assert engine.config.backend == "triton"
    assert tokens_of(engine.generate(PROMPTS, max_new_tokens=20)) == [reference(model, p, 20) for p in PROMPTS]


@pytest.mark.sample(1)
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_equals_generate(family):
    """In float32, since a recurrent state in float64 does without the kernels."""
    model = tiny_hybrid(family, dtype=torch.float32)
    expected = [reference(model, prompt, 12) for prompt in PROMPTS]
    engine = engine_on_gpu(as_loaded(model), tree="Chain")
    outputs = engine.generate(PROMPTS, max_new_tokens=12)
    assert tokens_of(outputs) == expected and engine.notes == []
    accepted = {count for output in outputs for count in output.accepted_per_step}
    assert len(accepted) > 1  # so states were rolled back to different depths


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_sampled_output_differs_from_plain_only_at_near_ties(family, dtype):
    engine = engine_on_gpu(as_loaded(tiny_model(family, dtype=dtype)))
    requests = engine.make_requests(PROMPTS, max_new_tokens=30, sampling=Sampling(temperature=0.8, top_p=0.9))
    plain, outputs = Engine(engine.target).run(requests).outputs, engine.run(requests).outputs
    for request, expected, output in zip(requests, plain, outputs, strict=True):
        divergence = find_divergence(engine.target, request, output.token_ids, expected.token_ids)
        assert divergence is None or divergence.kind != "fault"


PARTS = [
    ("NGram", "StaticTree", "Match"),
    ("DraftModel", "StaticTree", "Rejection"),
    ("DraftModel", "Chain", "BlockVerification"),
    ("Eagle3", "DynamicTree", "Match"),
    ("Eagle3", "StaticTree", "Traversal"),
    ("MTP", "Chain", "Typical"),
    ("DFlash", "DynamicTree", "Relaxed"),
]


@pytest.mark.sample(1)
@pytest.mark.parametrize("parts", PARTS)
def test_graphs_and_overlap_change_nothing(monkeypatch, parts):
    model, runs, replays, replay = tiny_model().cuda(), [], [], Graphs.replay
    monkeypatch.setattr(Graphs, "replay", lambda *arguments: (replays.append(1), replay(*arguments))[1])
    for graphs, overlap in [(False, False), (True, False), (False, True), (True, True)]:
        replays.clear()
        engine = engine_on_gpu(model, *parts, graphs=graphs, overlap=overlap, max_num_tokens=32)
        runs.append(engine.generate(PROMPTS, max_new_tokens=20, sampling=Sampling(temperature=0.8), trace=True))
        assert engine.notes == [] and bool(replays) == graphs
    assert runs[1:] == runs[:1] * 3


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_routed_experts_run_in_the_graph(family, dtype):
    model = as_loaded(tiny_model(family, dtype=dtype))
    captured, eager = (engine_on_gpu(model, "NGram", graphs=graphs) for graphs in (True, False))
    outputs = tokens_of(captured.generate(PROMPTS, max_new_tokens=12))
    assert captured.notes == []
    assert outputs == tokens_of(eager.generate(PROMPTS, max_new_tokens=12))
    if dtype == torch.float32:
        assert outputs == [reference(tiny_model(family, dtype=dtype).cuda(), prompt, 12) for prompt in PROMPTS]


def test_an_invalidated_capture_leaves_the_device_usable():
    recorder, x = CudaCapture(torch.device("cuda")), torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="captur"):
        recorder.record(lambda: (x + 1, torch.cuda.is_current_stream_capturing() and x.sum().item()))
    replay, doubled = recorder.record(lambda: 2 * x)
    x.normal_()
    replay()
    assert torch.equal(doubled, 2 * x)


def test_sleep_returns_the_memory():
    engine = engine_on_gpu(tiny_model().cuda(), "Eagle3", "DynamicTree")
    before = engine.generate(PROMPTS, max_new_tokens=8)
    awake = torch.cuda.memory_allocated()
    engine.sleep()
    assert torch.cuda.memory_allocated() < awake
    assert engine.generate(PROMPTS, max_new_tokens=8) == before


@pytest.mark.sample(1)
@pytest.mark.parametrize("parts", PARTS)
def test_the_step_never_waits_for_the_device(monkeypatch, parts):
    engine = engine_on_gpu(tiny_model(dtype=torch.bfloat16).cuda(), *parts, graphs=False)
    options = dict(max_new_tokens=8, sampling=Sampling(temperature=0.8, top_k=9))
    warm = engine.generate(PROMPTS, **options)
    steps = guard_steps(monkeypatch, no_synchronisation)
    assert engine.generate(PROMPTS, **options) == warm
    assert steps


@pytest.mark.sample(0)
@pytest.mark.parametrize("drafter", ["Eagle3", "MTP", "DFlash"])
def test_training_lowers_the_loss(tmp_path, drafter):
    target = specloop.Target(tiny_model(dtype=torch.bfloat16).cuda())
    engine = Engine(target, drafter=getattr(specloop, drafter)(vocab_size=40), tree=specloop.DynamicTree())
    data = specloop.TrainingData(prompts=random_prompts([5] * 40), max_new_tokens=12)
    history = specloop.train_drafter(engine, folder=tmp_path, data=data, cache_dir=tmp_path)["history"]
    assert history[-1]["loss"] < history[0]["loss"]


def test_a_long_prompt_builds_no_cudnn_plan():
    """On the torch back end, since Triton's prefill calls no SDPA."""
    target = specloop.Target(tiny_model(dtype=torch.bfloat16, max_position_embeddings=512).cuda())
    engine = Engine(target, backend="torch")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        engine.generate(random_prompts([300]), max_new_tokens=1)
    names = [event.name for event in profile.events() if "scaled_dot_product" in event.name]
    assert names and not any("cudnn" in name for name in names)
