"""Kernels for speculative decoding. Each op has a Triton kernel and a torch reference behind one signature.

The reference is the kernel's oracle in tests, and its fallback. The ops that dominate on a CPU also have a C kernel.

Shapes use B requests, N tree nodes (at most 256), V vocabulary and R rows. Integer tensors are int64, and sampling
settings are float64. A tree is `tokens` and `parents`, both [B, N]. Node 0 is the root, parents come before children,
and an empty node holds -1 in both. A request whose root token is -1 is idle. On a GPU no op reads a tensor's values on
the host.

Views of logits, histories and caches are read in place. They need unit stride in the last dimension, and may span more
than 2^31 elements.
"""

from .ancestry import pack_bits, tree_mask
from .attention.compact import compact_pool
from .attention.prefill import prefill_attention
from .attention.tree import pooled_tree_attention
from .backend import resolve_backend
from .drafting.dynamic_tree import best_candidates, prune_tree
from .drafting.ngram import ngram_search
from .sampling.choose import choose_tokens
from .sampling.noise import gumbel_noise
from .sampling.params import SamplingParams
from .sampling.penalties import apply_penalties
from .sampling.truncation import truncation_threshold
from .training.distillation import distillation_loss
from .verification.lossy import verify_relaxed, verify_typical
from .verification.match import verify_greedy, verify_match
from .verification.rejection import verify_block, verify_rejection, verify_traversal
from .verification.walk import walk_tree

__all__ = [
    "SamplingParams",
    "apply_penalties",
    "best_candidates",
    "choose_tokens",
    "compact_pool",
    "distillation_loss",
    "gumbel_noise",
    "ngram_search",
    "pack_bits",
    "pooled_tree_attention",
    "prefill_attention",
    "prune_tree",
    "resolve_backend",
    "tree_mask",
    "truncation_threshold",
    "verify_block",
    "verify_greedy",
    "verify_match",
    "verify_rejection",
    "verify_relaxed",
    "verify_traversal",
    "verify_typical",
    "walk_tree",
]
