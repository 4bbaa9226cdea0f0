"""Steps with a prefill, in CUDA graphs. They are held to transformers' tokens and to the CPU engine's counts."""

import random

import pytest
import torch

import specloop
from specloop import Engine, Sampling
from specloop.core.packed_prompts import PackedPrompts
from specloop.engine.prefill import Prefill, padded_size, padded_sizes
from specloop_kernels.attention.prefill import prefill_attention
from tests.hybrids import tiny_hybrid
from tests.models import bare_sequences, perturbed, random_prompts, reference, tiny_model, tokens_of

PROMPTS = random_prompts([1, 30, 5, 17, 3, 2, 9])
LENGTHS = [6, 3, 9, 5, 1, 7, 4]


class Recorder(specloop.Drafter):
    """A user's drafter, which knows `observe_prompt` alone."""

    taps, capturable = (1,), True

    def allocate(self, sequences, shape):
        self.seen = {}

    def observe_prompt(self, sequences, rows, span, features):
        assert features.shape[:2] == sequences.tokens[rows, span].shape
        for stream, own in zip(sequences.params.stream[rows].tolist(), features.cpu(), strict=True):
            self.seen.setdefault(stream, []).append(own)

    def propose(self, sequences, budget):
        return specloop.DraftTree.from_roots(sequences.roots)


@pytest.mark.parametrize("seed", range(20))
def test_packed_prompts_hold_each_chunk_in_row_order(seed):
    rng = random.Random(seed)
    sequences = bare_sequences(slots=5, max_length=20, static=True)
    sequences.tokens.random_(0, 50, generator=torch.Generator().manual_seed(seed))
    unread = {row: range(rng.randrange(5), rng.randrange(6, 20)) for row in rng.sample(range(5), rng.randrange(6))}
    prefill = Prefill.take(unread, rng.randrange(1, 30))
    packed = PackedPrompts.of(sequences, prefill.upload(sequences), 30)
    cells = [(row, position) for row, span in sorted(prefill.spans.items()) for position in span]
    assert packed.tokens.tolist() == [sequences.tokens[cell] for cell in cells] + [-1] * (30 - len(cells))
    assert list(zip(packed.rows.tolist(), packed.positions.tolist(), strict=True))[: len(cells)] == cells
    labels = (packed.rows * 100 + packed.positions)[:, None]
    before = (torch.arange(5) * 100 + packed.starts - 1)[:, None]
    assert torch.equal(packed.previous(labels, before)[: len(cells)], labels[: len(cells)] - 1)


@pytest.mark.parametrize(("trees", "budget"), [(0, 7), (0, 1024), (80, 1024), (5, 8192)])
def test_buckets_are_few_and_pad_little(trees, budget):
    for tokens in range(1, budget - trees + 1):
        total = trees + padded_size(tokens, trees, budget)
        assert trees + tokens <= total <= min(budget, max(1.25 * (trees + tokens), trees + tokens + 63))
    assert len(padded_sizes(trees, budget)) <= {7: 1, 1024: 12, 8192: 24}[budget]


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("counts", [[0, 3, 0, 4, 0], [0, 0, 0, 0, 0], [2, 0, 0, 0, 5]])
def test_attention_leaves_padding_and_empty_requests_alone(backend, counts):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(12, 4, 8), torch.randn(12, 2, 8), torch.randn(12, 2, 8)
    pool, out = torch.randn(2, 50, 16), torch.full((12, 4, 8), 7.0)
    offsets, starts = torch.arange(5) * 10, torch.tensor([0, 2, 0, 1, 3])
    bounds = torch.tensor([0, *counts]).cumsum(0)
    expected_pool, expected = pool.clone(), out.clone()
    for row, (low, high) in enumerate(zip(bounds.tolist(), bounds[1:].tolist(), strict=False)):
        for token in range(low, high):
            entry = offsets[row] + starts[row] + token - low
            expected_pool[:, entry] = torch.cat([keys[token], values[token]], dim=1)
            seen = expected_pool[:, offsets[row] : entry + 1].repeat_interleave(2, dim=0)
            attended = torch.nn.functional.scaled_dot_product_attention(queries[token, :, None], *seen.split(8, -1))
            expected[token] = attended[:, 0]
    prefill_attention(queries, keys, values, pool, offsets, starts, bounds, out=out, backend=backend)
    assert torch.equal(pool, expected_pool)
    torch.testing.assert_close(out, expected)


def drafter_for(name, model):
    if name == "DraftModel":
        return specloop.DraftModel(perturbed(model))
    if name == "Merged":
        return specloop.Merged(specloop.Eagle3(load_format="dummy"), specloop.NGram())
    if name == "MTP of three":
        return specloop.MTP(load_format="dummy", modules=3)
    return getattr(specloop, name)(load_format="dummy")


class Confidences(specloop.Policy):
    """Logs each tree's confidences, which show a wrong draft cache where a random head's tokens would not."""

    capturable = True

    def choose(self, batch_size):
        return self.shape

    def prune_tree(self, sequences, tree):
        if tree.confidence is not None:  # a CPU drafts nothing where no row has room
            sequences.log("confidence", (tree.confidence * tree.live).sum(1))
        return tree.live


@pytest.mark.simulated_gpu
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("drafter", "family"),
    [
        ("Eagle3", "llama"),
        ("MTP of three", "llama"),
        ("DFlash", "qwen3"),
        ("Merged", "llama"),
        ("DraftModel", "gpt2"),
        ("DraftModel", "nemotron_h"),
        ("DraftModel", "qwen3_5_text"),
    ],
)
def test_every_step_is_a_graph_and_drafts_as_a_cpu_does(drafter, family):
    model, on_gpu = tiny_hybrid(family, dtype=torch.float32), tiny_hybrid(family, dtype=torch.float32).cuda()
    settings = dict(tree=specloop.Chain(depth=3), batch_size=6, max_num_tokens=40)
    parts = [drafter_for(drafter, model), drafter_for(drafter, on_gpu)]
    cpu = Engine(specloop.Target(model), drafter=parts[0], policy=Confidences(), **settings)
    gpu = Engine(specloop.Target(on_gpu), drafter=parts[1], policy=Confidences(), **settings)
    for source, copied in zip(*(getattr(part, "parts", [part]) for part in parts), strict=True):
        if isinstance(source, torch.nn.Module):
            copied.load_state_dict(source.state_dict())
    expected = cpu.generate(PROMPTS, max_new_tokens=LENGTHS, trace=True)
    run = gpu.run(gpu.make_requests(PROMPTS, max_new_tokens=LENGTHS, trace=True))
    assert gpu.notes == [] and run.treatment.launches > 0 and run.treatment.eager_launches == 0
    assert tokens_of(run.outputs) == [reference(model, *each) for each in zip(PROMPTS, LENGTHS, strict=True)]
    for found, wanted in zip(run.outputs, expected, strict=True):
        assert found.trees == wanted.trees
        for ours, theirs, proposed in zip(
            *(each.logged.get("confidence", []) for each in (found, wanted)), found.proposed_per_step, strict=True
        ):
            assert not proposed or ours == pytest.approx(theirs, rel=1e-4)


def test_a_step_with_a_prefill_launches_no_kernel_and_as_many_ops_for_any_depth(simulated_gpu):
    ops = []
    for layers in (2, 5):
        model = tiny_model(dtype=torch.float32, num_hidden_layers=layers).cuda()
        engine = Engine(specloop.Target(model), drafter=specloop.NGram(), batch_size=2)
        engine.generate(PROMPTS[:3], max_new_tokens=[2, 4, 2])
        counts = simulated_gpu.reset_counts()
        engine.generate(PROMPTS[:3], max_new_tokens=[2, 4, 2])
        assert counts.replays and not counts.launches and not counts.captures
        ops.append(counts.ops)
    assert ops[0] == ops[1]


@pytest.mark.simulated_gpu
def test_a_drafter_that_knows_only_chunks_gets_them_while_a_graph_holds_the_target():
    model, drafter = tiny_model(dtype=torch.float32).cuda(), Recorder()
    engine = Engine(
        specloop.Target(model), drafter=drafter, tree=specloop.Chain(depth=1), batch_size=3, max_num_tokens=16
    )
    requests = engine.make_requests(PROMPTS[:4], max_new_tokens=3, sampling=Sampling())
    assert engine.run(requests).treatment.eager_launches == 0
    assert len(engine.notes) == 1 and "observe_packed" in engine.notes[0]
    for request in requests:
        states = model(torch.tensor([request.prompt_ids]).cuda(), output_hidden_states=True).hidden_states
        torch.testing.assert_close(torch.cat(drafter.seen[request.stream]), states[1][0].cpu(), atol=1e-4, rtol=1e-4)


@pytest.mark.simulated_gpu
def test_with_overlap_speculation_runs_no_step_after_its_last():
    model = tiny_model(dtype=torch.float32).cuda()
    engine = Engine(specloop.Target(model), drafter=specloop.DraftModel(model), tree=specloop.Chain(depth=3))
    run = engine.run(engine.make_requests(PROMPTS[2:4], max_new_tokens=9))
    assert [output.emitted_per_step for output in run.outputs] == [[4, 4]] * 2
    assert run.treatment.overlap and run.treatment.launches == 2 * (1 + 2)


@pytest.mark.simulated_gpu
def test_rows_past_the_drafters_limit_are_not_drafted_for():
    class Limited(specloop.NGram):
        context_limit, lengths = 10, []

        def propose(self, sequences, budget):
            self.lengths.append(int(sequences.lengths[0]))
            return super().propose(sequences, budget)

        def catch_up(self, sequences, missed):
            raise AssertionError("it missed nothing that it will need")

    model = tiny_model(dtype=torch.float32).cuda()
    outputs = Engine(specloop.Target(model), drafter=Limited()).generate([PROMPTS[2]] * 2, max_new_tokens=12)
    assert tokens_of(outputs) == [reference(model, PROMPTS[2], 12)] * 2
    assert Limited.lengths and max(Limited.lengths) < 10
