"""The labelled pixels of a fit, as they are kept for `review`, `compare` and `parcels`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from prestomap.models import tensor_file
from prestomap.models.heads.features import Features
from prestomap.pipeline.grid import pixel_hash
from prestomap.pipeline.labels import merging
from prestomap.pipeline.labels.located import LocatedSeries, key_arrays, keys_of
from prestomap.pipeline.labels.values import SEVERAL
from prestomap.pipeline.storage.fits import read_kept
from prestomap.pipeline.storage.output import Output

# Each polygon keeps its share of so many series, and at least a few.
_SERIES_OF_POLYGONS = 20_000
_FEWEST_OF_A_POLYGON = 4


@dataclass(frozen=True)
class Examples:
    """
    Attributes:
        pixels: As in `Labels`, with their `start`.
        out_of_fold: (pixel, output), by heads that never saw the pixel's block. NaN where there is none.
        series: Of every point, and of some pixels of every polygon.
    """

    pixels: pd.DataFrame
    out_of_fold: Features
    series: LocatedSeries

    @classmethod
    def of(cls, pixels: pd.DataFrame, series: LocatedSeries, out_of_fold: Features | None = None) -> "Examples":
        """`series` has that of each pixel, in order."""
        pixels = pixels.reset_index(drop=True)
        field = merging.fields(pixels)
        polygons = max(1, field[pixels["polygon"]].nunique())
        draws = pd.Series(pixel_hash(pixels["east"].to_numpy(), pixels["north"].to_numpy()))
        is_kept = draws.groupby(field).rank("first") <= max(_FEWEST_OF_A_POLYGON, _SERIES_OF_POLYGONS // polygons)
        if out_of_fold is None:
            out_of_fold = np.zeros((len(pixels), 0), np.float32)
        return cls(pixels, out_of_fold, series[is_kept.to_numpy()])

    def with_series(self) -> pd.DataFrame:
        """The pixels that have one, in the order of `series`. They share all the area of their fields."""
        field = merging.fields(self.pixels)
        is_kept = self.series.rows_of(self.pixels) >= 0
        area_of_field = self.pixels["area"].groupby(field).transform("sum")
        kept_of_field = pd.Series(is_kept).groupby(field).transform("sum")
        return self.pixels.assign(area=area_of_field / kept_of_field)[is_kept].reset_index(drop=True)

    def to_bytes(self) -> bytes:
        codes, values = pd.factorize(self.pixels["value"])
        is_text = not pd.api.types.is_float_dtype(self.pixels["value"])
        arrays = {
            **key_arrays(self.pixels),
            "value": codes if is_text else self.pixels["value"].to_numpy(),
            "group": self.pixels["group"].to_numpy(np.uint64),
            "polygon": self.pixels["polygon"].to_numpy(bool),
            "area": self.pixels["area"].to_numpy(float),
            "out_of_fold": self.out_of_fold,
            **tensor_file.nest("series", self.series.arrays()),
        }
        return tensor_file.pack("labels", arrays, {"values": list(values) if is_text else None})

    @classmethod
    def read(cls, output: Output, file: str) -> "Examples":
        arrays, description = tensor_file.unpack("labels", read_kept(output, file), output.url(file))
        pixels = keys_of(arrays).assign(**{name: arrays[name] for name in ("value", "group", "polygon", "area")})
        if description["values"] is not None:
            pixels["value"] = np.array(description["values"], str)[arrays["value"]]
        return cls(pixels, arrays["out_of_fold"], LocatedSeries.of_arrays(tensor_file.below("series", arrays)))


def targets_of(values: pd.Series, task: str, classes: tuple[str, ...]) -> Features:
    """(pixel, output). A value that is none of the classes has only zeros."""
    if task == "regression":
        return np.asarray(values, np.float32)[:, None]
    if task == "multilabel":
        return np.asarray(values.str.get_dummies(SEVERAL).reindex(columns=list(classes), fill_value=0), np.float32)
    return np.asarray(values.to_numpy(str)[:, None] == np.array(classes), np.float32)
