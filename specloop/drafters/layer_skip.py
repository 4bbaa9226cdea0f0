"""Self-speculation: the target drafts with some of its own layers, as in Draft & Verify."""

from collections.abc import Sequence
from functools import partial

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import DraftTree
from specloop.drafters.base import Drafter
from specloop.drafters.picking import draft_tree
from specloop.errors import SpecloopError, require_flag
from specloop.target import Target


class LayerSkip(Drafter):
    """A drafter that runs only some of the target's own `layers`, on the target's cache.

    It needs no weights, training or memory of its own.

    By default it keeps the first and last quarter of the layers, and every second one between them. `greedy` drafts
    the likeliest tokens even for a sampled request.
    """

    capturable, remembers, uses_target_state = True, False, True

    def __init__(self, *, layers: Sequence[int] | None = None, greedy: bool = False) -> None:
        if layers is not None and (not isinstance(layers, Sequence) or not layers):
            raise SpecloopError(f"drafter.layers must list the layers to keep, such as [0, 1, 4]; got {layers!r}")
        require_flag("drafter.greedy", greedy)
        self._layers, self._greedy = layers, greedy

    def attach(self, target: Target, shape: TreeShape) -> None:
        count, ends = target.layer_count, target.layer_count // 4
        usual = [layer for layer in range(count) if not ends <= layer < count - ends or (layer - ends) % 2 == 0]
        self.layers = list(self._layers or usual)
        self._score = target.layer_subset(self.layers)

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        return draft_tree(sequences, budget, partial(self._score, sequences), greedy=self._greedy)
