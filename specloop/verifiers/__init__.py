"""Rules that choose a path through a scored tree."""

from specloop.verifiers.base import Verifier
from specloop.verifiers.function import FunctionVerifier, RequestTree
from specloop.verifiers.lossy import Relaxed, Typical
from specloop.verifiers.match import Greedy, Match
from specloop.verifiers.rejection import BlockVerification, Rejection, Traversal

__all__ = [
    "BlockVerification",
    "FunctionVerifier",
    "Greedy",
    "Match",
    "Rejection",
    "Relaxed",
    "RequestTree",
    "Traversal",
    "Typical",
    "Verifier",
]
