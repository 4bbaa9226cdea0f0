"""Speculative decoding for research: compose a target, a drafter and a verifier, and measure the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specloop.audit import AuditReport, audit_verifier
    from specloop.core.batch import Statistics, TrainingBatch
    from specloop.core.dynamic_tree import DynamicTree
    from specloop.core.proposal import Proposal
    from specloop.core.sampling import Sampling
    from specloop.core.sequences import Sequences
    from specloop.core.shapes import Budget, Chain, StaticTree, TreeShape
    from specloop.core.tree import DraftTree
    from specloop.core.verdict import Verdict
    from specloop.drafters import (
        MTP,
        DFlash,
        Drafter,
        DraftModel,
        Eagle3,
        FunctionDrafter,
        Level,
        NGram,
        TrainableDrafter,
        draft_tree,
    )
    from specloop.engine import Engine, Output
    from specloop.errors import SpecloopError
    from specloop.target import Target, TargetOutput
    from specloop.training import Training, TrainingData, train_drafter
    from specloop.verifiers import (
        BlockVerification,
        FunctionVerifier,
        Greedy,
        Match,
        Rejection,
        Relaxed,
        RequestTree,
        Traversal,
        Typical,
        Verifier,
    )

__version__ = "0.1.0"

__all__ = [
    "MTP",
    "AuditReport",
    "BlockVerification",
    "Budget",
    "Chain",
    "DFlash",
    "DraftModel",
    "DraftTree",
    "Drafter",
    "DynamicTree",
    "Eagle3",
    "Engine",
    "FunctionDrafter",
    "FunctionVerifier",
    "Greedy",
    "Level",
    "Match",
    "NGram",
    "Output",
    "Proposal",
    "Rejection",
    "Relaxed",
    "RequestTree",
    "Sampling",
    "Sequences",
    "SpecloopError",
    "StaticTree",
    "Statistics",
    "Target",
    "TargetOutput",
    "TrainableDrafter",
    "Training",
    "TrainingBatch",
    "TrainingData",
    "Traversal",
    "TreeShape",
    "Typical",
    "Verdict",
    "Verifier",
    "audit_verifier",
    "draft_tree",
    "train_drafter",
]

# Searched in the order of the imports, so a name loads no more than it needs.
_MODULES = (
    "errors",
    "core.sampling",
    "core.tree",
    "core.verdict",
    "core.shapes",
    "core.sequences",
    "core.dynamic_tree",
    "core.batch",
    "target",
    "verifiers",
    "drafters",
    "engine",
    "training",
    "audit",
)


def __getattr__(name: str) -> Any:
    """Import on first use: torch and transformers take seconds, which `--help` and a mistyped key should not cost."""
    if name in ("audit", "training"):
        return import_module(f"{__name__}.{name}")
    if name in __all__:
        for module in _MODULES:
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
