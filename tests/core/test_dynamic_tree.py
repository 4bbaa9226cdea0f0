import json
import random
from pathlib import Path

import pytest
import torch

from specloop import Chain, DraftModel, DynamicTree, Engine, NGram, Sampling, SpecloopError, draft_tree
from specloop.core.shapes import Budget
from tests.models import bare_sequences, perturbed, random_prompts, reference, tiny_target, tokens_of

CASES = Path(__file__).parents[3] / "shared/cases/dynamic_tree.json"


def paths(tokens, parents):
    found = [()]
    for token, parent in zip(tokens[1:], parents[1:], strict=True):
        found.append(None if token == -1 else (*found[parent], token))
    return set(found) - {None}


def grown(table, root, shape, *, static=False, backend="torch"):
    sequences = bare_sequences(slots=2, max_length=9, backend=backend, static=static)
    sequences.admit([1], [[root]], limits=[9], samplings=[Sampling()], streams=[0])
    sequences.active[1] = True
    logits = torch.tensor(table).log()
    budget = Budget(shape, torch.tensor([0, shape.depth]))
    tree = draft_tree(sequences, budget, lambda level: logits[level.tree.tokens[:, level.nodes]])
    assert tree.tokens.shape == (2, shape.nodes) and not tree.live[0].any()
    return paths(tree.tokens[1].tolist(), tree.parents[1].tolist())


@pytest.mark.skipif(not CASES.exists(), reason="needs the shared known answers")
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_known_answers(backend):
    for case in json.loads(CASES.read_text())["cases"]:
        shape = DynamicTree(nodes=case["max_nodes"] + 1, depth=case["depth"], top_k=case["top_k"])
        assert grown(case["draft_probs"], case["root"], shape, backend=backend) == paths(
            case["tokens"], case["parents"]
        )


@pytest.mark.parametrize("static", [False, True])
def test_it_equals_expanding_and_reranking_by_brute_force(static):
    rng = random.Random(0)
    for _ in range(60):
        weights = [[rng.random() ** 3 for _ in range(5)] for _ in range(5)]
        table = [[weight / sum(row) for weight in row] for row in weights]
        nodes, depth, top_k = rng.randint(2, 20), rng.randint(1, 4), rng.randint(1, 6)
        keep, expand = rng.choice([0, 0.05, 0.2]), rng.choice([0, 0.1, 0.4])
        frontier, scores = [()], {(): 1.0}
        for _ in range(depth):
            level = {}
            for path in frontier:
                row = table[path[-1] if path else 0]
                level |= {(*path, t): scores[path] * row[t] for t in sorted(range(5), key=row.__getitem__)[-top_k:]}
            scores |= {path: score for path, score in level.items() if score >= keep}
            frontier = [path for path in sorted(level, key=level.get)[-top_k:] if level[path] >= max(keep, expand)]
        shape = DynamicTree(nodes=nodes, depth=depth, top_k=top_k, keep_above=keep, expand_above=expand)
        found = grown(table, 0, shape, static=static)
        # Paths with the same steps in another order tie, so compare scores.
        assert sorted(scores[path] for path in found) == pytest.approx(sorted(scores.values())[-nodes:])


def test_a_draft_model_grows_it_and_width_one_is_the_chain():
    target, prompts = tiny_target(), random_prompts([2, 7, 4])
    chain, thin, wide = (
        Engine(target, drafter=DraftModel(perturbed(target.model)), tree=shape, batch_size=2).generate(
            prompts, max_new_tokens=20
        )
        for shape in (Chain(depth=3), DynamicTree(nodes=9, depth=3, top_k=1), DynamicTree(nodes=20, depth=3, top_k=5))
    )
    assert thin == chain
    assert tokens_of(wide) == [reference(target.model, prompt, 20) for prompt in prompts]
    assert sum(len(output.emitted_per_step) for output in wide) < sum(len(output.emitted_per_step) for output in chain)


@pytest.mark.parametrize("drafter", [NGram(), lambda history, max_tokens: []])
def test_a_drafter_without_probabilities_is_refused(drafter):
    with pytest.raises(SpecloopError, match="tree=dynamic and best_first rank nodes by draft probability"):
        Engine(tiny_target(), drafter=drafter, tree=DynamicTree())


@pytest.mark.parametrize("options", [dict(nodes=1), dict(nodes=257), dict(depth=9, top_k=40), dict(top_k=0)])
def test_sizes_past_the_limits_are_refused(options):
    with pytest.raises(SpecloopError, match=r"tree\."):
        DynamicTree(**options)
