"""Eagle3, MTP and DFlash while they decode."""

import pytest
import torch

from specloop import MTP, Chain, DFlash, DynamicTree, Eagle3, Engine, Sampling, Scores, SpecloopError, StaticTree
from specloop.drafters import picking
from specloop.drafters.batch import TrainingBatch
from specloop.drafters.recurrent import unroll
from tests.host_reads import guard_steps
from tests.models import FAMILIES, random_prompts, reference, static, tiny_target, tokens_of

PROMPTS = random_prompts([1, 5, 17, 2, 9], vocab=6)
KINDS = {
    "eagle3": lambda **options: Eagle3(load_format="dummy", **options),
    "mtp": lambda **options: MTP(load_format="dummy", **options),
    "mtp by depth": lambda **options: MTP(load_format="dummy", modules=4, **options),
    "dflash": lambda **options: DFlash(load_format="dummy", **options),
}
SHAPES = {"chain": Chain(depth=4), "static": StaticTree(), "dynamic": DynamicTree(nodes=9, depth=4, top_k=3)}
SAMPLED = Sampling(temperature=1.5, top_k=5, seed=3)


def small_target():
    """With six tokens, even a random head is often right."""
    return tiny_target(vocab_size=6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sample(4)
def test_output_equals_plain_decoding(kind, shape):
    target, drafter = small_target(), KINDS[kind](vocab_size=5)
    greedy = [reference(target.model, prompt, 12) for prompt in PROMPTS]
    sampled = tokens_of(Engine(target).generate(PROMPTS, max_new_tokens=12, sampling=SAMPLED))
    for sampling, expected in [(Sampling(), greedy), (SAMPLED, sampled)]:
        alone, together = (
            Engine(target, drafter=drafter, tree=SHAPES[shape], **options).generate(
                PROMPTS, max_new_tokens=12, sampling=sampling
            )
            for options in [dict(batch_size=1), dict(batch_size=4, max_num_tokens=4)]
        )
        assert tokens_of(alone) == expected
        assert together == alone  # the drafts too: no row sees another, or the request before it
    assert sum(sum(output.accepted_per_step) for output in alone) > 0


def training_logits(drafter, target, text, row, depth):
    """What training computes for that row and depth, from transformers' own hidden states."""
    tokens = torch.tensor([text])
    states = target.model(tokens, output_hidden_states=True).hidden_states
    batch = TrainingBatch(tokens, torch.cat([states[tap] for tap in drafter.taps], -1), tokens > -1)
    if isinstance(drafter, DFlash):
        from tests.checkpoints.setting import block_logits

        return block_logits(drafter.head, batch, torch.tensor([0, row]))[1, depth - 1]
    return drafter.head.logits(list(unroll(drafter.head, batch, depth))[-1][0, row])


def as_dense(scores, vocab_size):
    logits, ids, confidence, _ = scores if isinstance(scores, Scores) else Scores(scores)
    if ids is not None:
        logits = logits.new_full((*logits.shape[:2], vocab_size), -torch.inf).scatter(2, ids.expand_as(logits), logits)
    return logits if confidence is None else torch.cat([logits, confidence[..., None]], dim=2)


def record_drafts(monkeypatch):
    """Fills a list with (the committed text, the path to a node, the logits after it)."""
    seen = []

    def spying(sequences, budget, score, **options):
        def spy(level):
            logits = as_dense(found := score(level), sequences.vocab_size)
            wanted = level.wanted[:, None] & level.tree.live[:, level.nodes]
            for row, index in wanted.nonzero().tolist():
                node, path = level.nodes.start + index, []
                while node:
                    node, path = int(level.tree.parents[row, node]), [int(level.tree.tokens[row, node]), *path]
                seen.append((sequences.history(row), path, logits.expand(*wanted.shape, -1)[row, index].clone()))
            return found

        return picking.draft_tree(sequences, budget, spy, **options)

    for module in ("recurrent", "dflash.drafter"):
        monkeypatch.setattr(f"specloop.drafters.{module}.draft_tree", spying)
    return seen


@pytest.mark.parametrize(("shape", "mode"), [("static", static), ("dynamic", lambda engine: engine)])
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_draft_logits_equal_the_training_unroll_at_every_depth(monkeypatch, kind, shape, mode):
    target, drafter, seen = small_target(), KINDS[kind](vocab_size=5), record_drafts(monkeypatch)
    tree = DynamicTree(nodes=40, depth=4, top_k=2) if shape == "dynamic" else SHAPES[shape]
    engine = mode(Engine(target, drafter=drafter, tree=tree, batch_size=2, max_num_tokens=4))
    outputs = engine.generate(PROMPTS[:3], max_new_tokens=9, sampling=SAMPLED)
    assert max(max(output.accepted_per_step) for output in outputs) > 0
    assert {len(path) for _, path, _ in seen} == {0, 1, 2, 3}
    for text, path, logits in seen:
        expected = training_logits(drafter, target, text + path, len(text) - 2, len(path) + 1)
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sample(4)
def test_the_draft_loop_reads_nothing_on_the_host(monkeypatch, kind, shape):
    engine = Engine(small_target(), drafter=KINDS[kind](vocab_size=5), tree=SHAPES[shape], batch_size=2)
    trimmed = engine.generate(PROMPTS[:3], max_new_tokens=6, sampling=SAMPLED)
    steps = guard_steps(monkeypatch)
    assert static(engine).generate(PROMPTS[:3], max_new_tokens=6, sampling=SAMPLED) == trimmed
    assert steps


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in ("deepseek_v3", "opt") else pytest.mark.slow) for name in FAMILIES],
)
@pytest.mark.parametrize("kind", ["eagle3", "mtp", "dflash"])
def test_a_fresh_head_fits_any_family(kind, family):
    target = tiny_target(family)
    (output,) = Engine(target, drafter=KINDS[kind]()).generate([[3, 1, 4]], max_new_tokens=7)
    assert output.token_ids == reference(target.model, [3, 1, 4], 7)
    assert output.proposed_per_step[0] == (5 if kind == "dflash" else 4)  # a block of 6 is drafted whole


@pytest.mark.parametrize("kind", KINDS)
def test_the_tables_are_the_targets_own_storage(kind):
    model, drafter = small_target().model, KINDS[kind]()
    Engine(small_target(), drafter=drafter)
    assert drafter.head.embed_tokens.weight.data_ptr() == model.get_input_embeddings().weight.data_ptr()
    assert drafter.head.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()
    assert model.lm_head.weight.requires_grad and not drafter.head.lm_head.weight.requires_grad


@pytest.mark.parametrize("kind", KINDS)
def test_past_its_context_a_request_goes_on_without_drafts(kind):
    target, drafter = small_target(), KINDS[kind]()
    engine = static(Engine(target, drafter=drafter, batch_size=2))
    drafter.context_limit = 10
    outputs = engine.generate(PROMPTS, max_new_tokens=12)
    assert tokens_of(outputs) == [reference(target.model, prompt, 12) for prompt in PROMPTS]
    assert outputs[1].proposed_per_step[0] == 4 and not outputs[1].proposed_per_step[-2]
    assert not any(outputs[2].proposed_per_step)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Eagle3(), "has no weights: train it"),
        (lambda: Eagle3(taps=[0, 1, 3]), "tap 3 is not one of the target's hidden states"),
        (lambda: Eagle3(taps="low"), "drafter.taps must list"),
        (lambda: MTP(modules=2), "2 MTP modules draft 2 tokens, but tree.depth is 4"),
        (lambda: DFlash(block_size=4), "drafts 3 tokens, but tree.depth is 4"),
        (lambda: DFlash(vocab_size=0), "drafter.vocab_size must be"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(SpecloopError, match=cause):
        Engine(small_target(), drafter=make(), tree=Chain(depth=4)).generate(PROMPTS, max_new_tokens=3)
