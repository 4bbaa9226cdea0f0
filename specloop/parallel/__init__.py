"""Pipeline, tensor and data parallelism for a target, under torchrun."""

from specloop.core.ranks import RankLost
from specloop.parallel.world import Parallel

__all__ = ["Parallel", "RankLost"]
