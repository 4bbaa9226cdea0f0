"""The suffix-tree drafter and the combinator, which know only specloop's public names."""

import ast
import random
from fractions import Fraction
from pathlib import Path

import pytest
import torch

import specloop
from examples.merged import Merged, union
from examples.suffix_tree import Suffixes, SuffixTree, likeliest
from specloop import Chain, DraftTree, DynamicTree, Eagle3, Engine, NGram, Sampling, SpecloopError, StaticTree
from specloop.engine.policies import Policy
from tests.cli.conftest import run  # noqa: F401
from tests.host_reads import no_host_reads
from tests.models import quick_first, random_prompts, reference, tiny_target, tokens_of

EXAMPLES = Path(__file__).parents[1] / "examples"
PROMPTS = random_prompts([1, 5, 17, 2, 9], vocab=6)


def small_target(device="cpu"):
    return tiny_target(vocab_size=6, device=device)


def paths_of(tokens, parents):
    """The tokens on the way to each live node but the root."""
    paths = {0: ()}
    for node, (token, parent) in list(enumerate(zip(tokens, parents, strict=True)))[1:]:
        if token >= 0:
            paths[node] = (*paths[parent], token)
    return list(paths.values())[1:]


@pytest.mark.parametrize("file", ["suffix_tree.py", "merged.py"])
def test_only_public_names_are_used(file):
    for node in ast.walk(ast.parse((EXAMPLES / file).read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("specloop")
        if isinstance(node, ast.Import):
            assert all(name.name == "specloop" or not name.name.startswith("specloop") for name in node.names)
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr == "_replace"  # a named tuple's public method
            assert getattr(node.value, "id", None) != "specloop" or node.attr in specloop.__all__


def frequencies(text, context, depth):
    """Every continuation of the context, with the product of its tokens' frequencies, by scanning the text."""
    if not depth:
        return {}
    following = [text[end] for end in range(len(context), len(text)) if text[end - len(context) : end] == context]
    found = {}
    for token in set(following):
        found[token,] = share = Fraction(following.count(token), len(following))
        found |= {(token, *rest): share * p for rest, p in frequencies(text, [*context, token], depth - 1).items()}
    return found


@pytest.mark.parametrize("seed", range(30))
def test_a_match_gives_its_most_frequent_continuations(seed):
    rng = random.Random(seed)
    text = [rng.randrange(3) for _ in range(rng.randrange(4, 60))]
    length, size, depth = rng.randint(1, 3), rng.randint(1, 9), rng.randint(1, 4)
    suffixes = Suffixes(length + depth)
    for stop in (len(text) // 2, len(text)):
        suffixes.read(text[:stop])
    total, tree = likeliest(suffixes.endings[length], size, depth, width=3)

    known = frequencies(text, text[-length:], depth)
    paths = paths_of([0, *(token for token, _ in tree)], [-1, *(parent for _, parent in tree)])
    best = sorted(known.values(), reverse=True)[:size]
    assert len(set(paths)) == len(paths)
    assert sorted((known[path] for path in paths), reverse=True) == best
    assert total == pytest.approx(float(sum(best)))


class Spy(specloop.Drafter):
    """Keeps each text with the paths that a drafter proposes after it."""

    def __init__(self, drafter):
        self.drafter, self.seen = drafter, []
        self.allocate, self.start_request = drafter.allocate, drafter.start_request

    def propose(self, sequences, budget):
        tree = self.drafter.propose(sequences, budget)
        for row in sequences.active.nonzero()[:, 0].tolist():
            paths = paths_of(tree.tokens[row].tolist(), tree.parents[row].tolist())
            self.seen.append((sequences.history(row), int(budget.depth[row]), paths))
        return tree


def test_the_suffix_tree_proposes_the_best_matchs_tree_and_keeps_the_output():
    target, spy = small_target(), Spy(SuffixTree(max_match=3))
    engine = Engine(target, drafter=spy, tree=DynamicTree(nodes=6, depth=3, top_k=6), batch_size=2)
    outputs = engine.generate(PROMPTS, max_new_tokens=16)
    assert tokens_of(outputs) == [reference(target.model, prompt, 16) for prompt in PROMPTS]
    assert sum(sum(output.accepted_per_step) for output in outputs) > 10
    for text, depth, paths in spy.seen:
        matches = {length: frequencies(text, text[-length:], depth) for length in (1, 2, 3)}
        best = max(sum(sorted(known.values())[-min(2 * length, 5) :]) for length, known in matches.items())
        assert best in [sum(known.get(path, -9) for path in paths) for known in matches.values()]


def test_the_suffix_tree_keeps_to_a_chain():
    spy = Spy(SuffixTree())
    Engine(small_target(), drafter=spy, tree=Chain(3)).generate(PROMPTS[2:3], max_new_tokens=16)
    assert max(len(paths) for *_, paths in spy.seen) == 3
    assert all(list(map(len, paths)) == list(range(1, len(paths) + 1)) for *_, paths in spy.seen)


def random_trees(rng, rows, nodes):
    """Over three tokens, with holes and with equal siblings."""
    tokens, parents = torch.full((2, rows, nodes), -1)
    tokens[:, 0] = 1
    for row in range(rows):
        live = [0]
        for node in range(1, nodes):
            if rng.random() < 0.8:
                tokens[row, node], parents[row, node] = rng.randrange(3), rng.choice(live[-2:])
                live.append(node)
    return DraftTree(tokens, parents)


def test_the_union_has_each_path_once():
    rng = random.Random(0)
    first, second = random_trees(rng, 300, 5), random_trees(rng, 300, 5)
    with no_host_reads():
        both = union(first, second, depth=4)
    for row in range(300):
        a, b, found = (
            paths_of(tree.tokens[row].tolist(), tree.parents[row].tolist()) for tree in (first, second, both)
        )
        assert sorted(found) == sorted({*a, *b})
    deepest = DraftTree.from_chain(torch.tensor([1]), torch.tensor([[2, 2, 2, 2]]))
    assert union(deepest, deepest, depth=4).live.sum() == 5


def heads():
    return Eagle3(load_format="dummy", taps=[0, 1, 2]), specloop.DFlash(load_format="dummy", taps=[2, 1])


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1.5, seed=3)], ids=["greedy", "sampled"])
def test_merged_heads_accept_at_each_step_what_the_better_one_would(sampling):
    target, options = small_target(), dict(max_new_tokens=12, sampling=sampling)
    first, second = parts = heads()
    alone = [Engine(target, drafter=part, tree=StaticTree(), batch_size=30) for part in parts]
    merged = Engine(target, drafter=Merged(first, second), tree=StaticTree(), batch_size=4, max_num_tokens=8)
    assert tokens_of(merged.generate(PROMPTS, **options)) == tokens_of(Engine(target).generate(PROMPTS, **options))

    prompts, options = random_prompts([3, 4, 5] * 10, seed=1, vocab=6), {**options, "max_new_tokens": 4}
    a, b, both = ([o.accepted_per_step[0] for o in e.generate(prompts, **options)] for e in (*alone, merged))
    assert both == list(map(max, a, b))
    assert a != both != b


def test_merged_heads_catch_up_after_steps_without_drafts():
    class Resting(Policy):
        steps = 0

        def choose(self, batch_size):
            self.steps += 1
            return self.shape if self.steps > 40 else None

    def last_draft(drafter):
        engine = Engine(small_target(), drafter=drafter, tree=Chain(2), policy=Resting())
        tree = engine.generate(PROMPTS[1:2], max_new_tokens=45, trace=True)[0].trees[40]
        return set(paths_of(tree["tokens"], tree["parents"]))

    first, second = heads()
    assert first.backlog is not None
    assert last_draft(Merged(first, second)) == last_draft(first) | last_draft(second) != set()


@pytest.mark.slow
@pytest.mark.simulated_gpu
def test_merged_heads_run_in_a_graph():
    eager, captured = (
        Engine(small_target(device), drafter=Merged(*heads()), tree=Chain(2), batch_size=2)
        for device in ("cpu", "cuda")
    )
    found, expected = (engine.generate(PROMPTS[:3], max_new_tokens=8) for engine in (captured, eager))
    assert [output.accepted_per_step for output in found] == [output.accepted_per_step for output in expected]
    assert all("no `observe_packed`" in note for note in captured.notes)  # the example leaves that hook out


def test_each_part_keeps_its_own_context_limit():
    class Limited(specloop.Drafter):
        def __init__(self, token, limit):
            self.token, self.context_limit = token, limit

        def propose(self, sequences, budget):
            return DraftTree.from_chain(sequences.roots, torch.full((len(sequences), 1), self.token))

    def proposed(*limits):
        engine = Engine(tiny_target(), drafter=Merged(*map(Limited, [7, 8], limits)), tree=Chain(1))
        return engine.generate([[1]], max_new_tokens=7)[0].proposed_per_step

    assert proposed(4, 6) == [2, 2, 1, 1, 0, 0]
    assert proposed(None, 3) == [2, 1, 1, 1, 1, 0]


def test_every_hook_is_forwarded():
    hooks = [name for name, value in vars(specloop.Drafter).items() if callable(value) and not name.startswith("_")]
    assert set(hooks) <= set(vars(Merged))
    calls, parts = [], (NGram(), NGram())
    for part in parts:
        part.end_request = lambda sequences, row, part=part: calls.append(part)
    Engine(tiny_target(), drafter=Merged(*parts)).generate([[1]], max_new_tokens=2)
    assert calls == list(parts)


@pytest.mark.parametrize("verifier", quick_first([specloop.Rejection, specloop.Match, specloop.Traversal]))
def test_a_merged_sampler_is_lossless(verifier):
    drafter = Merged(specloop.DraftModel(specloop.audit.draft_model()), NGram())
    assert specloop.audit_verifier(verifier(), drafter=drafter, tree=Chain(2), samples=4000, length=4).lossless


def test_refusals():
    with pytest.raises(SpecloopError, match="positive integers"):
        SuffixTree(max_match=0)
    for second in (same := NGram(), lambda history, max_tokens: []):
        with pytest.raises(SpecloopError, match="two distinct Drafters"):
            Merged(same, second)


@pytest.mark.parametrize("file", ["suffix_tree.py", "merged.py"])
def test_the_command_in_the_docstring_runs(file, run):  # noqa: F811
    command = (EXAMPLES / file).read_text().split("\n\n")[1].replace("\\", "").replace("examples/", f"{EXAMPLES}/")
    metrics = run(*command.split()[3:]).results["metrics"]
    assert metrics["identical_fraction"] == 1
    assert metrics["acceptance_rate"] is not None


@pytest.mark.parametrize("file", quick_first(["gated_eagle3.py", "reverse_kl.py", "entropy_stop.py"]))
def test_the_command_of_a_changed_part_trains_and_decodes(file, run):  # noqa: F811
    command = (EXAMPLES / file).read_text().split("\n\n")[1].replace("examples/", f"{EXAMPLES}/")
    small = "train.data.limit=10", "train.data.max_new_tokens=8", "train.max_steps=2"
    results = run(*command.splitlines()[0].split()[3:], *small).results
    assert results["metrics"]["identical_fraction"] == 1 and results["training"]["steps"] == 2
