"""A drafter in twenty lines. Try it: make run ARGS="drafter=user drafter.fn=examples/successors.py:propose" """

from collections import Counter, defaultdict
from itertools import pairwise


def propose(history: list[int], max_tokens: int) -> list[list[int]]:
    """Branch on the two most frequent successors of the last token, then follow each token's most frequent."""
    successors: dict[int, Counter[int]] = defaultdict(Counter)
    for token, following in pairwise(history):
        successors[token][following] += 1

    drafts = []
    for first, _ in successors[history[-1]].most_common(2):
        draft = [first]
        while len(draft) < max_tokens and successors[draft[-1]]:
            draft.append(successors[draft[-1]].most_common(1)[0][0])
        drafts.append(draft)
    return drafts
