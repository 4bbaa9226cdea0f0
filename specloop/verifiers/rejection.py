"""The lossless rules that weigh the target's p against the drafter's q."""

from torch import Tensor

import specloop_kernels
from specloop.core.sequences import Sequences
from specloop.core.shapes import TreeShape
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.verdict import Verdict
from specloop.errors import SpecloopError
from specloop.target import Target
from specloop.verifiers.base import Verifier


class _RatioRule(Verifier):
    """The output has the target's distribution, but not the tokens that plain decoding draws with the same seed.

    A tree without a proposal is verified with a one-hot q. At temperature 0 every one of them is greedy acceptance.
    """

    lossless = capturable = True
    _rule: str

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        backend, proposal = sequences.backend, tree.proposal
        if not sequences.any_sampled:
            return Verdict(*specloop_kernels.verify_greedy(logits, tree.tokens, tree.parents, backend=backend))
        if proposal is not None:
            proposal.require_samples(self.name)
        return Verdict(
            *specloop_kernels.verify_rejection(
                logits,
                tree.tokens,
                tree.parents,
                sequences.params,
                sequences.lengths[:, None] + depths,
                sequences.steps,
                rule=self._rule,
                thresholds=sequences.thresholds(logits),
                draft_logits=proposal.over_target(*logits.shape[1:]) if proposal else None,
                replacement=bool(proposal and proposal.replacement),
                # Where reads are free, the torch twins need loop no further than the tree really goes.
                depth=None if sequences.static else int((depths * tree.live).max()),
                width=None if sequences.static else most_siblings(tree),
                backend=backend,
            )
        )


class Rejection(_RatioRule):
    """Speculative rejection sampling (Leviathan et al., Chen et al.).

    On a tree, each later sibling is tried against the residual distribution.
    """

    _rule = "rejection"


class Traversal(_RatioRule):
    """Traversal verification (Weng et al.), which tries whole paths from the leaves up.

    On a chain it equals `BlockVerification`.
    """

    _rule = "traversal"


class BlockVerification(_RatioRule):
    """Block verification (Sun et al.), which judges a chain as a whole.

    On average it accepts at least as much as `Rejection`, and no lossless rule accepts more of a chain.
    """

    lossless = capturable = True
    _rule = "block"

    def attach(self, target: Target, shape: TreeShape) -> None:
        if shape.width > 1:
            raise self._refusal("this tree branches")

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        if not sequences.static and most_siblings(tree) > 1:
            raise self._refusal("the drafter returned a tree that branches")
        return super().__call__(logits, tree, sequences, depths)

    @staticmethod
    def _refusal(cause: str) -> SpecloopError:
        return SpecloopError(
            f"verifier=block judges one chain, and {cause}: taking the best of several chains would be biased. "
            "Use verifier=traversal, which is the same rule for trees, or draft a chain"
        )


def most_siblings(tree: DraftTree) -> int:
    has_parent = (tree.parents != EMPTY).long()
    return int(has_parent.new_zeros(has_parent.shape).scatter_add_(1, tree.parents.clamp(min=0), has_parent).max())
