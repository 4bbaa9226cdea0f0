"""The interface of every verifier."""

from abc import ABC, abstractmethod

from torch import Tensor

from specloop.core.sampling import Sampling
from specloop.core.sequences import Sequences
from specloop.core.shapes import Draw, TreeShape
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.target import Target


class Verifier(ABC):
    """Chooses the accepted path through each row's tree, and the bonus token.

    lossless   whether the output has the target's distribution; None if nobody has shown it either way.
    identical  whether it is also plain decoding's output, token for token, for the same seed.
    on_host    whether it reads device values.
    capturable whether a CUDA graph may hold it: it runs the same ops at every step, and keeps no state on the host.
    wants      how a drafter with a distribution should draw its children; see `Budget.draw`.
    """

    lossless: bool | None = None
    identical: bool = False
    on_host: bool = False
    capturable: bool = False
    wants: Draw = "sampled"

    def __init_subclass__(cls) -> None:
        """A rule that replaces a lossless one's decision does not inherit its proof."""
        super().__init_subclass__()
        decides = next(index for index, kind in enumerate(cls.__mro__) if "__call__" in vars(kind))
        declared = {name for kind in cls.__mro__[: decides + 1] for name in vars(kind)}
        for claim, unclaimed in (("lossless", None), ("identical", False), ("capturable", False)):
            if claim not in declared and getattr(cls, claim):
                setattr(cls, claim, unclaimed)

    @property
    def name(self) -> str:
        """The verifier's name in results and error messages."""
        return type(self).__name__

    def attach(self, target: Target, shape: TreeShape) -> None:
        """Called when an engine is built. Raise here to refuse a tree shape."""

    def check_sampling(self, sampling: Sampling) -> None:
        """Raise if a request has sampling settings that this rule would ignore."""

    @abstractmethod
    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        """Verify every row's tree, and return the accepted paths and bonus tokens.

        `logits` [B, N, V] are the target's logits after each node. Penalties and grammars are applied, but temperature
        and truncation are not. `depths` is [B, N]. The first token of each request comes from a call with N = 1.
        """
