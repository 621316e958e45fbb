"""Whether two heads differ, from their errors on the same samples."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit


class Difference(NamedTuple):
    """A difference of two means, with its 95% interval."""

    mean: float
    low: float
    high: float

    def scaled(self, factor: float) -> "Difference":
        return Difference(self.mean * factor, self.low * factor, self.high * factor)

    def sign(self, negligible: float) -> int:
        """1 or -1 if the interval leaves out zero and the difference is more than `negligible`, and else 0."""
        if abs(self.mean) <= negligible or self.low <= 0 <= self.high:
            return 0
        return 1 if self.mean > 0 else -1


def paired_difference(
    differences: NDArray[Any], weights: NDArray[Any], blocks: NDArray[Any], unseen: float = 0
) -> Difference:
    """The weighted mean of each sample's difference. Blocks, not samples, are taken to be independent.

    `unseen` is the effect on the mean of one more place that went either way. It keeps the interval honest where
    only a handful of places differ.
    """
    shares = weights / weights.sum()
    mean = float(shares @ differences)
    _, block = np.unique(blocks, return_inverse=True)
    residuals = np.bincount(block, shares * (differences - mean))
    freedom = max(len(residuals) - 1, 1)
    variance = residuals @ residuals * len(residuals) / freedom + 2 * unseen**2
    margin = float(stdtrit(freedom, 0.975) * variance**0.5)
    return Difference(mean, mean - margin, mean + margin)
