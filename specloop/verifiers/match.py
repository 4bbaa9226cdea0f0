"""Accept the draft tokens that the target would have chosen itself."""

import torch
from torch import Tensor

import specloop_kernels
from specloop.core.sampling import Sampling
from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.verdict import Verdict
from specloop.errors import SpecloopError
from specloop.verifiers.base import Verifier
from specloop_kernels import SamplingParams


class Match(Verifier):
    """The default verifier: it samples the target at each node, and follows the child that equals the sample.

    The noise depends on the request, the position and the token id alone. So the output is plain decoding's, token for
    token, for any tree at any temperature.
    """

    lossless = identical = capturable = True
    wants = "coupled"

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        backend, params = sequences.backend, sequences.params
        if not sequences.any_sampled:
            return Verdict(*specloop_kernels.verify_greedy(logits, tree.tokens, tree.parents, backend=backend))
        positions = sequences.lengths[:, None] + depths
        # The C kernel follows the path by itself, but would need every node's threshold beforehand.
        in_one_call = backend == "native" and logits.dtype == torch.float32 and not sequences.any_truncated
        if backend != "triton" and not sequences.static and not in_one_call:
            choices = _choose_along_path(logits, tree, sequences, positions)
            return Verdict(*specloop_kernels.walk_tree(choices, tree.tokens, tree.parents, backend=backend))
        thresholds = sequences.thresholds(logits)
        return Verdict(
            *specloop_kernels.verify_match(
                logits, tree.tokens, tree.parents, params, positions, thresholds=thresholds, backend=backend
            )
        )


class Greedy(Match):
    """`Match` for runs that must be greedy: it refuses a temperature."""

    def check_sampling(self, sampling: Sampling) -> None:
        if sampling.temperature > 0:
            raise SpecloopError(
                f"verifier=greedy cannot sample, but sampling.temperature is {sampling.temperature}; use verifier=match"
            )


def _choose_along_path(logits: Tensor, tree: DraftTree, sequences: Sequences, positions: Tensor) -> Tensor:
    """Sample only at the nodes that the walk reaches, so that a CPU makes noise once for each emitted token."""
    choices = torch.full_like(tree.tokens, EMPTY)
    reached = tree.live & (tree.parents == EMPTY)
    while reached.any():
        rows, nodes = reached.nonzero(as_tuple=True)
        scores, params = logits[rows, nodes, None], SamplingParams(*(field[rows] for field in sequences.params))
        thresholds = sequences.thresholds(scores, params)
        alone = DraftTree.from_roots(tree.tokens[rows, nodes])
        _, emitted, _ = specloop_kernels.verify_match(
            scores,
            alone.tokens,
            alone.parents,
            params,
            positions[rows, nodes, None],
            thresholds=thresholds,
            backend=sequences.backend,
        )
        choices[rows, nodes] = emitted[:, 0]
        reached = (tree.parents != EMPTY) & tree.of_parent(reached) & (tree.of_parent(choices) == tree.tokens)
    return choices
