import numpy as np
import pytest
import torch

from specloop import (
    Drafter,
    DraftTree,
    DynamicTree,
    Engine,
    FunctionDrafter,
    NGram,
    SpecloopError,
    StaticTree,
    draft_tree,
)
from tests.models import VOCAB, random_prompts, reference, tiny_target, tokens_of

PROMPT = [1, 2, 3]


def decode(drafter, **options):
    return Engine(tiny_target(), drafter=drafter, **options).generate([PROMPT], max_new_tokens=8)[0]


@pytest.mark.parametrize(
    ("result", "proposed"),
    [([], 0), ((5, 6), 2), (np.array([5, 6]), 2), (torch.tensor([[5, 6], [5, 7]]), 3), ([[5, 6], [], [5, 6], [7]], 3)],
)
def test_guesses_in_any_container_share_their_beginnings(result, proposed):
    output = decode(lambda history, max_tokens: result if max_tokens > 1 else [])
    assert output.proposed_per_step[0] == proposed
    assert output.token_ids == reference(tiny_target().model, PROMPT, 8)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([VOCAB], f"token id {VOCAB}, outside the vocabulary"),
        ([-1], "token id -1, outside the vocabulary"),
        ([1] * 5, "a guess of 5 tokens, but max_tokens was 4"),
        (None, "None; expected a list"),
        ([1.0], r"\[1.0\]; expected a list"),
        ([[1], 2], r"\[\[1\], 2\]; expected a list"),
        ([[a, b, 0, 0] for a in range(10) for b in range(10)], "guesses that make 311 nodes"),
    ],
)
def test_a_bad_result_names_the_function(result, message):
    def my_idea(history, max_tokens):
        return result

    with pytest.raises(SpecloopError, match=f"drafter my_idea returned {message}"):
        decode(my_idea)


def test_a_file_is_loaded_and_its_exception_is_located(tmp_path):
    (tmp_path / "idea.py").write_text("def propose(history, max_tokens):\n    return [history[99]]\n")
    with pytest.raises(SpecloopError, match=r"drafter propose raised IndexError: .*idea.py, line 2"):
        decode(FunctionDrafter(f"{tmp_path}/idea.py:propose"))


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("def propose(h, n): ...", "idea.py:other", "has no function 'other'; it defines propose"),
        ("def propose(h, n): ...", "missing.py:propose", "no such file"),
        ("def propose(h, n): ...", "idea.py", "must look like file.py:function"),
        ("def propose(h, n", "idea.py:propose", r"SyntaxError.*line 1"),
    ],
)
def test_a_function_that_cannot_be_loaded_is_named(tmp_path, source, name, message):
    (tmp_path / "idea.py").write_text(source)
    with pytest.raises(SpecloopError, match=message):
        FunctionDrafter(str(tmp_path / name))


def test_a_static_tree_keeps_the_branches_that_it_has_room_for():
    shape = StaticTree([[0], [1], [0, 0]])
    output = decode(lambda history, n: [guess[:n] for guess in ([5, 6], [5, 7], [8, 9], [10])], tree=shape)
    assert output.proposed_per_step[0] == 3


@pytest.mark.parametrize(
    ("tokens", "parents", "message"),
    [
        ([None, VOCAB], [-1, 0], f"token id {VOCAB}, outside the vocabulary"),
        ([None, -2], [-1, 0], "token id -2, outside the vocabulary"),
        ([None, 1, 2], [-1, 2, 0], "token 1 with parent 2"),
        ([None, -1, 2], [-1, -1, 1], "token 2 with parent 1"),
        ([-1, 1], [-1, 0], "token -1 with parent -1 as the root"),
        ([None, 1], [-1], r"parents of shape \[1, 1\]"),
        ([None, 1.0], [-1, 0], "tokens as an int64 tensor"),
    ],
)
def test_a_malformed_tree_names_the_subclass(tokens, parents, message):
    class Mine(Drafter):
        def propose(self, sequences, budget):
            root = sequences.history(0)[-1]
            return DraftTree(torch.tensor([[root if t is None else t for t in tokens]]), torch.tensor([parents]))

    with pytest.raises(SpecloopError, match=f"drafter Mine .*{message}"):
        decode(Mine())


def test_the_hooks_see_the_targets_true_features_for_every_committed_token():
    target, prompts, finished = tiny_target(), [prompt * 3 for prompt in random_prompts([2, 4, 3])], []

    class Collector(NGram):
        taps = (1, 2)

        def allocate(self, sequences, shape):
            self.features = {}

        def start_request(self, sequences, row):
            self.features[row] = []

        def observe_prompt(self, sequences, rows, span, features):
            for row, piece in enumerate(features, start=rows.start):
                self.features[row].append(piece)

        def observe(self, sequences, output, verdict):
            for row, features in self.features.items():
                features.append(output.features[row, verdict.path[row, : verdict.count[row]]])

        def end_request(self, sequences, row):
            finished.append((sequences.history(row), torch.cat(self.features.pop(row))))

    engine = Engine(target, drafter=Collector(), tree=StaticTree(), batch_size=2, max_num_tokens=5)
    assert len(tokens_of(engine.generate(prompts, max_new_tokens=25))) == len(finished) == 3
    for history, features in finished:
        states = target.model(torch.tensor([history[:-1]]), output_hidden_states=True).hidden_states
        torch.testing.assert_close(features, torch.cat(states[1:3], dim=-1)[0], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("shape", [StaticTree(), DynamicTree()], ids=["static", "dynamic"])
def test_integer_scores_and_int32_children_draft_as_floats_do(shape):
    counts = torch.rand(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0)).argsort(1)

    def trees(propose):
        drafter = type("Counts", (Drafter,), {"propose": lambda _, *given: propose(*given)})()
        engine = Engine(tiny_target(), drafter=drafter, tree=shape, batch_size=2)
        return [output.trees for output in engine.generate([PROMPT, [4]], max_new_tokens=8, trace=True)]

    def by_scores(table):
        def score(level):
            return table[level.tree.tokens.view(-1)].unflatten(0, (2, -1))[:, level.nodes]

        return trees(lambda sequences, budget: draft_tree(sequences, budget, score))

    def expand(tree, nodes, depth):
        best, tokens = counts.float().log_softmax(1)[tree.tokens[:, nodes]].topk(shape.width)
        return tokens.masked_fill(tree.tokens[:, nodes, None] < 0, -1).int(), best

    expected = by_scores(counts.float())
    assert by_scores(counts) == expected and len(expected[0][0]["tokens"]) == 8
    assert trees(lambda sequences, budget: shape.grow(sequences, expand))[0][0] == expected[0][0]
