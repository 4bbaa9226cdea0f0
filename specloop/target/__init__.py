"""Any transformers causal model, unmodified, as something that scores trees."""

from specloop.target.block import Block
from specloop.target.cache import KVCache
from specloop.target.target import Target, TargetOutput

__all__ = ["Block", "KVCache", "Target", "TargetOutput"]
