"""Rules that choose a path through a scored tree."""

from specloop.verifiers.base import Verifier
from specloop.verifiers.function import FunctionVerifier
from specloop.verifiers.match import Match
from specloop.verifiers.rejection import BlockVerification, Rejection, Traversal

__all__ = ["BlockVerification", "FunctionVerifier", "Match", "Rejection", "Traversal", "Verifier"]
