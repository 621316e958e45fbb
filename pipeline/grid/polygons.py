"""The pixels whose centres polygons hold, for many polygons at once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from prestomap.pipeline.grid.boxes import Box
from prestomap.pipeline.grid.zones import Index

_CANDIDATES_AT_ONCE = 500_000


class PolygonPixels(NamedTuple):
    """For each pixel, the position of its polygon, and its place in the zone."""

    polygon: NDArray[np.intp]
    east: Index
    north: Index


def pixels_in(
    polygons: NDArray[Any], metres: int, strides: Index | None = None, within: Box | None = None
) -> Iterator[PolygonPixels]:
    """In parts of bounded size, each of whole polygons. Polygons are in a zone's metres, and may overlap.

    With `strides`, only each polygon's pixels whose numbers are multiples of its stride are looked at.
    """
    if strides is None:
        strides = np.ones(len(polygons), np.int64)
    west, south, east, north = np.floor(shapely.bounds(polygons).T / metres).astype(np.int64)
    if within:
        west, south = np.maximum([west, south], [[within.west], [within.south]])
        east, north = np.minimum([east, north], [[within.east - 1], [within.north - 1]])
    west = west // strides * strides
    south = south // strides * strides
    columns = np.maximum((east - west) // strides + 1, 0)
    counts = columns * np.maximum((north - south) // strides + 1, 0)

    part_of_polygon = counts.cumsum() // _CANDIDATES_AT_ONCE
    for part in np.split(np.arange(len(polygons)), np.flatnonzero(np.diff(part_of_polygon)) + 1):
        polygon = part.repeat(counts[part])
        number = np.arange(len(polygon)) - (counts[part].cumsum() - counts[part]).repeat(counts[part])
        row, column = np.divmod(number, columns[polygon])
        candidates = PolygonPixels(
            polygon, west[polygon] + column * strides[polygon], south[polygon] + row * strides[polygon]
        )
        is_inside = hold_centres(polygons, candidates, metres)
        yield PolygonPixels(*(values[is_inside] for values in candidates))


def hold_centres(polygons: NDArray[Any], pixels: PolygonPixels, metres: int) -> NDArray[np.bool_]:
    """Whether each pixel's centre is in its own polygon."""
    needed = polygons[np.unique(pixels.polygon)]
    shapely.prepare(needed)
    x = (pixels.east + 0.5) * metres
    y = (pixels.north + 0.5) * metres
    is_inside: NDArray[np.bool_] = shapely.contains_xy(polygons[pixels.polygon], x, y)
    shapely.destroy_prepared(needed)
    return is_inside
