"""How fast the encoder runs here, on invented pixels."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prestomap.models import gaps
from prestomap.models.encoder import Precision
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.weights import Weights
from prestomap.models.series import CHANNELS, NO_LANDCOVER, OPTICAL, Series

# One month in so many has no clear observation.
_CLOUDY_EVERY = 4
_REPEATS = 3


@dataclass(frozen=True)
class Trial:
    config: EncoderConfig
    months: int = 12
    sources: tuple[str, ...] = ("s2", "s1", "weather", "dem")
    precision: Precision = "auto"

    def seconds_of_a_pixel(self, pixels: int, device: str, clock: Callable[[], float] = time.perf_counter) -> float:
        from prestomap.models.presto.embedder import Embedder

        embed = Embedder(Weights.untrained(config=self.config), self.precision, device)
        series = self._series(pixels)
        times = []
        for _ in range(_REPEATS):
            began = clock()
            embed(series)
            times.append(clock() - began)
        return min(times) / pixels

    def _series(self, pixels: int) -> Series:
        """Which tokens there are decides the time, and their values do not."""
        channels = [name for source in self.sources for name in gaps.SOURCES.get(source, ())]
        values = np.full((pixels, self.months, len(CHANNELS)), np.nan, np.float32)
        values[..., np.isin(CHANNELS, channels)] = 0.1
        values[:, _CLOUDY_EVERY - 1 :: _CLOUDY_EVERY, np.isin(CHANNELS, OPTICAL)] = np.nan
        landcover = np.full(values.shape[:2], 0 if "landcover" in channels else NO_LANDCOVER)
        return Series(values, landcover, np.zeros_like(landcover), np.zeros((pixels, 2)))
