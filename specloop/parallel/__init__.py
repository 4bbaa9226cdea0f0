"""One target over several processes, by pipeline stages and tensor shards. Every rank runs the same loop."""

from specloop.core.ranks import RankLost
from specloop.parallel.world import Parallel

__all__ = ["Parallel", "RankLost"]
