"""Grids of 20, 30 or 60 m. A coarse pixel sums up the 10 m pixels within it, so that resolutions agree."""

from typing import Any

import numpy as np
import rasterio
from numpy.typing import DTypeLike, NDArray

from prestomap.stac.opening import with_dataset
from prestomap.stac.raster import (
    FINEST_RESOLUTION,
    Lookup,
    Mask,
    PixelGrid,
    Pixels,
    RawWindow,
    pixel_metres,
    read_nearest,
    read_window,
)
from prestomap.stac.scene import Asset
from prestomap.stac.settings import Network

# The coarsest overview that is used although its pixels lie across the edges of the grid's, and so blur it.
STRADDLING_METRES = 20.0


# From 10 m images to coarse ones. `factor` is the number of 10 m pixels along a coarse pixel's side.


def block_all(mask: Mask, factor: int) -> Mask:
    all_set: Mask = _block_sum(mask, factor, np.uint16) == factor**2
    return all_set


def block_mean(values: Pixels, factor: int) -> Pixels:
    known = np.isfinite(values)
    total = _block_sum(np.where(known, values, 0), factor, np.float64)
    return _mean(total, _block_sum(known, factor, np.uint16), factor).astype(np.float32)


def block_commonest(classes: Pixels, class_count: int, factor: int) -> Pixels:
    """The commonest of the codes below `class_count`, and the lowest code at a draw."""
    votes = np.stack([_block_sum(classes == code, factor, np.uint16) for code in range(class_count)])
    return np.where(_is_enough(votes.sum(0), factor), votes.argmax(0), np.nan).astype(np.float32)


def _is_enough(count: NDArray[Any], factor: int) -> Mask:
    """Half is enough, so that one of two scenes that abut has a value for every pixel on their common edge."""
    return np.asarray(2 * count >= factor**2)


def _mean(total: NDArray[Any], count: NDArray[Any], factor: int) -> NDArray[Any]:
    return np.where(_is_enough(count, factor), total / np.maximum(count, 1), np.nan)


def _block_sum(image: NDArray[Any], factor: int, dtype: DTypeLike) -> NDArray[Any]:
    height, width = image.shape
    return _sum_at(image, np.arange(height), np.arange(width), factor, dtype)


def _sum_at(
    image: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any], factor: int, dtype: DTypeLike
) -> NDArray[Any]:
    """The block sums of `image[rows][:, columns]`, added in an order that does not depend on the image's shape."""
    row_sums = np.zeros((len(rows) // factor, image.shape[1]), dtype)
    for first in range(factor):
        row_sums += image.take(rows[first::factor], axis=0)
    sums = np.zeros((len(row_sums), len(columns) // factor), dtype)
    for first in range(factor):
        sums += row_sums.take(columns[first::factor], axis=1)
    return sums


# From files to coarse images.


def read_mean(asset: Asset, grid: PixelGrid, network: Network, straddling_metres: float = STRADDLING_METRES) -> Pixels:
    """Physical values on a grid of any resolution: at 10 m the nearest, and else the mean of those."""
    if not grid.is_coarse:
        return read_nearest(asset, grid, network)
    raw, lookup = read_overview(asset, grid, network, straddling_metres)
    return average(raw, lookup, grid.factor)


def average(raw: RawWindow, lookup: Lookup, factor: int) -> Pixels:
    """The physical mean of each coarse pixel, from a window and the lookup of the 10 m pixels in it."""

    def sum_of(window: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
        with_rim = np.pad(window, 1)
        if lookup.is_aligned:
            return _sum_at(with_rim, lookup.rows[:, 0], lookup.columns[0], factor, dtype)
        return _block_sum(with_rim[lookup.rows, lookup.columns], factor, dtype)

    total = sum_of(np.where(raw.valid, raw.stored, 0), np.float32)
    mean = _mean(total, sum_of(raw.valid, np.uint16), factor)
    return RawWindow(mean, np.isfinite(mean), raw.scale, raw.offset).physical()


def read_overview(
    asset: Asset, grid: PixelGrid, network: Network, straddling_metres: float = STRADDLING_METRES
) -> tuple[RawWindow, Lookup]:
    """Like `read_native` for the grid's 10 m pixels, but from the coarsest overview that serves the grid, if any."""

    def read(dataset: rasterio.DatasetReader) -> tuple[RawWindow, Lookup]:
        level = _overview_level(dataset, asset, grid, straddling_metres)
        if level is None:
            lookup = grid.finest.lookup(dataset)
            return read_window(dataset, asset, lookup.window), lookup
        with rasterio.open(dataset.name, overview_level=level) as overview:
            lookup = grid.finest.lookup(overview)
            return read_window(overview, _with_file_scaling(asset, dataset), lookup.window), lookup

    return with_dataset(asset, network, read)


def _overview_level(
    dataset: rasterio.DatasetReader, asset: Asset, grid: PixelGrid, straddling_metres: float
) -> int | None:
    # Whatever made the overviews took a fill value that the file does not declare for data, and averaged it in.
    if asset.nodata not in (None, dataset.nodatavals[asset.band - 1]):
        return None
    chosen = None
    for level, reduction in enumerate(dataset.overviews(asset.band)):
        metres = pixel_metres(dataset) * reduction
        blurs_little = metres <= straddling_metres and metres < grid.resolution
        if blurs_little or _nests(dataset, reduction, grid):
            chosen = level
    return chosen


def _nests(dataset: rasterio.DatasetReader, reduction: int, grid: PixelGrid) -> bool:
    """Whether each of an overview's pixels lies wholly within one of the grid's."""
    across, shear_x, left, shear_y, down, top = dataset.transform[:6]
    if dataset.crs.to_epsg(confidence_threshold=100) != grid.epsg or shear_x or shear_y or across != -down:
        return False
    # An overview spans its file exactly, so its pixels are stretched if the sides do not divide.
    if dataset.width % reduction or dataset.height % reduction:
        return False
    metres = across * reduction
    lengths = (grid.resolution, grid.left - left, grid.top - top)
    return metres % FINEST_RESOLUTION == 0 and all(length % metres == 0 for length in lengths)


def _with_file_scaling(asset: Asset, dataset: rasterio.DatasetReader) -> Asset:
    """An overview does not repeat what its file declares."""
    index = asset.band - 1
    declared = {"scale": dataset.scales[index], "offset": dataset.offsets[index], "nodata": dataset.nodatavals[index]}
    return asset.model_copy(update={key: value for key, value in declared.items() if getattr(asset, key) is None})
