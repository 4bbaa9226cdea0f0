"""Refusals, errors on one rank, and ranks that die or hang."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaModel

from specloop import Chain, DraftTree, NGram, Policy, SpecloopError, Target
from specloop.parallel import Parallel, RankLost
from tests.models import reference, tiny_model, tokens_of
from tests.parallel.ranks import launch

PROMPTS = [[1, 2, 3, 1, 2]]


def refusal(work):
    with pytest.raises(SpecloopError) as caught:
        work()
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "world_size", "message"),
    [
        (dict(pipeline=2), 1, "is 2, but the job's world size is 1; start it with torchrun --nproc-per-node 2"),
        (dict(pipeline=2, data=2), 3, "is 4, but the job's world size is 3"),
        ({}, 2, "is 1, but the job's world size is 2"),
        (dict(tensor=0), 1, "parallel.tensor must be an integer of at least 1"),
        (dict(timeout=0), 1, "parallel.timeout must be a positive number"),
    ],
)
def test_sizes_are_refused_before_any_connection(options, world_size, message, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    assert message in refusal(lambda: Parallel(**options))


@pytest.mark.parametrize(
    ("layout", "family", "sizes", "message"),
    [
        (dict(pipeline=2), "llama", dict(num_hidden_layers=1), "parallel.pipeline is 2, but the target has only 1"),
        (dict(tensor=2), "llama", dict(num_key_value_heads=1), "does not divide the target's 4 query heads and 1 KV"),
        (dict(tensor=2), "gpt2", {}, "no tensor-parallel plan for GPT2LMHeadModel"),
    ],
)
def test_a_split_is_refused_from_the_config_alone(layout, family, sizes, message, tmp_path):
    tiny_model(family, **sizes).config.save_pretrained(tmp_path)
    for found in launch(lambda parallel: refusal(lambda: parallel.load_target(tmp_path)), **layout, loads=False):
        assert message in found


def test_a_transformers_that_cannot_shard_is_refused(monkeypatch):
    monkeypatch.setattr("specloop.parallel.shards.CAN_SHARD", False)
    for found in launch(lambda parallel: refusal(lambda: parallel.load_target("tiny")), tensor=2, loads=False):
        assert "needs a later transformers" in found


def test_a_stage_needs_only_its_own_tensors_and_all_learn_of_a_missing_one(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    first, last = launch(lambda parallel: refusal(lambda: parallel.load_target(tmp_path)), pipeline=2)
    assert "1 tensors are missing" in last
    assert first == f"rank 1: {last}"


def test_a_family_whose_layers_read_past_the_cut_is_refused(tmp_path):
    tiny_model(num_hidden_layers=4).save_pretrained(tmp_path)

    def work(parallel):
        """Every layer also gets the token embeddings. The patches end with the process."""
        model_forward, layer_forward = LlamaModel.forward, LlamaDecoderLayer.forward
        LlamaModel.forward = lambda self, input_ids, **options: model_forward(
            self, input_ids, skip=self.embed_tokens(input_ids), **options
        )
        LlamaDecoderLayer.forward = lambda self, states, skip, **options: layer_forward(self, states + skip, **options)
        return refusal(lambda: parallel.load_target(tmp_path))

    assert all("split into stages its logits are NaN" in found for found in launch(work, pipeline=2))


class Faulty(NGram):
    def __init__(self, hook):
        super().__init__()
        setattr(self, hook, lambda *_: 1 / 0)


class Orphans(NGram):
    def propose(self, sequences, budget):
        return DraftTree(sequences.roots[:, None].repeat(1, 2), torch.tensor([[-1, 1]]))


class Overreaching(Policy):
    def choose(self, batch_size):
        return Chain(depth=9)


class Nosy(NGram):
    def attach(self, target, shape):
        target.read(torch.tensor([1]))


def test_an_error_in_a_part_is_raised_on_every_rank_and_the_job_can_go_on():
    hooks = ["attach", "warm_up", "allocate", "start_request", "observe_prompt", "propose", "observe", "end_request"]
    faults = [
        *((dict(drafter=Faulty(hook)), "drafter Faulty raised ZeroDivisionError") for hook in hooks),
        (dict(drafter=NGram(), policy=Overreaching()), "policy Overreaching chose Chain(depth=9)"),
        (dict(drafter=NGram(), graphs=True), "engine.graphs cannot serve a split target"),
        (dict(drafter=Orphans()), "drafter Orphans returned token"),
        (dict(drafter=Nosy()), "cannot call a split target"),
        (dict(drafter=lambda history, max_tokens: "text"), "expected a list of token ids"),
        (dict(verifier=lambda tree, p, q, rng: 1 / 0), "raised ZeroDivisionError"),
    ]

    def work(parallel):
        target = parallel.load_target("tiny", dtype="float64")

        def generate(**options):
            return tokens_of(parallel.engine(target, **options).generate(PROMPTS, max_new_tokens=4))

        errors = [refusal(lambda options=options: generate(**options)) for options, _ in faults]
        unequal = refusal(lambda: parallel.engine(target).generate([[parallel.rank]]))
        return errors, unequal, generate()

    first, last = launch(work, pipeline=2)
    assert first == last
    for found, (_, message) in zip(last[0], faults, strict=True):
        assert message in found
    assert "the ranks differ in prompts" in last[1]
    assert last[2] == [reference(Target.from_pretrained("tiny", dtype="float64").model, PROMPTS[0], 4)]


@pytest.mark.parametrize("layout", [dict(pipeline=3), dict(tensor=2)], ids=["stage", "shard"])
def test_a_killed_rank_ends_the_others_and_finished_results_survive(layout, tmp_path):
    tiny_model(num_hidden_layers=3).save_pretrained(tmp_path)

    def work(parallel):
        target = parallel.load_target(tmp_path)
        finished = tokens_of(parallel.engine(target).generate(PROMPTS, max_new_tokens=3))
        if parallel.rank == 1:
            layer = target._model.model.layers[target.layers[0]]
            layer.register_forward_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(RankLost) as caught:
            parallel.engine(target, drafter=NGram()).generate(PROMPTS, max_new_tokens=3)
        return len(finished[0]), str(caught.value)

    results = launch(work, **layout)
    assert results.pop(1) is None
    for count, message in results:
        assert count == 3
        assert "lost contact with another rank" in message
        assert "Timed out" not in message  # a closed connection is noticed at once


def test_a_hung_rank_ends_the_others_at_the_timeout():
    def work(parallel):
        if parallel.rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        parallel.load_target("tiny")

    _, error = launch(work, pipeline=2, timeout=2, ignore=[0])
    assert isinstance(error, RankLost)
    assert "silent for parallel.timeout=2 seconds" in str(error)


def test_copies_decode_apart_and_share_a_data_group():
    def work(parallel):
        engine = parallel.engine(parallel.load_target("tiny"))
        (output,) = engine.generate(PROMPTS, max_new_tokens=2 + 3 * parallel.data_rank)
        total = torch.tensor(len(output.token_ids))
        dist.all_reduce(total, group=parallel.data_group)
        return parallel.leads, parallel.writes, dist.get_process_group_ranks(parallel.data_group), int(total)

    assert launch(work, pipeline=2, data=2) == [
        (False, False, [0, 2], 7),
        (True, True, [1, 3], 7),
        (False, False, [0, 2], 7),
        (True, False, [1, 3], 7),
    ]
