"""Each pixel's verdict: unchanged, changed or uncertain."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.grid import Box, Zone
from prestomap.pipeline.results.change.classes import ClassPair
from prestomap.pipeline.results.change.pair import Mask
from prestomap.pipeline.results.change.posterior import JointPrior, Matrix

# A pixel is called changed, or unchanged, if it is so with at least this probability.
CONFIDENCE = 0.8
_PIXELS_AT_ONCE = 2**15


@dataclass(frozen=True)
class Verdicts:
    """Of a box. All but the last are (y, x).

    Attributes:
        probability: Of change. It is NaN where the pixel is not compared.
        is_confident: Whether it is confidently changed, or confidently unchanged.
        before: With `after`, its classes. They are the same for an unchanged pixel, even if the maps disagree.
        expected_hectares: The land that is expected to go from each class to each.
    """

    probability: NDArray[np.float32]
    is_confident: Mask
    is_mapped_now: Mask
    before: NDArray[np.intp]
    after: NDArray[np.intp]
    expected_hectares: Matrix


@dataclass(frozen=True)
class Judge:
    pair: ClassPair
    prior: JointPrior

    def verdicts(self, zone: Zone, box: Box, hectares: NDArray[np.float64] | float = 0) -> Verdicts:
        """`hectares` is each pixel's area, for those who want sums."""
        pair = self.pair
        before = pair.before.classes(zone, box)
        after = pair.after.classes(zone, box)
        is_compared = pair.is_compared(before, after)
        probability = np.full(box.shape, np.nan, np.float32)
        is_unchanged = np.zeros(box.shape, bool)
        lasting_class = np.zeros(box.shape, np.intp)
        expected_hectares = np.zeros((len(pair.classes), len(pair.classes)))

        if is_compared.any():
            pixels = np.flatnonzero(is_compared)
            pixel_hectares = np.broadcast_to(hectares, box.shape)[is_compared]
            packed_before = pair.before.packed_probabilities(zone, box, is_compared)
            packed_after = pair.after.packed_probabilities(zone, box, is_compared)
            for start in range(0, len(pixels), _PIXELS_AT_ONCE):
                batch = slice(start, start + _PIXELS_AT_ONCE)
                posterior = self.prior.posterior(
                    pair.before.unpack(packed_before[batch]),
                    pair.after.unpack(packed_after[batch]),
                    pixel_hectares[batch],
                )
                probability.flat[pixels[batch]] = posterior.changed
                is_unchanged.flat[pixels[batch]] = posterior.unchanged >= CONFIDENCE
                lasting_class.flat[pixels[batch]] = posterior.lasting_class
                expected_hectares += posterior.hectares

        is_changed = (probability >= CONFIDENCE) & (before != after)
        return Verdicts(
            probability=probability,
            is_confident=is_changed | is_unchanged,
            is_mapped_now=after != pair.after.unmapped,
            before=np.where(is_unchanged, lasting_class, before),
            after=np.where(is_unchanged, lasting_class, after),
            expected_hectares=expected_hectares,
        )
