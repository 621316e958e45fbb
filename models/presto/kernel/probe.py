"""Invented pixels, of plausible values, on which a kernel is checked."""

import numpy as np

from prestomap.models.presto.tokens import Inputs
from prestomap.models.series import NO_LANDCOVER, Series

# In the order of the channels.
_GREEN = (-9, -15, 0.03, 0.06, 0.04, 0.1, 0.3, 0.38, 0.4, 0.42, 0.19, 0.09, 295, 0.006, 100, 1)
_BARE = (-14, -25, 0.1, 0.14, 0.19, 0.22, 0.24, 0.25, 0.26, 0.27, 0.36, 0.3, 275, 0, 1500, 15)
# Pixels for each number of steps. Errors are largest with few tokens.
_PIXELS = {2: 32, 12: 4}


def probe_pixels() -> list[Inputs]:
    """The pixels of each batch have equally many tokens."""
    rng = np.random.default_rng(0)
    batches = []
    for steps, pixels in _PIXELS.items():
        greenness = rng.random((pixels, steps, 1)) + rng.normal(0, 0.05, (pixels, steps, len(_GREEN)))
        values = greenness * _GREEN + (1 - greenness) * _BARE
        landcover = np.full((pixels, steps), NO_LANDCOVER)
        landcover[:, 0] = rng.integers(NO_LANDCOVER, size=pixels)
        months = (rng.integers(12, size=(pixels, 1)) + np.arange(steps)) % 12
        latlon = rng.uniform((-55, -180), (70, 180), (pixels, 2))
        batches.append(Inputs.of(Series(values.astype(np.float32), landcover, months, latlon)))
    return batches
