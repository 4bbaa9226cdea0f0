"""The one word that labels a run wherever it is reported."""

from typing import Literal

from specloop.verifiers import Verifier

Fidelity = Literal["identical", "lossless", "unproven", "lossy"]


def fidelity_of(verifier: Verifier) -> Fidelity:
    """What the verifier declares: plain decoding's tokens, its distribution, nothing, or another distribution."""
    if verifier.lossless is False:
        return "lossy"
    if verifier.identical:
        return "identical"
    return "lossless" if verifier.lossless else "unproven"
