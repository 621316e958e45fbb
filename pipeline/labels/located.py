"""Series that know which pixel and period they are of."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models import gaps, tensor_file
from prestomap.models.series import Series
from prestomap.pipeline.grid import PIXEL

# The columns of a table that name a series: its pixel, and its first month, such as "2023-05".
KEY = [*PIXEL, "start"]
# A series' radar is of one of these, by its position here, or else of an unknown one.
DIRECTIONS = ("ascending", "descending")
UNKNOWN_DIRECTION = -1


@dataclass(frozen=True)
class LocatedSeries:
    """All have the same calendar months. `keys` has a row of `KEY` for each."""

    keys: pd.DataFrame
    series: Series
    directions: NDArray[np.int8]

    @classmethod
    def concatenate(cls, parts: Sequence["LocatedSeries"]) -> "LocatedSeries":
        keys = pd.concat([part.keys for part in parts], ignore_index=True)
        directions = np.concatenate([part.directions for part in parts])
        return cls(keys, Series.concatenate([part.series for part in parts]), directions)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: NDArray[np.intp] | NDArray[np.bool_]) -> "LocatedSeries":
        return LocatedSeries(self.keys.iloc[rows].reset_index(drop=True), self.series[rows], self.directions[rows])

    def rows_of(self, pixels: pd.DataFrame) -> NDArray[np.intp]:
        """The first that has each one's key, or -1."""
        numbered = self.keys.assign(row=np.arange(len(self))).drop_duplicates(KEY)
        return np.asarray(pixels[KEY].merge(numbered, on=KEY, how="left")["row"].fillna(-1), np.intp)

    def at(self, pixels: pd.DataFrame) -> "LocatedSeries":
        """In their order. A pixel that is not here has nothing observed."""
        rows = self.rows_of(pixels)
        series = self.series[rows]
        if (rows < 0).any():
            series = gaps.keep_only(series, gaps.observed(series) & (rows >= 0))
        return LocatedSeries(pixels[KEY].reset_index(drop=True), series, self.directions[rows])

    def arrays(self) -> tensor_file.Arrays:
        series = self.series
        return {
            **key_arrays(self.keys),
            "values": series.values,
            "landcover": series.landcover.astype(np.uint8),
            "months": series.months.astype(np.uint8),
            "latlon": series.latlon,
            "directions": self.directions,
            **tensor_file.nest("extra", series.extra),
        }

    @classmethod
    def of_arrays(cls, arrays: tensor_file.Arrays) -> "LocatedSeries":
        extra = tensor_file.below("extra", arrays)
        series = Series(arrays["values"], arrays["landcover"], arrays["months"], arrays["latlon"], extra)
        return cls(keys_of(arrays), series, arrays["directions"])

    def fingerprint(self) -> str:
        """Whatever their order. Places are left out, as their last digits differ from machine to machine."""
        ordered = self[np.asarray(self.keys.sort_values(KEY).index)].arrays()
        del ordered["latlon"]
        return hashlib.sha256(tensor_file.pack("series", ordered, {})).hexdigest()


def key_arrays(keys: pd.DataFrame) -> tensor_file.Arrays:
    starts = keys["start"].to_numpy(str).astype("datetime64[M]")
    return {"pixels": keys[PIXEL].to_numpy(np.int64), "starts": starts.astype(np.int64)}


def keys_of(arrays: tensor_file.Arrays) -> pd.DataFrame:
    return pd.DataFrame(arrays["pixels"], columns=PIXEL).assign(
        start=arrays["starts"].astype("datetime64[M]").astype(str)
    )
