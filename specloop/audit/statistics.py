"""Do these counts of whole sequences come from this law?"""

from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special, stats

from specloop.audit.exact import Table

POWER = 0.95
_SMALLEST_CELL = 10  # expected draws; below it a G statistic is not chi-square enough at the levels used here

Counts = NDArray[np.int64]


class SequenceTest:
    """A family of tests, joined by Bonferroni's bound. Counts are flat, in the law's order, and may be batched.

    The G-test on whole sequences sees any bias, but its many cells dilute a slight one. So each window of consecutive
    positions has a G-test too. Rare cells are pooled there, so a last test looks at every sequence by itself.
    """

    def __init__(self, law: Table, samples: int) -> None:
        self._samples, self._law = samples, law.ravel()
        vocab_size, length = len(law), law.ndim
        spans = sorted(combinations(range(length + 1), 2), key=lambda span: span[0] - span[1])  # the whole comes first
        sequences = np.arange(law.size)
        self._windows = [
            _Window(sequences // vocab_size ** (length - stop) % vocab_size ** (stop - start), samples * self._law)
            for start, stop in spans
        ]
        self._tests = len(self._windows) + 1

    def p_value(self, counts: Counts) -> Any:
        """0 if a sequence is impossible."""
        # Chernoff's bound on both tails of each possible sequence's count.
        single = 2 * np.count_nonzero(self._law) * np.exp(-self._surprise(counts).max(-1))
        return np.minimum(self._tests * np.min([single, *(w.p_value(counts) for w in self._windows)], axis=0), 1)

    def most_distorted(self, counts: Counts) -> int:
        """The sequence whose count is the least likely; among impossible ones, the commonest."""
        return int(np.lexsort([counts, self._surprise(counts)])[-1])

    def total_variation(self, counts: Counts) -> float:
        return float(np.abs(counts / self._samples - self._law).sum() / 2)

    def sampling_floor(self) -> float:
        """The mean `total_variation` of draws from the law itself, by de Moivre's mean deviation of a binomial."""
        above = np.floor(self._samples * self._law) + 1
        return float((above * (1 - self._law) * stats.binom.pmf(above, self._samples, self._law)).sum() / self._samples)

    def detectable_bias(self, alpha: float) -> float:
        """The total variation that the whole-sequence test finds with probability `POWER`, however it is spread.

        G is non-central chi-square with parameter 2 n KL, and KL is at least 2 TV^2 (Pinsker).
        """
        freedom = max(self._windows[0].freedom, 1)
        noncentrality = special.chndtrinc(stats.chi2.isf(alpha / self._tests, freedom), freedom, 1 - POWER)
        return float(np.sqrt(noncentrality / (4 * self._samples)))

    def _surprise(self, counts: Counts) -> Table:
        share = counts / self._samples
        return self._samples * (special.rel_entr(share, self._law) + special.rel_entr(1 - share, 1 - self._law))


class _Window:
    """A G-test with Williams' correction, on the sequences grouped by `keys`."""

    def __init__(self, keys: Counts, expected: Table) -> None:
        possible = expected.nonzero()[0]
        cells = _pooled(np.bincount(keys, expected).astype(float))[keys[possible]]
        self._group = sparse.csr_array((np.ones(len(cells)), (possible, cells)), shape=(len(keys), cells.max() + 1))
        self._expected = expected @ self._group
        self.freedom = len(self._expected) - 1

    def p_value(self, counts: Counts) -> Any:
        if self.freedom == 0:
            return np.ones(counts.shape[:-1])
        g = 2 * special.kl_div(counts @ self._group, self._expected).sum(-1)
        williams = 1 + ((1 / self._expected).sum() - 1 / self._expected.sum()) / (6 * self.freedom)
        return special.chdtrc(self.freedom, g / williams)


def _pooled(expected: Table) -> Counts:
    """A cell for each entry. From the rarest up, entries share one until it is large enough."""
    cells = np.empty(len(expected), dtype=np.int64)
    full, filling = 0, 0.0
    for entry in expected.argsort(kind="stable"):
        cells[entry] = full
        filling += expected[entry]
        if filling >= _SMALLEST_CELL:
            full, filling = full + 1, 0.0
    return np.minimum(cells, max(full - 1, 0))
