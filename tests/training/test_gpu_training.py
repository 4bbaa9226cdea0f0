"""Training's GPU branches, on the simulated device."""

import gc

import pytest
import torch

from examples.medusa import Medusa
from specloop import (
    MTP,
    DFlash,
    DFlash2,
    DSpark,
    Eagle3,
    Engine,
    SpecloopError,
    Target,
    Training,
    TrainingData,
    train_drafter,
)
from specloop.core import masks
from specloop.target import offload
from specloop.training import loader, trainer
from tests.models import random_prompts, reference, tiny_model, tokens_of

pytestmark = pytest.mark.simulated_gpu

PROMPTS = random_prompts([3, 6])
BRIEF = dict(data=dict(prompts=random_prompts([3, 4, 5, 6, 7]), max_new_tokens=4), batch_size=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model(dtype=torch.float32).save_pretrained(path := tmp_path_factory.mktemp("target"))
    return path


@pytest.fixture
def target(folder, simulated_gpu):
    return Target.from_pretrained(folder, device="cuda")


def layer_bytes(target):
    """Of the memory under the layers' matrices, or 0 if they have none."""
    matrices = [weight for weight in target.held_model.model.layers.parameters() if weight.ndim > 1]
    return sum({weight.untyped_storage().data_ptr(): weight.untyped_storage().nbytes() for weight in matrices}.values())


def weights_of(model):
    return {name: weight.cpu() for name, weight in model.state_dict().items()}


def at_each_step(monkeypatch, look):
    """Fills a list with what `look` gives before each step."""
    seen, real = [], trainer.Trainer._step
    monkeypatch.setattr(trainer.Trainer, "_step", lambda *given: seen.append(look()) or real(*given))
    return seen


@pytest.mark.parametrize("kind", [Eagle3, MTP, DFlash, DFlash2, DSpark])
@pytest.mark.sample(1)
def test_steps_learn_what_a_cpus_do_from_pinned_batches_and_never_drain_the_gpu(
    train, folder, target, simulated_gpu, monkeypatch, kind
):
    options = dict(loss="lk_log", precision="full", optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1), **BRIEF)
    oracle = Target.from_pretrained(folder, device="cpu", matmul="torch")
    _, on_cpu = train(kind(vocab_size=40), folder="cpu", target=oracle, **options)
    real_step, real_fill, waits, pinned = trainer.Trainer._step, loader.Collator.fill, [], []

    def step(*given):
        counts = simulated_gpu.reset_counts()
        torch.cuda.set_sync_debug_mode("error")
        try:
            return real_step(*given)
        finally:
            torch.cuda.set_sync_debug_mode("default")
            waits.append(counts.waits)

    def fill(collator, batch, texts):
        pinned.append(batch.features.is_pinned() and batch.final.is_pinned() and batch.features.itemsize == 2)
        return real_fill(collator, batch, texts)

    monkeypatch.setattr(trainer.Trainer, "_step", step)
    monkeypatch.setattr(loader.Collator, "fill", fill)
    _, on_gpu = train(kind(vocab_size=40), target=target, **options)
    assert waits == [0, 1] and pinned == [True, True]  # that one is for the upload of the batch before
    assert on_gpu["history"] == [pytest.approx(entry, rel=1e-3) for entry in on_cpu["history"]]


def test_a_gradient_that_is_not_finite_is_named_by_its_step_and_never_saved(train, target, tmp_path):
    calls = []

    def loss(draft_logits, _target_logits):
        calls.append(None)
        return draft_logits.square().sum(1) * (torch.nan if len(calls) == 2 else 1)

    with pytest.raises(SpecloopError, match="not finite at step 2,"):
        train(Eagle3(passes=1), target=target, loss=loss, **{**BRIEF, "batch_size": 1})
    assert not (tmp_path / "run/training_state.pt").exists()


def test_a_mask_that_was_written_to_is_read_from_the_device():
    mask, values = masks.upload_mask(torch.tensor([True, False, True]), torch.device("cuda")), torch.arange(3).cuda()
    assert masks.select(values, mask).tolist() == [0, 2]
    mask[1:].logical_not_()
    assert masks.select(values, mask).tolist() == [0, 1]


@pytest.mark.slow
def test_the_layers_leave_the_gpu_and_come_back_as_they_were(train, folder, target, simulated_gpu, monkeypatch):
    before, size = weights_of(target.held_model), layer_bytes(target)
    seen = at_each_step(monkeypatch, lambda: layer_bytes(target))
    engine, _ = train(Eagle3(), target=target, epochs=2, **BRIEF)
    assert seen == [0] * 4 and layer_bytes(target) == size
    torch.testing.assert_close(weights_of(target.held_model), before, rtol=0, atol=0)
    expected = [reference(tiny_model(dtype=torch.float32), prompt, 4) for prompt in PROMPTS]
    assert tokens_of(engine.generate(PROMPTS, max_new_tokens=4)) == expected
    assert target.execution.startswith("fused") and simulated_gpu.counts.replays

    train(engine.drafter, folder="other", target=target, **BRIEF)  # `engine` now holds graphs
    assert seen[4:] == [size] * 2


def test_the_training_engines_own_graphs_are_captured_again(target, simulated_gpu, monkeypatch, tmp_path):
    engine = Engine(target, drafter=Eagle3(load_format="dummy"))
    expected = tokens_of(engine.generate(PROMPTS[:1], max_new_tokens=4))
    seen = at_each_step(monkeypatch, lambda: layer_bytes(target))
    data, training = TrainingData(**BRIEF["data"]), Training(max_steps=1)
    train_drafter(engine, folder=tmp_path / "run", data=data, training=training, cache_dir=tmp_path)
    counts = simulated_gpu.reset_counts()
    assert tokens_of(engine.generate(PROMPTS[:1], max_new_tokens=4)) == expected
    assert seen == [0] and counts.captures


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.sample(1)
def test_the_layers_come_back_after_an_error_whose_frames_hold_their_room(
    train, target, simulated_gpu, monkeypatch, error
):
    before, memory = weights_of(target.held_model), simulated_gpu.memory

    def fill_the_gpu():
        gc.collect()
        activations = torch.zeros(2**20, device="cuda")  # noqa: F841
        memory.total = memory.reserved
        raise error

    at_each_step(monkeypatch, fill_the_gpu)
    with pytest.raises(error):
        train(Eagle3(), target=target, **BRIEF)
    torch.testing.assert_close(weights_of(target.held_model), before, rtol=0, atol=0)


def test_layers_that_find_no_room_come_back_at_the_next_use(target, simulated_gpu):
    tokens, memory, size = torch.tensor(PROMPTS[1]), simulated_gpu.memory, layer_bytes(target)
    expected = target.read(tokens).logits
    gc.collect()
    used, total = memory.used, memory.total
    with (
        pytest.raises(SpecloopError, match="no room to take the target's layers back"),
        target.offload.on_host() as freed,
    ):
        assert freed == size == used - memory.used
        memory.total = memory.used + size // 2
    memory.total = total
    assert torch.equal(target.read(tokens).logits, expected) and layer_bytes(target) == size


@pytest.mark.parametrize(
    "use",
    [
        lambda target, tokens: target.read(tokens[0]).logits,
        lambda target, tokens: target.reference_logits(tokens),
        lambda target, tokens: target.held_model(tokens).logits,
        lambda target, tokens: torch.tensor(target.edited),
        lambda target, tokens: target.model.model.layers[0].mlp.up_proj.weight + 0,
    ],
    ids=["read", "reference_logits", "held_model", "edited", "model"],
)
@pytest.mark.sample(2)
def test_code_that_uses_the_target_meanwhile_gets_its_layers(target, use):
    tokens, size = torch.tensor(PROMPTS[:1]).cuda(), layer_bytes(target)
    with target.offload.on_host():
        assert not layer_bytes(target)
        found = use(target, tokens)
        assert layer_bytes(target) == size
    assert torch.equal(found, use(target, tokens))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantization"), [("llama", "fp8"), ("llama", "int8"), ("mixtral", None), ("gpt2", None)]
)
def test_other_kinds_of_layer_come_back_too(tmp_path, simulated_gpu, family, quantization):
    if quantization:
        pytest.importorskip("torchao")
    tiny_model(family, dtype=torch.bfloat16).save_pretrained(tmp_path)
    target = Target.from_pretrained(tmp_path, device="cuda", quantization=quantization)
    tokens = torch.tensor(PROMPTS[1])
    expected = target.read(tokens).logits
    gc.collect()
    used = simulated_gpu.memory.used
    with target.offload.on_host() as freed:
        assert used - simulated_gpu.memory.used == freed > 2 * 3 * 32 * 48  # the two MLPs alone, at a byte a weight
    assert torch.equal(target.read(tokens).logits, expected) and not target.edited


def test_a_layers_matrix_that_a_drafter_holds_stays(target):
    borrowed = target.held_model.model.layers[1].self_attn.k_proj.weight.detach()
    expected = borrowed.clone()
    with target.offload.on_host(keep=[borrowed]) as freed:
        assert freed and torch.equal(borrowed, expected)


def test_what_keeps_the_layers_on_the_gpu(folder, target, monkeypatch):
    assert target.offload.obstacle() is None
    cache = target.new_cache(slots=1, positions=4)
    assert "another engine" in target.offload.obstacle()
    del cache
    monkeypatch.setattr(offload, "free_memory", lambda device: 2 * layer_bytes(target))
    assert target.offload.obstacle() is None and "host's memory" in target.offload.obstacle(processes=2)
    second = Target(target.held_model)
    assert "other code holds the model" in target.offload.obstacle() == second.offload.obstacle()
    target = Target.from_pretrained(folder, device="cuda")
    assert target.model is target.held_model and "other code holds the model" in target.offload.obstacle()


@pytest.mark.parametrize("cause", ["each step computes them", "your own class", "other code holds the model"])
@pytest.mark.slow
def test_training_says_why_the_layers_stay(train, target, monkeypatch, capsys, cause):
    if cause == "other code holds the model":
        target = Target(tiny_model(dtype=torch.float32).cuda())
    size, drafter = layer_bytes(target), Medusa() if cause == "your own class" else Eagle3()
    seen = at_each_step(monkeypatch, lambda: layer_bytes(target))
    data = {**BRIEF["data"], "features": "recompute" if cause == "each step computes them" else "auto"}
    train(drafter, target=target, data=data, batch_size=2)
    assert seen == [size] * 2 and cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_head_is_compact_after_training_and_trains_again(train, folder, tmp_path):
    target = Target.from_pretrained(folder, device="cuda", dtype="bf16")
    first, _ = train(Eagle3(), target=target, **BRIEF)
    first.generate(PROMPTS[:1], max_new_tokens=3)
    assert {weight.dtype for weight in first.drafter.parameters()} == {torch.bfloat16}
    _, result = train(first.drafter, folder="again", target=target, **BRIEF)
    states = [torch.load(tmp_path / name / "training_state.pt")["weights"] for name in ("run", "again")]
    assert result["precision"] == "bf16" and {weight.dtype for weight in states[1].values()} == {torch.float32}
    assert not torch.equal(states[0]["head.norm.weight"], states[1]["head.norm.weight"])
