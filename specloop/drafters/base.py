"""The interface of every drafter."""

from abc import ABC, abstractmethod

from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, StaticTree, TreeShape
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.errors import SpecloopError
from specloop.target import Target, TargetOutput


class Drafter(ABC):
    """Guesses a tree for every row. Only `propose` is required; the hooks are listed in the order of their calls.

    taps           the target's hidden states that `observe` needs, as indices into transformers' `hidden_states`.
    context_limit  the longest text that it can draft for. Past it a request goes on without drafts.
    on_host        whether it reads device values while it drafts.
    """

    taps: tuple[int, ...] = ()
    context_limit: int | None = None
    on_host: bool = False

    @property
    def name(self) -> str:
        return type(self).__name__

    def attach(self, target: Target, shape: TreeShape) -> None:
        """An engine is being built: load what depends on the target, or refuse the pairing."""

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        """A call to `generate` begins: size any buffers by `len(sequences)` and `sequences.max_length`."""

    def start_request(self, sequences: Sequences, row: int) -> None:
        """A request has taken this row: forget the one before it."""

    def observe_prompt(self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        """The target has read `sequences.tokens[rows, span]`, prompt tokens; `features` is [rows, span, taps * H]."""

    @abstractmethod
    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        """A tree for each row, rooted at `sequences.roots`. It may be short or empty; idle rows are ignored."""

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        """The step is committed: `verdict.path` indexes the nodes of `output` that were kept."""

    def end_request(self, sequences: Sequences, row: int) -> None:
        """The request in this row has finished."""

    def _fixed(self, shape: TreeShape) -> StaticTree:
        """For a drafter that has no probabilities."""
        if not isinstance(shape, StaticTree):
            raise SpecloopError(
                f"tree=dynamic ranks nodes by draft probability, and drafter {self.name} has none; "
                "use tree=chain or tree=static"
            )
        return shape
