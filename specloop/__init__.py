"""Speculative decoding for research: compose a target, a drafter and a verifier, and measure the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from specloop.lazy import LazyExports
from specloop.version import __version__ as __version__

if TYPE_CHECKING:
    from specloop.audit import AuditReport as AuditReport
    from specloop.audit import audit_verifier as audit_verifier
    from specloop.cli.engine import build_engine as build_engine
    from specloop.cli.run_result import RunResult as RunResult
    from specloop.cli.run_result import evaluate as evaluate
    from specloop.compare import load_results as load_results
    from specloop.core.best_first_tree import BestFirstTree as BestFirstTree
    from specloop.core.dynamic_tree import DynamicTree as DynamicTree
    from specloop.core.packed_prompts import PackedPrompts as PackedPrompts
    from specloop.core.proposal import Proposal as Proposal
    from specloop.core.sampling import Sampling as Sampling
    from specloop.core.sequences import Sequences as Sequences
    from specloop.core.shapes import Budget as Budget
    from specloop.core.shapes import Chain as Chain
    from specloop.core.shapes import Expand as Expand
    from specloop.core.shapes import StaticTree as StaticTree
    from specloop.core.shapes import TreeShape as TreeShape
    from specloop.core.suffix_index import SuffixIndex as SuffixIndex
    from specloop.core.tree import DraftTree as DraftTree
    from specloop.core.verdict import Verdict as Verdict
    from specloop.core.vocabulary import DraftVocabulary as DraftVocabulary
    from specloop.drafters import Drafter as Drafter
    from specloop.drafters import DraftModel as DraftModel
    from specloop.drafters import FunctionDrafter as FunctionDrafter
    from specloop.drafters import TrainableDrafter as TrainableDrafter
    from specloop.drafters.batch import TrainingBatch as TrainingBatch
    from specloop.drafters.cacheless import CachelessDrafter as CachelessDrafter
    from specloop.drafters.cacheless import CachelessHead as CachelessHead
    from specloop.drafters.caching import CachingDrafter as CachingDrafter
    from specloop.drafters.caching import DrafterCache as DrafterCache
    from specloop.drafters.caching import NewTokens as NewTokens
    from specloop.drafters.dflash import DFlash as DFlash
    from specloop.drafters.dflash import DFlashHead as DFlashHead
    from specloop.drafters.dflash import Slot as Slot
    from specloop.drafters.dflash2.drafter import DFlash2 as DFlash2
    from specloop.drafters.dflash2.head import DFlash2Head as DFlash2Head
    from specloop.drafters.dspark.drafter import DSpark as DSpark
    from specloop.drafters.dspark.head import DSparkHead as DSparkHead
    from specloop.drafters.eagle3 import Eagle3 as Eagle3
    from specloop.drafters.eagle3 import Eagle3Head as Eagle3Head
    from specloop.drafters.gemma4_assistant.drafter import Gemma4Assistant as Gemma4Assistant
    from specloop.drafters.gemma4_assistant.head import Gemma4AssistantHead as Gemma4AssistantHead
    from specloop.drafters.head import TrainingAttention as TrainingAttention
    from specloop.drafters.layer_skip import LayerSkip as LayerSkip
    from specloop.drafters.merged import Merged as Merged
    from specloop.drafters.mtp import MTP as MTP
    from specloop.drafters.mtp import MTPHead as MTPHead
    from specloop.drafters.ngram import NGram as NGram
    from specloop.drafters.picking import Level as Level
    from specloop.drafters.picking import Scores as Scores
    from specloop.drafters.picking import draft_tree as draft_tree
    from specloop.drafters.suffix import SuffixDecoding as SuffixDecoding
    from specloop.drafters.token_recycling import TokenRecycling as TokenRecycling
    from specloop.engine import Delta as Delta
    from specloop.engine import Engine as Engine
    from specloop.engine import Output as Output
    from specloop.engine import Policy as Policy
    from specloop.engine.confidence import Confidence as Confidence
    from specloop.engine.policies import AcceptanceGate as AcceptanceGate
    from specloop.engine.policies import Adaptive as Adaptive
    from specloop.engine.policies import DepthSchedule as DepthSchedule
    from specloop.engine.policies import StepReport as StepReport
    from specloop.engine.stream import Stream as Stream
    from specloop.errors import SpecloopError as SpecloopError
    from specloop.findings import Finding as Finding
    from specloop.reporting.report import Report as Report
    from specloop.target import AttentionSpan as AttentionSpan
    from specloop.target import KVSpec as KVSpec
    from specloop.target import Target as Target
    from specloop.target import TargetKV as TargetKV
    from specloop.target import TargetOutput as TargetOutput
    from specloop.target.key_rotation import KeyRotation as KeyRotation
    from specloop.training import OnlineTraining as OnlineTraining
    from specloop.training import Training as Training
    from specloop.training import TrainingData as TrainingData
    from specloop.training import train_drafter as train_drafter
    from specloop.verifiers import BlockVerification as BlockVerification
    from specloop.verifiers import FunctionVerifier as FunctionVerifier
    from specloop.verifiers import Match as Match
    from specloop.verifiers import Rejection as Rejection
    from specloop.verifiers import Traversal as Traversal
    from specloop.verifiers import Verifier as Verifier
    from specloop.verifiers.function import RequestTree as RequestTree
    from specloop.verifiers.lossy import Relaxed as Relaxed
    from specloop.verifiers.lossy import Typical as Typical
    from specloop.verifiers.match import Greedy as Greedy

_exports = LazyExports(__name__)
__all__ = _exports.names()


def __getattr__(name: str) -> Any:
    if name in ("audit", "evaluation", "parallel", "planning", "reporting", "training"):
        return import_module(f"{__name__}.{name}")
    return _exports.load(name)


def __dir__() -> list[str]:
    return __all__
