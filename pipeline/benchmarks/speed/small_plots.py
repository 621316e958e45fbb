"""A synthetic landscape that is as hard to map as farmland: small plots, painted with real crops' series."""

import os
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models.downloads import DATA_VARIABLE
from prestomap.models.heads.features import bridge_gaps
from prestomap.models.series import CHANNELS
from prestomap.pipeline.benchmarks.demo.landscape import Landscape, blur, lay_out_fields, smooth_noise
from prestomap.stac.raster import Pixels

# WorldCereal's extractions for France, with labels from the French parcel register. They start in November.
SERIES_FILE = "series/france_2023.npz"
_FIRST_MONTH = 11
_FEWEST_OF_A_CROP = 9
# Of the demo's fields: plots are 4 to 7 pixels wide, and 7 to 14 long.
_PLOT_SCALE = 0.4
_DAYS_IN_A_MONTH = 30.5


def series_at_hand() -> Path | None:
    file = Path(os.environ.get(DATA_VARIABLE, ""), SERIES_FILE)
    return file if file.is_file() else None


class SmallPlots(Landscape):
    """Each plot has two real series of one crop, a little early or late, and its pixels are mixtures of the two."""

    def __init__(self, shape: tuple[int, int], series_file: Path, left: int, top: int, seed: int = 0) -> None:
        super().__init__(shape, left=left, top=top, seed=seed)
        rng = np.random.default_rng([seed, 1])
        with np.load(series_file) as arrays:
            crops = pd.Series(arrays["label"].astype(str))
            is_common = (crops.groupby(crops).transform("size") >= _FEWEST_OF_A_CROP).to_numpy()
            self._series = arrays["values"][is_common].astype(np.float32).transpose(1, 2, 0)
        bridge_gaps(self._series)
        self._series[:, CHANNELS.index("B8A")] = self._series[:, CHANNELS.index("B08")]  # The file lacks it.
        is_whole = np.isfinite(self._series).all((0, 1))
        self._series = self._series[..., is_whole]
        crop_of_series, names = pd.factorize(crops[is_common][is_whole], sort=True)
        self.names = tuple(names)

        self._plot_of_pixel, plots = lay_out_fields(rng, shape, _PLOT_SCALE)
        first = rng.integers(len(crop_of_series), size=plots)
        self._series_of_plot = first, _another_of_each(rng, crop_of_series, first)
        self._months_late = rng.normal(0, 0.25, plots)
        self._gain = rng.normal(1, 0.04, plots)
        share_of_second = rng.uniform(0, 0.5, plots)[self._plot_of_pixel] + 0.1 * smooth_noise(rng, shape, 3)
        self._share_of_second = share_of_second.clip(0, 1).astype(np.float32)
        self.cover = crop_of_series[first].astype(np.uint8)[self._plot_of_pixel]

    def reflectance(self, day: date, band: str) -> Pixels:
        first, second = (self._on(day, band, series) * self._gain for series in self._series_of_plot)
        return self._mixed(first, second)

    def backscatter(self, day: date, polarisation: str) -> Pixels:
        first, second = (10 ** (self._on(day, polarisation, series) / 10) for series in self._series_of_plot)
        return self._mixed(first, second)

    def _on(self, day: date, band: str, series: NDArray[np.int64]) -> NDArray[np.float64]:
        """(plot,), between the middles of the two nearest months."""
        months = self._series[:, CHANNELS.index(band)]
        time = (day.month - _FIRST_MONTH) % 12 + day.day / _DAYS_IN_A_MONTH - 0.5
        plot_time = (time - self._months_late).clip(0, len(months) - 1.001)
        before = plot_time.astype(int)
        share_of_next = plot_time - before
        return np.asarray(months[before, series] * (1 - share_of_next) + months[before + 1, series] * share_of_next)

    def _mixed(self, first: NDArray[np.float64], second: NDArray[np.float64]) -> Pixels:
        of_first = first.astype(np.float32)[self._plot_of_pixel]
        of_second = second.astype(np.float32)[self._plot_of_pixel]
        return blur(of_first + self._share_of_second * (of_second - of_first))


def _another_of_each(rng: np.random.Generator, crops: NDArray[np.intp], series: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each of some series, a random one of the same crop."""
    others = np.empty_like(series)
    for crop in np.unique(crops):
        is_of_crop = crops[series] == crop
        others[is_of_crop] = rng.choice(np.flatnonzero(crops == crop), is_of_crop.sum())
    return others
