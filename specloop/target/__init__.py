"""Any transformers causal model, unmodified, as something that scores trees."""

from specloop.target.attention import CachedAttention
from specloop.target.block import Block
from specloop.target.cache import KVCache, LayerShape
from specloop.target.layout import Layout, Reach
from specloop.target.target import Target, TargetOutput

__all__ = ["Block", "CachedAttention", "KVCache", "LayerShape", "Layout", "Reach", "Target", "TargetOutput"]
