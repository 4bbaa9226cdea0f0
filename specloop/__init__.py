"""Speculative decoding for research: compose a target, a drafter and a verifier, and measure the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from specloop.version import __version__ as __version__

if TYPE_CHECKING:
    from specloop.audit import AuditReport, audit_verifier
    from specloop.cli.engine import build_engine
    from specloop.compare import load_results
    from specloop.core.batch import Statistics, TrainingBatch
    from specloop.core.best_first_tree import BestFirstTree
    from specloop.core.dynamic_tree import DynamicTree
    from specloop.core.packed_prompts import PackedPrompts
    from specloop.core.proposal import Proposal
    from specloop.core.sampling import Sampling
    from specloop.core.sequences import Sequences
    from specloop.core.shapes import Budget, Chain, Expand, StaticTree, TreeShape
    from specloop.core.suffix_index import SuffixIndex
    from specloop.core.tree import DraftTree
    from specloop.core.verdict import Verdict
    from specloop.core.vocabulary import DraftVocabulary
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
    from specloop.drafters.dflash import DFlashHead, Slot
    from specloop.drafters.dflash2 import DFlash2, DFlash2Head
    from specloop.drafters.dspark import DSpark, DSparkHead
    from specloop.drafters.eagle3 import Eagle3Head
    from specloop.drafters.layer_skip import LayerSkip
    from specloop.drafters.merged import Merged
    from specloop.drafters.mtp import MTPHead
    from specloop.drafters.picking import Scores
    from specloop.drafters.suffix import SuffixDecoding
    from specloop.drafters.token_recycling import TokenRecycling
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
    from specloop.engine.confidence import Confidence
    from specloop.errors import SpecloopError
    from specloop.findings import Finding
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

__all__ = [
    "MTP",
    "AcceptanceGate",
    "Adaptive",
    "AuditReport",
    "BestFirstTree",
    "BlockVerification",
    "Budget",
    "Chain",
    "Confidence",
    "DFlash",
    "DFlash2",
    "DFlash2Head",
    "DFlashHead",
    "DSpark",
    "DSparkHead",
    "Delta",
    "DepthSchedule",
    "DraftModel",
    "DraftTree",
    "DraftVocabulary",
    "Drafter",
    "DynamicTree",
    "Eagle3",
    "Eagle3Head",
    "Engine",
    "Expand",
    "Finding",
    "FunctionDrafter",
    "FunctionVerifier",
    "Greedy",
    "LayerSkip",
    "Level",
    "MTPHead",
    "Match",
    "Merged",
    "NGram",
    "Output",
    "PackedPrompts",
    "Policy",
    "Proposal",
    "Rejection",
    "Relaxed",
    "Report",
    "RequestTree",
    "Sampling",
    "Scores",
    "Sequences",
    "Slot",
    "SpecloopError",
    "StaticTree",
    "Statistics",
    "StepReport",
    "Stream",
    "SuffixDecoding",
    "SuffixIndex",
    "Target",
    "TargetOutput",
    "TokenRecycling",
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
    "findings": "Finding",
    "core.batch": "Statistics TrainingBatch",
    "core.dynamic_tree": "DynamicTree",
    "core.proposal": "Proposal",
    "core.sampling": "Sampling",
    "core.sequences": "Sequences",
    "core.shapes": "Budget Chain Expand StaticTree TreeShape",
    "core.packed_prompts": "PackedPrompts",
    "core.suffix_index": "SuffixIndex",
    "core.tree": "DraftTree",
    "core.verdict": "Verdict",
    "target": "Target TargetOutput",
    "verifiers": "BlockVerification FunctionVerifier Greedy Match Rejection Relaxed Traversal Typical Verifier",
    "verifiers.function": "RequestTree",
    "drafters": "MTP DFlash Drafter DraftModel Eagle3 FunctionDrafter Level NGram TrainableDrafter draft_tree",
    "core.best_first_tree": "BestFirstTree",
    "core.vocabulary": "DraftVocabulary",
    "drafters.picking": "Scores",
    "drafters.eagle3": "Eagle3Head",
    "drafters.mtp": "MTPHead",
    "drafters.dflash": "DFlashHead Slot",
    "drafters.dspark": "DSpark DSparkHead",
    "drafters.dflash2": "DFlash2 DFlash2Head",
    "drafters.suffix": "SuffixDecoding",
    "drafters.token_recycling": "TokenRecycling",
    "drafters.layer_skip": "LayerSkip",
    "drafters.merged": "Merged",
    "engine.confidence": "Confidence",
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
