"""A drafter in twenty lines. Try it: make run ARGS="drafter=user drafter.fn=examples/successors.py:propose" """

from collections import Counter, defaultdict
from itertools import pairwise


def propose(history: list[int], max_tokens: int) -> list[list[int]]:
    """Branch on the two commonest successors of the last token, then follow each token's commonest."""
    successors: dict[int, Counter[int]] = defaultdict(Counter)
    for token, following in pairwise(history):
        successors[token][following] += 1

    guesses = []
    for first, _ in successors[history[-1]].most_common(2):
        guess = [first]
        while len(guess) < max_tokens and successors[guess[-1]]:
            guess.append(successors[guess[-1]].most_common(1)[0][0])
        guesses.append(guess)
    return guesses
