"""Reading windows of rasters onto a grid of pixels.

Each grid pixel's centre is transformed exactly. GDAL's warper approximates the transform across whatever window it is
given, which would make values depend on the tile.
"""

import math
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyproj
import rasterio
import shapely
from numpy.typing import NDArray
from rasterio.enums import MaskFlags

from prestomap.stac import footprint
from prestomap.stac.blocks import Shelf, Spans, read_blocks
from prestomap.stac.blocks import Window as Window
from prestomap.stac.opening import with_dataset
from prestomap.stac.scene import Asset
from prestomap.stac.settings import Network

Pixels = NDArray[np.float32]
Mask = NDArray[np.bool_]
Coordinates = tuple[NDArray[np.float64], NDArray[np.float64]]

# In metres. Every other resolution is a multiple of it.
FINEST_RESOLUTION = 10
# A centre that lies exactly on an edge between file pixels takes the same one, whatever the rounding.
_NUDGE = 1e-6
# The row or column of a centre that has no place in the file's CRS.
_OUTSIDE = -9
_METRES_PER_DEGREE = 111_320
# Two files cover the same ground if their edges differ by less than this share of their size.
_SAME_GROUND = 0.1
_SAMPLE_SIDE = 128
# Which parts of a grid are wanted is told by squares of this side.
_SQUARE = 64


@lru_cache(maxsize=256)
def transformer(source: int | str, target: int | str) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


class Ground(NamedTuple):
    """What a file covers: its CRS as WKT, and its bounds and the longer side of its pixels in that."""

    crs: str
    bounds: footprint.Box
    pixel: float

    @classmethod
    def of(cls, dataset: rasterio.DatasetReader) -> "Ground":
        return cls(dataset.crs.to_wkt(), tuple(dataset.bounds), max(dataset.res))

    def is_about(self, other: "Ground") -> bool:
        bounds = other.bounds
        slack = max(self.pixel, other.pixel)
        if other.crs != self.crs:
            bounds = transformer(other.crs, self.crs).transform_bounds(*other.bounds)
            slack = self.pixel
        west, south, east, north = self.bounds
        slack = 2 * slack + _SAME_GROUND * max(abs(east - west), abs(north - south))
        return bool(np.allclose(bounds, self.bounds, rtol=0, atol=slack))


class Lookup(NamedTuple):
    """A window of a file, and each grid pixel's place in it once it has a rim of one pixel for all that is beyond.

    `rows` and `columns` broadcast to the grid's shape. `pixel_metres` is the size of the file's pixels.
    """

    window: Window
    rows: NDArray[np.int32]
    columns: NDArray[np.int32]
    pixel_metres: float
    ground: Ground | None = None

    @classmethod
    def identity(cls, grid: "PixelGrid") -> "Lookup":
        """For an image that is on the grid already."""
        height, width = grid.shape
        rows, columns = np.indices((height, width), np.int32, sparse=True)
        return cls(((0, height), (0, width)), rows + 1, columns + 1, grid.resolution)

    @property
    def is_aligned(self) -> bool:
        """Whether the file's axes are the grid's, so that `rows` is (y, 1) and `columns` is (1, x)."""
        return _are_separable(self.rows, self.columns)

    def spans(self, squares: "Squares") -> Spans:
        """What some squares of the grid cover in the file, by their corners. A pixel more allows for a curve."""
        margin = 0 if self.is_aligned else 1
        shape = np.broadcast_shapes(self.rows.shape, self.columns.shape)
        limits = []
        for indices, (first, _) in zip((self.rows, self.columns), self.window, strict=True):
            in_file = np.broadcast_to(indices, shape)[squares.corner_rows, squares.corner_columns] + first - 1
            limits += [in_file.min(0) - margin, in_file.max(0) + margin]
        return Spans(*limits)


class Squares(NamedTuple):
    """Parts of a grid, by the (4, square) rows and columns of their corners."""

    corner_rows: NDArray[np.intp]
    corner_columns: NDArray[np.intp]

    @classmethod
    def holding(cls, mask: Mask) -> "Squares":
        height, width = mask.shape
        by_band = np.array([mask[top : top + _SQUARE].any(0) for top in range(0, height, _SQUARE)])
        top, left = np.array(np.logical_or.reduceat(by_band, np.arange(0, width, _SQUARE), 1).nonzero()) * _SQUARE
        bottom = np.minimum(top + _SQUARE, height) - 1
        right = np.minimum(left + _SQUARE, width) - 1
        return cls(np.array([top, top, bottom, bottom]), np.array([left, right, left, right]))


class PixelGrid:
    """The pixel centres to read values at: every pair of `x` (columns) and `y` (rows) in one CRS.

    `resolution` is the side of a pixel in metres. It means nothing for a grid of weather cells, which is in degrees.
    Grids that are read one after another, eastwards and southwards, can share a `shelf`.
    """

    def __init__(
        self, epsg: int, x: NDArray[np.float64], y: NDArray[np.float64], resolution: float = FINEST_RESOLUTION
    ) -> None:
        self.epsg = epsg
        self.x = x
        self.y = y
        self.resolution = resolution
        self.shape = (len(y), len(x))
        self.shelf: Shelf | None = None
        self._centres: dict[int | str, Coordinates] = {epsg: (x[None, :], y[:, None])}
        self._lookups: dict[tuple[Any, ...], Lookup] = {}
        self._finest: PixelGrid | None = None
        self._lock = threading.RLock()

    @classmethod
    def from_corner(
        cls, epsg: int, left: float, top: float, shape: tuple[int, int], resolution: float = FINEST_RESOLUTION
    ) -> "PixelGrid":
        height, width = shape
        x = left + (np.arange(width) + 0.5) * resolution
        y = top - (np.arange(height) + 0.5) * resolution
        return cls(epsg, x, y, resolution)

    @property
    def left(self) -> float:
        return float(self.x[0] - self.resolution / 2)

    @property
    def top(self) -> float:
        return float(self.y[0] + self.resolution / 2)

    @property
    def is_coarse(self) -> bool:
        return self.resolution > FINEST_RESOLUTION

    @property
    def factor(self) -> int:
        """The number of 10 m pixels along a pixel's side."""
        factor, rest = divmod(self.resolution, FINEST_RESOLUTION)
        if rest or not factor:
            raise ValueError(f"The resolution is {self.resolution:g} m. Use a multiple of {FINEST_RESOLUTION} m.")
        return int(factor)

    @property
    def finest(self) -> "PixelGrid":
        """The same ground at 10 m."""
        if self.factor == 1:
            return self
        with self._lock:
            if self._finest is None:
                shape = (len(self.y) * self.factor, len(self.x) * self.factor)
                self._finest = PixelGrid.from_corner(self.epsg, self.left, self.top, shape).sharing(self.shelf)
            return self._finest

    def padded(self, pixels: int) -> "PixelGrid":
        """The grid with so many more pixels on every side."""
        margin = pixels * self.resolution
        shape = (len(self.y) + 2 * pixels, len(self.x) + 2 * pixels)
        padded = PixelGrid.from_corner(self.epsg, self.left - margin, self.top + margin, shape, self.resolution)
        return padded.sharing(self.shelf)

    def sharing(self, shelf: Shelf | None) -> "PixelGrid":
        self.shelf = shelf
        return self

    def centres(self, crs: int | str) -> Coordinates:
        """x and y in another CRS, as arrays that broadcast to `shape`."""
        with self._lock:
            if crs not in self._centres:
                self._centres[crs] = transformer(self.epsg, crs).transform(*np.meshgrid(self.x, self.y))
            return self._centres[crs]

    def lookup(self, dataset: rasterio.DatasetReader) -> Lookup:
        """Where the centres are in a file. Files on one grid share the answer."""
        key = (dataset.crs.to_wkt(), dataset.transform, dataset.shape)
        with self._lock:
            if key not in self._lookups:
                rows, columns = _positions(dataset, self)
                window = _window_round(dataset, rows, columns, margin=0)
                indices = _indices(window, np.floor(rows + _NUDGE), np.floor(columns + _NUDGE))
                self._lookups[key] = Lookup(window, *indices, pixel_metres(dataset), Ground.of(dataset))
            return self._lookups[key]

    def envelope(self) -> shapely.Geometry:
        """The box of longitude and latitude round the centres."""
        return footprint.from_box(*self._degree_bounds())

    def within(self, area: shapely.Geometry) -> Mask:
        """Which centres lie in an area of longitude and latitude."""
        west, south, east, north = self._degree_bounds()
        if west <= east and area.covers(shapely.box(west, south, east, north).buffer(1e-6)):
            return np.ones(self.shape, bool)
        inside: Mask = shapely.intersects_xy(area, *self.centres(4326))
        return inside

    def _degree_bounds(self) -> footprint.Box:
        return transformer(self.epsg, 4326).transform_bounds(self.x.min(), self.y.min(), self.x.max(), self.y.max())


class RawWindow(NamedTuple):
    """A window as it is stored, which of its pixels hold data, and what makes them physical values."""

    stored: NDArray[Any]
    valid: Mask
    scale: float
    offset: float

    def physical(self) -> Pixels:
        values = self.stored
        if self.scale != 1 or self.offset != 0:
            values = values * np.float64(self.scale) + self.offset
        return np.where(self.valid, values.astype(np.float32, copy=False), np.float32(np.nan))

    def at(self, lookup: Lookup) -> "RawWindow":
        """At a grid's pixels. The window must not be empty."""
        height, width = self.stored.shape
        rows = np.clip(lookup.rows, 1, height)
        columns = np.clip(lookup.columns, 1, width)
        valid = pick(self.valid, rows - 1, columns - 1) & (rows == lookup.rows) & (columns == lookup.columns)
        return self._replace(stored=pick(self.stored, rows - 1, columns - 1), valid=valid)

    def within(self, lowest: float, highest: float) -> "RawWindow":
        """Without the pixels whose physical values are beyond these."""
        first, last = sorted((limit - self.offset) / self.scale for limit in (lowest, highest))
        if self.stored.dtype.kind in "iu":  # A float would make numpy convert the whole window.
            first = math.ceil(first)
            last = math.floor(last)
        valid = self.stored >= first
        valid &= self.stored <= last
        valid &= self.valid
        return self._replace(valid=valid)


def read_native(
    asset: Asset, grid: PixelGrid, network: Network, wanted: Squares | None = None
) -> tuple[RawWindow, Lookup]:
    """The file's pixels under the grid, at its own resolution. Any that are not `wanted` may be left invalid."""
    shelf = grid.shelf

    def read(dataset: rasterio.DatasetReader) -> tuple[RawWindow, Lookup, dict[Window, NDArray[Any]]]:
        lookup = grid.lookup(dataset)
        if _is_empty(lookup.window):
            return read_window(dataset, asset, lookup.window), lookup, {}
        blocks = read_blocks(dataset, asset, lookup.window, lookup.spans(wanted) if wanted else None, shelf)
        raw = _raw_window(dataset, asset, lookup.window, blocks.stored)
        for part in blocks.skipped:
            raw.valid[part] = False
        return raw, lookup, blocks.fresh

    raw, lookup, fresh = with_dataset(asset, network, read, shelf.cache_keys if shelf else None)
    if shelf:  # Only now is it known that GDAL met no error.
        shelf.after_reading(asset, lookup.window, fresh)
    return raw, lookup


def read_sample(asset: Asset, network: Network) -> RawWindow:
    """A small square picture of a whole file, from its overviews if it has any."""

    def read(dataset: rasterio.DatasetReader) -> RawWindow:
        return read_window(dataset, asset, ((0, dataset.height), (0, dataset.width)), (_SAMPLE_SIDE, _SAMPLE_SIDE))

    return with_dataset(asset, network, read)


def read_nearest(asset: Asset, grid: PixelGrid, network: Network) -> Pixels:
    """Physical values of the file's pixels that hold the grid's centres; NaN at nodata and beyond the file."""
    raw, lookup = read_native(asset, grid, network)
    return pick(np.pad(raw.physical(), 1, constant_values=np.nan), lookup.rows, lookup.columns)


class BilinearSums(NamedTuple):
    """An interpolation before its division. The sums of files that abut add up to one across their common edge.

    Attributes:
        total: The weighted sum of the valid file pixels round each centre.
        weight: The sum of their weights, which is 1 where all four are valid.
        has_centre: Whether the file pixel that holds the centre is valid.
    """

    total: NDArray[np.float64]
    weight: NDArray[np.float64]
    has_centre: Mask


def read_bilinear(
    asset: Asset, grid: PixelGrid, network: Network, clean: Callable[[RawWindow], RawWindow]
) -> BilinearSums:
    """`clean` takes out the pixels that are not to be interpolated."""

    def read(dataset: rasterio.DatasetReader) -> BilinearSums:
        rows, columns = _positions(dataset, grid)
        window = _window_round(dataset, rows, columns, margin=1)
        with_rim = np.pad(clean(read_window(dataset, asset, window)).physical(), 1, constant_values=np.nan)
        total = np.zeros(grid.shape)
        total_weight = np.zeros(grid.shape)
        top = np.floor(rows - 0.5)
        left = np.floor(columns - 0.5)
        for row, column in ((top, left), (top, left + 1), (top + 1, left), (top + 1, left + 1)):
            values = with_rim[_indices(window, row, column)]
            weight = (1 - abs(rows - 0.5 - row)) * (1 - abs(columns - 0.5 - column)) * np.isfinite(values)
            total += weight * np.nan_to_num(values)
            total_weight += weight
        at_centre = with_rim[_indices(window, np.floor(rows + _NUDGE), np.floor(columns + _NUDGE))]
        return BilinearSums(total, total_weight, np.isfinite(at_centre))

    return with_dataset(asset, network, read)


def read_window(
    dataset: rasterio.DatasetReader, asset: Asset, window: Window, out_shape: tuple[int, int] | None = None
) -> RawWindow:
    """A window that lies within the file, and may be empty."""
    if _is_empty(window):
        stored = np.zeros([end - first for first, end in window], dataset.dtypes[asset.band - 1])
    else:
        stored = dataset.read(asset.band, window=window, out_shape=out_shape)
    return _raw_window(dataset, asset, window, stored)


def _is_empty(window: Window) -> bool:
    return any(first == end for first, end in window)


def _raw_window(dataset: rasterio.DatasetReader, asset: Asset, window: Window, stored: NDArray[Any]) -> RawWindow:
    index = asset.band - 1
    valid = np.isfinite(stored)
    for nodata in {asset.nodata, dataset.nodatavals[index]}:
        if nodata is None:
            continue
        # A float would make numpy convert the whole window.
        is_whole = stored.dtype.kind in "iu" and float(nodata).is_integer()
        valid &= stored != (int(nodata) if is_whole else nodata)
    if stored.size and MaskFlags.per_dataset in dataset.mask_flag_enums[index]:
        valid &= dataset.read_masks(asset.band, window=window, out_shape=stored.shape) > 0

    scale = dataset.scales[index] if asset.scale is None else asset.scale
    offset = dataset.offsets[index] if asset.offset is None else asset.offset
    return RawWindow(stored, valid, scale, offset)


def pixel_metres(dataset: rasterio.DatasetReader) -> float:
    """The longer side of a file's pixels. Degrees are taken as at the equator."""
    unit = _METRES_PER_DEGREE if dataset.crs.is_geographic else dataset.crs.units_factor[1]
    return float(max(dataset.res) * unit)


def pick(values: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any]) -> NDArray[Any]:
    """`values[rows, columns]`, by slices where the indices allow it."""
    if not _are_separable(rows, columns):
        return np.asarray(values[rows, columns])
    for axis, index in enumerate((rows[:, 0], columns[0])):
        if (np.diff(index) == 1).all():
            run = slice(index[0], index[-1] + 1)
            values = values[run] if axis == 0 else values[:, run]
        else:
            values = values.take(index, axis)
    return values


def _are_separable(rows: NDArray[Any], columns: NDArray[Any]) -> bool:
    return bool(rows.shape[1] == 1 and columns.shape[0] == 1)


def _positions(dataset: rasterio.DatasetReader, grid: PixelGrid) -> Coordinates:
    """The grid's centres as fractional (row, column) in the file."""
    x, y = grid.centres(dataset.crs.to_epsg(confidence_threshold=100) or dataset.crs.to_wkt())
    if dataset.crs.is_geographic:
        middle = (dataset.bounds.left + dataset.bounds.right) / 2
        x = x - 360 * np.round((x - middle) / 360)
    inverse = ~dataset.transform
    if inverse.b == inverse.d == 0:  # Without rotation, a row of x and a column of y need not be broadcast.
        rows = inverse.e * y + inverse.f
        columns = inverse.a * x + inverse.c
    else:
        rows = inverse.d * x + inverse.e * y + inverse.f
        columns = inverse.a * x + inverse.b * y + inverse.c
    return _finite(rows), _finite(columns)


def _finite(positions: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.nan_to_num(positions, nan=_OUTSIDE, posinf=_OUTSIDE, neginf=_OUTSIDE)


def _window_round(dataset: rasterio.DatasetReader, rows: NDArray[Any], columns: NDArray[Any], margin: int) -> Window:
    """The part of the file that holds some fractional positions, and `margin` pixels round them."""

    def span(positions: NDArray[Any], size: int) -> tuple[int, int]:
        first = math.floor(positions.min() - margin)
        end = math.floor(positions.max() + _NUDGE + 1 + margin)
        return min(max(first, 0), size), min(max(end, 0), size)

    return span(rows, dataset.height), span(columns, dataset.width)


def _indices(window: Window, rows: NDArray[Any], columns: NDArray[Any]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Whole rows and columns of the file, as indices into the window with its rim."""

    def within(positions: NDArray[Any], first: int, end: int) -> NDArray[np.int32]:
        return np.asarray(np.clip(positions - first + 1, 0, end - first + 1), np.int32)

    return within(rows, *window[0]), within(columns, *window[1])
