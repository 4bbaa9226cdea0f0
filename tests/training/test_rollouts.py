import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from specloop import (
    MTP,
    Chain,
    DFlash,
    DraftModel,
    DynamicTree,
    Eagle3,
    Engine,
    NGram,
    Sampling,
    SpecloopError,
    Target,
    TrainingData,
)
from specloop.rollouts import shards as rollouts
from specloop.rollouts.replay import Recording, replay
from specloop.rollouts.shards import roll_out, shard_requests
from specloop.rollouts.store import Store
from specloop.training.sources import gather
from tests.models import perturbed, random_prompts, reference, static, tiny_model, tiny_target

PROMPTS = random_prompts([3, 1, 9, 4, 6, 2, 7, 5, 8, 3, 4])


@pytest.fixture
def roll(tmp_path):
    def run(target=None, taps=(0, 1, 2), prompts=PROMPTS, said=None, **options):
        target, data = target or tiny_target(), TrainingData(**{"max_new_tokens": 6, "batch_size": 2, **options})
        shards = shard_requests(gather(target, prompts, data).requests, 2)
        say = ([] if said is None else said).append
        rolled, _ = roll_out(
            Engine(target, max_num_tokens=5),
            shards,
            taps,
            Store(tmp_path, target),
            say,
            batch_size=data.batch_size,
            features=data.features,
        )
        return [text for group in rolled for text in group]

    return run


@pytest.fixture
def answered(monkeypatch):
    """The shards that the target has had to answer."""
    keys, real = [], rollouts._answer
    monkeypatch.setattr(rollouts, "_answer", lambda *given: (keys.append(given[1].key), real(*given)))
    return keys


@pytest.mark.parametrize("way", ["while decoding", "added later", "recompute"])
def test_answers_and_features_are_transformers_own(roll, way):
    model = tiny_model("opt")
    model.generation_config.eos_token_id = reference(model, PROMPTS[0], 3)[-1]
    target = Target(model)
    if way == "added later":
        roll(target, taps=[1])
    texts = roll(target, features="recompute" if way == "recompute" else "disk")
    assert len(texts) == 9 and len({int(text.supervised.sum()) for text in texts}) > 1
    for text in texts:
        assert text.tokens[text.supervised].tolist() == reference(model, text.tokens[~text.supervised].tolist(), 6)
        states = model(text.tokens[None, :-1], output_hidden_states=True).hidden_states
        torch.testing.assert_close(
            text.features(target, [2, 0, 1]), [states[tap][0] for tap in (2, 0, 1)], rtol=0, atol=1e-5
        )
        assert bool(text.stored) == (way != "recompute")


def test_the_cache_is_keyed_by_all_that_shapes_it(roll, answered):
    roll()
    assert len(answered) == 3
    roll(Target(tiny_model()), taps=[2], prompts=PROMPTS[::-1], seed=0)
    assert len(answered) == 3
    edited = tiny_model()
    edited.model.layers[1].mlp.up_proj.weight.data[[0, 1]] = edited.model.layers[1].mlp.up_proj.weight.data[[1, 0]]
    for change in [
        dict(max_new_tokens=7),
        dict(max_length=12),
        dict(temperature=0.5),
        dict(temperature=0.5, seed=1),
        dict(prompts=[[*prompt, 0] for prompt in PROMPTS]),
        dict(target=Target(edited)),
        dict(target=tiny_target(rms_norm_eps=0.1)),
        dict(target=tiny_target(dtype=torch.float32)),
    ]:
        before = len(answered)
        roll(**change)
        assert len(answered) > before, change


def test_an_interrupted_job_keeps_its_finished_shards(roll, answered, monkeypatch, tmp_path):
    real = Store.write

    def failing(path, **tensors):
        if len(answered) == 2:
            raise KeyboardInterrupt
        real(path, **tensors)

    monkeypatch.setattr(Store, "write", staticmethod(failing))
    with pytest.raises(KeyboardInterrupt):
        roll()
    assert len(roll()) == 9
    assert len(answered) == 4 and len(set(answered)) == 3 and not list(tmp_path.rglob("*.tmp"))


def test_jobs_that_share_the_cache_do_each_shard_once(roll, answered):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(roll, [Target(tiny_model()) for _ in range(3)]))
    assert len(answered) == 3
    assert len({str([text.tokens.tolist() for text in texts]) for texts in results}) == 1


@pytest.mark.parametrize("kind", ["answers", "tap1"])
def test_a_damaged_file_is_made_again_once_deleted(roll, tmp_path, kind):
    roll()
    path = next(tmp_path.rglob(f"*.{kind}.safetensors"))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(SpecloopError, match=f"{path.name}.*delete this cache file"):
        roll()
    path.unlink()
    assert len(roll()) == 9


def test_the_disk_need_is_stated_first_and_a_short_disk_is_spared(roll, monkeypatch, answered):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(SpecloopError, match=r"need up to .* GB .*features=recompute"):
        roll(features="disk")
    assert not answered
    said = []
    assert not any(text.stored for text in roll(said=said))
    assert "need up to" in said[0] and "not kept" in said[0]


def test_memory_is_estimated_before_anything_is_allocated(roll, monkeypatch, answered):
    # One shard of 2 texts of 3 + 6 tokens, in float64: keys and values, 3 taps in flight, and twice on the host.
    need = 2 * 9 * 8 * (2 * 2 * (8 + 8) + 3 * 32 + 2 * 3 * 32)
    monkeypatch.setattr(rollouts, "free_memory", lambda device: need - 1)
    with pytest.raises(SpecloopError, match=r"2 texts of up to 9 tokens .* lower train\.data\.batch_size"):
        roll(prompts=random_prompts([3] * 3))
    assert not answered
    monkeypatch.setattr(rollouts, "free_memory", lambda device: need)
    assert len(roll(prompts=random_prompts([3] * 3))) == 2


@pytest.mark.parametrize("temperature", [0, 1.0])
@pytest.mark.parametrize(
    ("make", "shape", "mode"),
    [
        (NGram, Chain(depth=3), static),
        (lambda: DraftModel(perturbed(tiny_target(vocab_size=6).model)), Chain(depth=3), lambda engine: engine),
        (lambda: Eagle3(load_format="dummy"), DynamicTree(), lambda engine: engine),
        (lambda: MTP(load_format="dummy", modules=4), DynamicTree(), static),
        (lambda: DFlash(load_format="dummy"), DynamicTree(), lambda engine: engine),
    ],
)
def test_replay_equals_live_decoding_step_for_step_with_no_target_forward(monkeypatch, make, shape, mode, temperature):
    model = tiny_model(vocab_size=6)
    model.generation_config.eos_token_id = 2
    target, drafter = Target(model), make()
    engine = mode(Engine(target, drafter=drafter, tree=shape, batch_size=3, max_num_tokens=5))
    requests = engine.make_requests(
        random_prompts([1, 7, 3, 4, 2, 9, 5], vocab=6), max_new_tokens=12, sampling=Sampling(temperature=temperature)
    )
    live, recordings = engine.run(requests).outputs, []
    for request, output in zip(requests, live, strict=True):
        tokens = torch.tensor(request.prompt_ids + output.token_ids)
        states = model(tokens[None, :-1], output_hidden_states=True).hidden_states
        recordings.append(Recording(request, tokens, torch.cat([states[tap][0] for tap in drafter.taps or [0]], 1)))
    monkeypatch.setattr(target, "_model", None)
    assert replay(engine, recordings) == live
    assert any(any(output.accepted_per_step) for output in live)
