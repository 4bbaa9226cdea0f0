"""DSpark: DFlash's block, a Markov bias that ties each token to the one before it, and a confidence head."""

from specloop.drafters.dspark.drafter import DSpark
from specloop.drafters.dspark.head import DSparkHead

__all__ = ["DSpark", "DSparkHead"]
