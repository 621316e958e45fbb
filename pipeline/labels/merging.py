"""Steps on a table of labelled pixels: group near ones, merge repeated ones, and thin a table that is too long."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from prestomap.pipeline.grid import PIXEL, pixel_hash

MOST_PIXELS = 200_000
# Points in one fixed square of this side share a group.
_POINT_GROUP_METRES = 160


class Merged(NamedTuple):
    """`duplicates` counts the labels that repeated another, and `conflicts` the pixels that had different values."""

    pixels: pd.DataFrame
    duplicates: int
    conflicts: int


def with_groups(pixels: pd.DataFrame, metres: int, names: pd.Series) -> pd.DataFrame:
    """Features that have `names` are grouped by those, and others by place. Neither depends on the file's order."""
    east = pixels["east"].to_numpy()
    north = pixels["north"].to_numpy()
    hashes = pd.Series(pixel_hash(east, north), index=pixels.index)
    polygon_groups = hashes.groupby(pixels["feature"]).transform("min")
    point_groups = pixel_hash(east * metres // _POINT_GROUP_METRES, north * metres // _POINT_GROUP_METRES)
    groups = np.where(pixels["polygon"], polygon_groups, point_groups)
    name_of_pixel = names.index.get_indexer(pixels["feature"])
    is_named = name_of_pixel >= 0
    groups[is_named] = pd.util.hash_array(names.to_numpy(object))[name_of_pixel[is_named]]
    return pixels.assign(group=groups)


def fields(pixels: pd.DataFrame) -> pd.Series:
    """A number for each pixel, which those of one polygon's label share. A point is a field by itself."""
    place = pixels["group"].where(pixels["polygon"], pixel_hash(pixels["north"].to_numpy(), pixels["east"].to_numpy()))
    return pixels.groupby([place, "start", "value"]).ngroup()


def merge_repeats(pixels: pd.DataFrame, time_column: str, task: str) -> Merged:
    """One label for each pixel and time. Numbers are averaged, and a pixel that is given two classes is left out."""
    by_pixel = pixels.sort_values("value").groupby([*PIXEL, time_column], dropna=False)
    merged = by_pixel.agg(
        value=("value", "mean" if task == "regression" else "first"),
        group=("group", "min"),
        polygon=("polygon", "all"),
        area=("area", "max"),
    )
    distinct_values = by_pixel["value"].nunique()
    if task != "regression":
        merged = merged[distinct_values == 1]
    return Merged(
        pixels=merged.reset_index(),
        duplicates=int((by_pixel.size() - distinct_values).sum()),
        conflicts=int((distinct_values > 1).sum()),
    )


def strata(pixels: pd.DataFrame, task: str) -> pd.Series:
    """Each pixel's class. A regression's pixels are all one stratum."""
    if task == "regression":
        return pd.Series(0.0, pixels.index)
    return pixels["value"]


def thinned(pixels: pd.DataFrame, task: str) -> pd.DataFrame:
    """A fixed sample of about `MOST_PIXELS`, in which every class keeps its share and at least one pixel."""
    # With the axes swapped, this draw is independent of the one that chose each polygon's pixels.
    draws = pd.Series(pixel_hash(pixels["north"].to_numpy(), pixels["east"].to_numpy()), pixels.index)
    by_stratum = draws.groupby(strata(pixels, task))
    quota = np.ceil(by_stratum.transform("size") * MOST_PIXELS / len(pixels))
    return pixels[by_stratum.rank() <= quota].reset_index(drop=True)
