"""One target over several processes, by pipeline stages and tensor shards. Every rank runs the same loop."""

from specloop.parallel.replica import RankLost
from specloop.parallel.world import Parallel

__all__ = ["Parallel", "RankLost"]
