"""Speculative decoding for research: compose a target, a drafter and a verifier, and measure the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specloop.audit import AuditReport, audit_verifier
    from specloop.cli.engine import build_engine
    from specloop.compare import load_results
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
    from specloop.engine import (
        AcceptanceGate,
        Adaptive,
        Delta,
        DepthSchedule,
        Engine,
        Output,
        Policy,
        StepReport,
        Stream,
    )
    from specloop.errors import SpecloopError
    from specloop.reporting.report import Report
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
    "AcceptanceGate",
    "Adaptive",
    "AuditReport",
    "BlockVerification",
    "Budget",
    "Chain",
    "DFlash",
    "Delta",
    "DepthSchedule",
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
    "Policy",
    "Proposal",
    "Rejection",
    "Relaxed",
    "Report",
    "RequestTree",
    "Sampling",
    "Sequences",
    "SpecloopError",
    "StaticTree",
    "Statistics",
    "StepReport",
    "Stream",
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
    "build_engine",
    "draft_tree",
    "load_results",
    "train_drafter",
]

# Each name's home, so that it loads no more than it needs.
_HOMES = {
    "errors": "SpecloopError",
    "core.batch": "Statistics TrainingBatch",
    "core.dynamic_tree": "DynamicTree",
    "core.proposal": "Proposal",
    "core.sampling": "Sampling",
    "core.sequences": "Sequences",
    "core.shapes": "Budget Chain StaticTree TreeShape",
    "core.tree": "DraftTree",
    "core.verdict": "Verdict",
    "target": "Target TargetOutput",
    "verifiers": "BlockVerification FunctionVerifier Greedy Match Rejection Relaxed Traversal Typical Verifier",
    "verifiers.function": "RequestTree",
    "drafters": "MTP DFlash Drafter DraftModel Eagle3 FunctionDrafter Level NGram TrainableDrafter draft_tree",
    "engine": "AcceptanceGate Adaptive Delta DepthSchedule Engine Output Policy StepReport Stream",
    "training": "Training TrainingData train_drafter",
    "audit": "AuditReport audit_verifier",
    "reporting.report": "Report",
    "compare": "load_results",
    "cli.engine": "build_engine",
}


def __getattr__(name: str) -> Any:
    """Import on first use: torch and transformers take seconds, which `--help` and a mistyped key should not cost."""
    if name in ("audit", "evaluation", "parallel", "planning", "reporting", "training"):
        return import_module(f"{__name__}.{name}")
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
