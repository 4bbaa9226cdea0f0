"""Prompt lookup: draft the text's continuation from where it occurred before."""

import specloop_kernels
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import DraftTree
from specloop.drafters.base import Drafter
from specloop.errors import require_choice, require_int
from specloop.target import Target

_MOST_MATCHES = 64


class NGram(Drafter):
    """Prompt lookup: a drafter that proposes what followed earlier occurrences of the request's last tokens.

    It matches the last `min_ngram` to `max_ngram` tokens.

    Longer matches come first, and `pick` orders equal ones. A chain follows the best match; a tree branches where the
    best matches disagree.
    """

    capturable, remembers, needs_static_tree = True, False, True

    def __init__(self, *, max_ngram: int = 3, min_ngram: int = 1, pick: str = "latest") -> None:
        require_int("drafter.min_ngram", min_ngram, 1)
        require_int("drafter.max_ngram", max_ngram, min_ngram)
        require_choice("drafter.pick", pick, ["earliest", "latest"])
        self.max_ngram, self.min_ngram, self.pick = max_ngram, min_ngram, pick

    def attach(self, target: Target, shape: TreeShape) -> None:
        self._fixed(shape)

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        shape = self._fixed(budget.shape)
        guesses = specloop_kernels.ngram_search(
            sequences.tokens[:, : sequences.max_length if sequences.static else sequences.longest],
            sequences.lengths,
            min_ngram=self.min_ngram,
            max_ngram=self.max_ngram,
            depth=shape.depth,
            # Matches often agree, so a tree needs more of them than it has branches.
            matches=1 if shape.width == 1 else min(2 * shape.nodes, _MOST_MATCHES),
            pick=self.pick,
            backend=sequences.backend,
        )
        return shape.fit(sequences.roots, guesses)
