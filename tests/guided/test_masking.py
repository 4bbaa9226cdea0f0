"""`Budget.constrain`, against a brute-force mask."""

import random

import pytest
import torch

from specloop import DraftTree, Sampling, Target
from specloop.guided import mask_logits, start_grammar
from specloop.target.tiny import tiny_tokenizer
from tests.guided.setting import EOS_IDS, HEAD, TOKENIZER, allowed_after, allowed_ids, byte_target, ids
from tests.models import tiny_model

PATTERN = "(ab|b[ac]|c)*"


def random_scratch_tree(rng, nodes):
    """With empty slots, forbidden tokens and EOS. Also gives each node's text, or None where it is not in play."""
    tokens, parents, texts = [5], [-1], [""]
    for node in range(1, nodes):
        parent, token = rng.randrange(node // 2 + 1), rng.choice([*ids("aabbccz"), EOS_IDS[0], -1])
        token = -1 if tokens[parent] == -1 else token
        legal = texts[parent] is not None and 0 <= token < 256 and allowed_after(PATTERN, texts[parent])[token]
        tokens.append(token)
        parents.append(-1 if token == -1 else parent)
        texts.append(texts[parent] + TOKENIZER.decode([token]) if legal else None)
    return tokens, parents, texts


@pytest.mark.parametrize("nodes", [slice(None), slice(0, 1), slice(250, 290)])
@pytest.mark.parametrize("columns", [range(HEAD), range(66), range(HEAD + 9), [2, 64, 66, 89, 257, 260]], ids=len)
def test_each_node_is_masked_by_its_own_path(nodes, columns):
    tokens, parents, texts = random_scratch_tree(random.Random(1), 300)
    tree = DraftTree(torch.tensor([tokens, tokens, [-1] * 300]), torch.tensor([parents, parents, [-1] * 300]))
    d2t = None if isinstance(columns, range) else torch.tensor(columns) - torch.arange(len(columns))
    logits = torch.randn(3, len(texts[nodes]), len(columns))
    roots = {row: start_grammar(byte_target(), Sampling(regex=PATTERN)) for row in (1, 2)}

    expected = logits.clone()
    for index, text in enumerate(texts[nodes]):
        if text is not None:
            allowed = torch.nn.functional.pad(allowed_after(PATTERN, text), (0, 9))
            expected[1, index, ~allowed[list(columns)]] = -torch.inf
    assert logits.isfinite().all() and not expected.isfinite().all()
    assert torch.equal(mask_logits(roots, HEAD, logits, tree, nodes, d2t), expected)


def test_tokens_that_the_head_lacks_are_never_allowed():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["ab"])
    state = start_grammar(
        Target(tiny_model(vocab_size=258, eos_token_id=257), tokenizer=tokenizer), Sampling(regex="[ab]+")
    )
    logits = mask_logits({0: state}, 258, torch.zeros(1, 1, 258), DraftTree.from_roots(torch.tensor([0])))
    assert allowed_ids(logits[0, 0]) == ids("ab")


@pytest.mark.parametrize(("blanks", "allowed"), [(" " * 40, 1), ("\n" * 40, 1), ("\n" + " " * 40, 17), (" \n" * 20, 1)])
def test_json_whitespace_is_bounded(blanks, allowed):
    state = start_grammar(byte_target(), Sampling(json_schema={"type": "object"})).after(*ids("{"))
    for token in ids(blanks)[:allowed]:
        state = state.after(token)
    assert not state.allows(ids(blanks)[allowed]) and state.allows(*ids("}"))
