"""What a checkpoint remembers, what a save may replace, and the trial of a doubtful checkpoint's readings."""

import json
import shutil
from functools import partial

import pytest
import torch

from examples.medusa import Medusa
from specloop import (
    MTP,
    Chain,
    DFlash,
    DSpark,
    Eagle3,
    Engine,
    Finding,
    Merged,
    NGram,
    SpecloopError,
    Target,
    Training,
    TrainingData,
    train_drafter,
)
from specloop.core.code_identity import members_as_written
from specloop.drafters.provenance import Provenance
from specloop.evaluation.findings import raised_by
from specloop.evaluation.head_checks import better_readings
from specloop.evaluation.rollout import Rollout
from specloop.planning import plan
from specloop.training import Muon
from tests.checkpoints.setting import EAGLE3, attached, config_of, edited, tensors_of
from tests.models import random_prompts, tiny_model, tiny_target


def codes(drafter, target):
    return [finding.code for finding in Engine(target, drafter=drafter).drafter.findings]


def test_a_head_knows_its_target(tmp_path):
    def stored(name, seed=0, **options):
        tiny_model(seed=seed).save_pretrained(tmp_path / name)
        return Target.from_pretrained(tmp_path / name, device="cpu", **options)

    base, other, head = stored("base"), stored("other", seed=1), tmp_path / "head"
    Engine(base, drafter=(drafter := Eagle3(load_format="dummy")))
    drafter.save(head)
    assert config_of(head)["target_model_name_or_path"] == str(tmp_path / "base")
    for same in (base, stored("base", dtype="bf16"), Target(tiny_model())):
        assert codes(Eagle3(checkpoint=head), same) == []
    fine_tune = stored("fine_tune")  # with the same embedding
    for another in (other, fine_tune, Target(tiny_model(seed=1)), stored("base", seed=2)):
        assert codes(Eagle3(checkpoint=head), another) == ["head_for_another_target"]
    misplaced = Eagle3(checkpoint=head)
    assert codes(Merged(NGram(), misplaced), other) == ["head_for_another_target"]
    misplaced.save(tmp_path / "converted")
    assert codes(Eagle3(checkpoint=tmp_path / "converted"), other) == ["head_for_another_target"]


@pytest.mark.parametrize(
    ("named", "actual", "differs"),
    [
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B-Base", True),
        ("Qwen/Qwen3-8B", "/models/qwen3-8b/", False),
        ("/cache/models--Qwen--Qwen3-8B/snapshots/c0ffee", "Qwen/Qwen3-8B", False),
        ("/model/from_s3", "Qwen/Qwen3-8B", True),
    ],
)
def test_names_of_one_model(named, actual, differs):
    target = Target(tiny_model())
    target.held_model.name_or_path = actual
    assert Provenance(named).is_for_another(target) == differs


@pytest.mark.parametrize(
    ("sample", "key"),
    [(EAGLE3, "target_model_name_or_path"), ("theirs/dflash.classic.speculators", "speculators_config.verifier")],
)
def test_other_trainers_name_their_targets(tmp_path, sample, key):
    name = "owner/another" if sample == EAGLE3 else {"name_or_path": "owner/another"}
    assert not attached(sample).findings
    (finding,) = attached(edited(sample, tmp_path, {key: name}, foreign=sample == EAGLE3)).findings
    assert "made for owner/another" in finding.message


@pytest.mark.parametrize("make", [lambda: Eagle3(load_format="dummy"), lambda: DFlash(load_format="dummy"), Medusa])
def test_other_weights_are_replaced_only_when_asked(tmp_path, make):
    (drafter := make()).attach(tiny_target(), Chain(depth=2))
    drafter.save(tmp_path)
    drafter.save(tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    with torch.no_grad():
        next(weight for weight in drafter.train().parameters() if weight.requires_grad).add_(1)
    with pytest.raises(SpecloopError, match=r"holds another drafter's weights.*overwrite=True"):
        drafter.save(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == before
    drafter.save(tmp_path, overwrite=True)
    assert (tmp_path / "model.safetensors").read_bytes() != before


def test_training_keeps_the_head_that_its_folder_held_and_all_prompts_that_were_learned(train, tmp_path):
    first, _ = train(Eagle3())
    train(Eagle3())
    assert not (tmp_path / "run/drafter.1").exists()
    weights = tensors_of(shutil.copytree(tmp_path / "run/drafter", tmp_path / "warm/drafter"))
    data = {"prompts": random_prompts([7] * 10, vocab=first.target.vocab_size)}
    train(Eagle3(), folder="warm", data=data)
    torch.testing.assert_close(tensors_of(tmp_path / "warm/drafter.1"), weights, rtol=0, atol=0)
    learned = Provenance.read(tmp_path / "warm/drafter/model.safetensors").prompts
    tuned, _ = train(Eagle3(checkpoint=tmp_path / "run/drafter"), folder="tuned", data=data)
    assert len(learned) == 10 and tuned.drafter.trained_prompts == learned | first.drafter.trained_prompts


class Pickling:
    def save(self, folder):
        folder.mkdir(exist_ok=True)
        torch.save(self.state_dict(), folder / "w.pt")

    def load(self, path):
        self.load_state_dict(torch.load(path / "w.pt"))
        self.needs_training = False


class Pickled(Medusa):
    save, load = Pickling.save, Pickling.load


class MixedIn(Pickling, Medusa): ...


@pytest.mark.parametrize("kind", [Pickled, pytest.param(MixedIn, marks=pytest.mark.slow)])
def test_a_drafter_with_its_own_files_remembers_its_prompts_and_keeps_its_weights(train, tmp_path, kind):
    first, _ = train(kind())
    train(kind())
    assert not (tmp_path / "run/drafter.1").exists()
    Engine(first.target, drafter=(loaded := kind()), tree=Chain(depth=3))
    loaded.load(path=shutil.copytree(tmp_path / "run/drafter", tmp_path / "warm/drafter"))
    assert loaded.trained_prompts and loaded.trained_prompts == first.drafter.trained_prompts
    train(kind(), folder="warm", seed=1)
    assert (tmp_path / "warm/drafter.1/w.pt").read_bytes() == (tmp_path / "run/drafter/w.pt").read_bytes()


def test_stored_trainings_know_a_class_by_the_methods_that_its_author_wrote():
    assert members_as_written(Pickled)["save"] is Pickling.save and "save" not in members_as_written(MixedIn)


def test_a_save_that_calls_the_inherited_one_adds_no_file(tmp_path):
    class Wide(Eagle3):
        def save(self, folder):
            super().save(folder, dtype=torch.float32)

    Engine(target := tiny_target(), drafter=(drafter := Wide(load_format="dummy")))
    drafter.record_training(target, ["abc"])
    drafter.save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_the_only_fp32_copy_is_not_narrowed(tmp_path):
    Engine(tiny_target(), drafter=(drafter := Eagle3(load_format="dummy")))
    drafter.save(tmp_path)
    drafter.save(tmp_path, dtype=torch.float32)
    with pytest.raises(SpecloopError, match="higher precision"):
        drafter.save(tmp_path)
    assert tensors_of(tmp_path)["fc.weight"].dtype == torch.float32


@pytest.mark.parametrize("layout", ["specforge", "speculators"])
def test_an_override_outranks_the_stored_names_of_the_target(tmp_path, layout):
    target = Target(tiny_model())
    target.held_model.name_or_path = "owner/old"
    Engine(target, drafter=(drafter := Eagle3(load_format="dummy", layout=layout)))
    drafter.save(head := tmp_path / "head")
    target.held_model.name_or_path = "owner/true"
    assert codes(Eagle3(checkpoint=head), target) == ["head_for_another_target"]
    renamed = Eagle3(checkpoint=head, layout=layout, config_overrides={"target_model_name_or_path": "owner/true"})
    assert codes(renamed, target) == []
    renamed.save(converted := tmp_path / "converted")
    written = (converted / "config.json").read_text()
    assert "owner/true" in written and "owner/old" not in written
    assert Provenance.read(converted / "model.safetensors").target_name == "owner/true"


def test_merged_passes_on_a_finding_that_is_raised_during_a_run():
    class Raising(NGram):
        def propose(self, sequences, budget):
            self.findings = [Finding("mine", "It drafted.")]
            return super().propose(sequences, budget)

    engine = Engine(tiny_target(), drafter=Merged(NGram(), Merged(Raising(), NGram())))
    engine.generate([[1, 2]], max_new_tokens=4)
    assert [finding.code for finding in raised_by(engine)] == ["mine"]


@pytest.mark.parametrize("kind", [Eagle3, DFlash, MTP])
def test_a_head_does_not_take_longrope_from_its_target(kind):
    rope = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[3.0] * 4, rope_theta=1e4)
    target = Target(tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=20))
    (drafter := kind(load_format="dummy", context_limit=10**6)).attach(target, Chain(depth=1))
    assert drafter.head.config.rope_parameters["rope_type"] == "default" and drafter.context_limit == 10**6


def test_a_plan_on_training_prompts_says_so(train, tmp_path):
    engine, _ = train(Eagle3())
    prompts = random_prompts([3, 4, 5, 6], vocab=engine.target.vocab_size)
    rollout = Rollout(engine.target, prompts, max_new_tokens=8, cache_dir=tmp_path / "cache")
    found = plan(engine, rollout, depth=2, nodes=[3], batch_sizes=[1], repeats=1).findings
    assert any(each.code == "trained_on_prompts" and each.message.startswith("4 of 4") for each in found)
    assert "trained_on_prompts" in [each["code"] for each in rollout.score(engine)["findings"]]


def test_a_block_that_began_training_with_a_chain_of_4_resumes(train):
    _, first = train(DFlash(), tree=Chain(depth=4))
    _, again = train(DFlash(), tree=Chain(depth=5))
    assert again["history"] == first["history"] and again["findings"][-1]["code"] == "reused_training"


@pytest.mark.slow
def test_a_misread_head_is_found_and_stays_as_it_was_loaded(tmp_path):
    model = tiny_model(vocab_size=16, dtype=torch.float32, initializer_range=0.02, tie_word_embeddings=False)
    model.model.embed_tokens.weight.data.normal_()
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.roll(1, 0)  # it counts: token t, then t + 1
    target = Target(model)
    data = TrainingData(prompts=random_prompts([5, 6, 7, 8] * 50, vocab=16), max_new_tokens=16)
    engine = Engine(target, drafter=DSpark(block_size=3, markov_rank=0, layers=1, taps=[0, 1]))
    training = Training(epochs=3, temperature=0.1, precision="full", optimizer=partial(Muon, lr=0.02))
    train_drafter(engine, folder=tmp_path, data=data, training=training, cache_dir=tmp_path / "cache")
    folder, prompts = tmp_path / "drafter", random_prompts([9] * 8, seed=5, vocab=16)
    config = config_of(folder)
    del config["specloop"]
    for stated in (True, False):
        (folder / "config.json").write_text(json.dumps(config | {"sample_from_anchor": stated}))
        engine = Engine(target, drafter=DSpark(checkpoint=folder), batch_size=8)
        answers = engine.generate(prompts, max_new_tokens=32)
        found = better_readings(engine, answers)
        assert [finding.code for finding in found] == ([] if stated else ["misread_head"])
        assert engine.generate(prompts, max_new_tokens=32) == answers
    assert "++drafter.config_overrides.sample_from_anchor=true" in found[0].message


@pytest.mark.parametrize(
    ("keys", "options", "readings"),
    [
        ({}, {}, []),
        ({"norm_output": True}, {}, ["++drafter.config_overrides.norm_output=false"]),
        ({"norm_output": False}, {}, ["++drafter.config_overrides.norm_logits=false"]),
        ({"eagle_config.eagle_aux_hidden_state_layer_ids": [2, 4, 5]}, {"taps": [2, 4, 5]}, ["drafter.taps=[3,5,6]"]),
    ],
)
def test_only_a_doubt_costs_a_trial(tmp_path, monkeypatch, keys, options, readings):
    drafter = attached(edited(EAGLE3, tmp_path, keys, foreign=True), **options)
    assert list(map(str, drafter.other_readings)) == readings
    engine, reads, read = Engine(drafter.target, drafter=drafter), [], drafter.target.read
    answers = engine.generate([[3, 1]], max_new_tokens=6)
    monkeypatch.setattr(drafter.target, "read", lambda *given: reads.append(given) or read(*given))
    assert better_readings(engine, answers) == []
    assert sum(len(tokens) > 1 for tokens, _ in reads) == 2 * len(readings)
    shutil.rmtree(tmp_path)
    assert [each.code for each in better_readings(engine, answers)] == ["untried_reading"] * len(readings)
