"""The fixed grid: UTM zones, 10 m pixels counted from each zone's origin, square tiles, and blocks of tiles.

A pixel belongs to the region, and to a zone, if its centre does.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyproj
import shapely
from numpy.typing import NDArray

from prestomap.pipeline.errors import JobError
from prestomap.stac import footprint
from prestomap.stac.raster import Target, transformer

METRES = 10
MOST_TILES = 20_000_000
_BLOCK_METRES = 400_000
_MOST_DISTORTION = 0.1
_MOST_TILES_ACROSS_BLOCK = 80


Index = NDArray[np.int64]


def _transformed(
    source: int, target: int, x: NDArray[Any], y: NDArray[Any]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    # pyproj takes an array of one element for a scalar.
    first, second = transformer(source, target).transform(np.append(x, [0, 0]), np.append(y, [0, 0]))
    return first[:-2], second[:-2]


@dataclass(frozen=True, order=True)
class Zone:
    """A UTM zone in one hemisphere. It holds its western edge and the north holds the equator, so none overlap.

    A `sole` zone is instead a CRS of the user's choice, which holds the whole region.
    """

    epsg: int
    sole: bool = False

    @staticmethod
    def epsg_at(lon: NDArray[Any], lat: NDArray[Any]) -> NDArray[np.int64]:
        codes: NDArray[np.int64] = np.where(lat >= 0, 32601, 32701) + np.floor((lon + 180) / 6).astype(np.int64) % 60
        return codes

    @property
    def name(self) -> str:
        return f"epsg{self.epsg}" if self.sole else f"utm{self.epsg % 100:02d}{'n' if self.epsg < 32700 else 's'}"

    @property
    def area(self) -> shapely.Polygon:
        west = self.epsg % 100 * 6 - 186
        return shapely.box(west, 0, west + 6, 90 if self.epsg < 32700 else -90)

    def lonlat(self, east: Index, north: Index) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The centres of pixels, which are counted from the zone's origin."""
        return _transformed(self.epsg, 4326, (east + 0.5) * METRES, (north + 0.5) * METRES)

    def hectares(self, east: Index, north: Index) -> NDArray[np.float64]:
        """Each pixel's true area on the ellipsoid."""
        scale = pyproj.Proj(self.epsg).get_factors(*self.lonlat(east, north)).areal_scale
        return np.asarray(METRES**2 / 10_000 / np.asarray(scale))

    def project(self, geometry: shapely.Geometry) -> shapely.Geometry:
        """A shape in longitude and latitude, in this zone's metres."""
        dense = shapely.segmentize(geometry, 0.01)
        return shapely.transform(dense, transformer(4326, self.epsg).transform, interleaved=False)

    def degrees(self, left: float, bottom: float, right: float, top: float) -> shapely.Geometry:
        """A box of longitude and latitude that holds a box of this zone's metres."""
        return footprint.from_box(*transformer(self.epsg, 4326).transform_bounds(left, bottom, right, top))


@dataclass(frozen=True, order=True)
class Tile:
    """`size` pixels square, with its south-west corner `column` and `row` tiles east and north of the zone's origin."""

    zone: Zone
    column: int
    row: int
    size: int

    @property
    def name(self) -> str:
        return f"x{self.column}y{self.row}"

    def __str__(self) -> str:
        return f"{self.zone.name}/{self.name}"

    @property
    def bounds(self) -> footprint.Box:
        side = self.size * METRES
        return self.column * side, self.row * side, (self.column + 1) * side, (self.row + 1) * side

    @property
    def box(self) -> "Box":
        return Box(*(edge // METRES for edge in map(int, self.bounds)))

    def pixels(self, mask: NDArray[np.bool_]) -> tuple[Index, Index]:
        """(east, north) of the true pixels of a (y, x) mask, row by row."""
        rows, columns = mask.nonzero()
        return self.column * self.size + columns, (self.row + 1) * self.size - 1 - rows

    def target(self, rows: slice = slice(None), columns: slice = slice(None)) -> Target:
        left, _, _, top = self.bounds
        whole = Target.grid(self.zone.epsg, left, top, (self.size, self.size), METRES)
        return Target(whole.epsg, whole.x[columns], whole.y[rows])


@dataclass(frozen=True)
class Patch:
    """The part of a tile that is in the region. `outline` is in longitude and latitude, and None for a whole tile."""

    tile: Tile
    outline: shapely.Geometry | None

    def area(self, margin: float = 0) -> shapely.Geometry:
        """Longitudes and latitudes that hold the patch, and `margin` metres around it."""
        if self.outline is not None and not margin:
            return self.outline
        left, bottom, right, top = (
            self.tile.bounds if self.outline is None else self.tile.zone.project(self.outline).bounds
        )
        return self.tile.zone.degrees(left - margin, bottom - margin, right + margin, top + margin)

    def mask(self) -> NDArray[np.bool_]:
        """(y, x): the tile's pixels that belong to the region and the zone."""
        if self.outline is None:
            return np.ones((self.tile.size, self.tile.size), bool)
        return _mask(self.tile, self.outline).copy()

    @cached_property
    def identity(self) -> str:
        return (
            "" if self.outline is None else str(shapely.to_wkt(shapely.normalize(self.outline), rounding_precision=8))
        )


@lru_cache(maxsize=32)
def _mask(tile: Tile, outline: shapely.Geometry) -> NDArray[np.bool_]:
    return belongs(outline, tile.zone, *tile.target().centres(4326))


def locate(lon: NDArray[Any], lat: NDArray[Any], sole: int | None = None) -> tuple[Index, Index, Index]:
    """(epsg, east, north) of the pixel under each point: in its UTM zone, or in the `sole` CRS."""
    epsg, metres = np.full(len(lon), sole) if sole else Zone.epsg_at(lon, lat), np.zeros((2, len(lon)))
    for code in np.unique(epsg).tolist():
        metres[:, epsg == code] = _transformed(4326, code, lon[epsg == code], lat[epsg == code])
    east, north = np.floor(np.nan_to_num(metres, posinf=-1e9, neginf=-1e9) / METRES).astype(np.int64)
    return epsg, east, north


def belongs(region: shapely.Geometry, zone: Zone, lon: NDArray[Any], lat: NDArray[Any]) -> NDArray[np.bool_]:
    shapely.prepare(region)
    inside: NDArray[np.bool_] = shapely.intersects_xy(region, lon, lat) & (
        zone.sole or Zone.epsg_at(lon, lat) == zone.epsg
    )
    return inside


class Box(NamedTuple):
    """A box of pixels: `west` up to `east`, and `south` up to `north`."""

    west: int
    south: int
    east: int
    north: int

    @classmethod
    def around(cls, east: Index, north: Index) -> "Box":
        return cls(int(east.min()), int(north.min()), int(east.max()) + 1, int(north.max()) + 1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.north - self.south, self.east - self.west

    def window(self, part: "Box") -> tuple[slice, slice]:
        """Where a smaller box is in this one's (y, x) values."""
        return slice(self.north - part.north, self.north - part.south), slice(
            part.west - self.west, part.east - self.west
        )

    def holding(self, mask: NDArray[np.bool_]) -> "Box | None":
        """The least box round the true pixels of this one's (y, x) mask."""
        rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
        return Box.around(self.west + columns, self.north - 1 - rows) if len(rows) else None

    def holds(self, east: Index, north: Index) -> NDArray[np.bool_]:
        return (self.west <= east) & (east < self.east) & (self.south <= north) & (north < self.north)

    def cells(self, east: Index, north: Index) -> tuple[Index, Index]:
        """The rows and columns of pixels in this box's (y, x) values."""
        return self.north - 1 - north, east - self.west

    def padded(self, pixels: int) -> "Box":
        return Box(self.west - pixels, self.south - pixels, self.east + pixels, self.north + pixels)

    def target(self, zone: Zone) -> Target:
        return Target.grid(zone.epsg, self.west * METRES, self.north * METRES, self.shape, METRES)

    def pick(self, values: NDArray[Any], east: Index, north: Index) -> NDArray[Any]:
        """(..., pixel) from the box's (..., y, x) values."""
        flat, index = (
            values.reshape(*values.shape[:-2], -1),
            (self.north - 1 - north) * self.shape[1] + east - self.west,
        )
        return flat if len(index) == flat.shape[-1] and (np.diff(index) == 1).all() else flat.take(index, axis=-1)


@dataclass(frozen=True)
class Extent:
    """A box of whole tiles: columns `west` up to `east`, and rows `south` up to `north`."""

    zone: Zone
    size: int
    west: int
    south: int
    east: int
    north: int

    @property
    def shape(self) -> tuple[int, int]:
        return (self.north - self.south) * self.size, (self.east - self.west) * self.size

    @property
    def bounds(self) -> footprint.Box:
        side = self.size * METRES
        return self.west * side, self.south * side, self.east * side, self.north * side

    @property
    def box(self) -> Box:
        return Box(*(edge * self.size for edge in (self.west, self.south, self.east, self.north)))

    def corner(self, tile: Tile) -> tuple[int, int]:
        """The (row, column) of a tile's top-left pixel."""
        return (self.north - 1 - tile.row) * self.size, (tile.column - self.west) * self.size

    def union(self, other: "Extent") -> "Extent":
        west, south = min(self.west, other.west), min(self.south, other.south)
        return Extent(self.zone, self.size, west, south, max(self.east, other.east), max(self.north, other.north))


@dataclass(frozen=True, eq=False)
class Block:
    """The region's tiles within a fixed square of up to 400 km. Searches and records go block by block.

    Attributes:
        tiles: (tile, 3): column, row, and 1 for a tile that lies wholly in the region.
        region: The region within and around those tiles, in longitude and latitude.
    """

    name: str
    extent: Extent
    tiles: NDArray[np.int32]
    region: shapely.Geometry

    def __len__(self) -> int:
        return len(self.tiles)

    def each_tile(self) -> Iterator[Tile]:
        return (Tile(self.extent.zone, column, row, self.extent.size) for column, row, _ in self.tiles.tolist())

    def patches(self, only: Collection[Tile] | None = None) -> Iterator[Patch]:
        zone = self.extent.zone
        for column, row, whole in self.tiles.tolist():
            tile = Tile(zone, column, row, self.extent.size)
            if only is not None and tile not in only:
                continue
            yield Patch(
                tile, None if whole else footprint.polygonal(self.region.intersection(zone.degrees(*tile.bounds)))
            )


class Grid:
    """The tiles that touch a region."""

    def __init__(self, region: shapely.Geometry, size: int, epsg: int | None = None) -> None:
        """In UTM, or wholly in the CRS of `epsg`."""
        self.region, self.size, self.epsg = region, size, epsg
        self.parts = {Zone(epsg, sole=True): _undistorted(region, epsg)} if epsg else dict(_zone_parts(region))

    def _check_size(self) -> None:
        if (estimate := self.pixels / self.size**2) > MOST_TILES:
            raise JobError(
                f"The region needs about {estimate:,.0f} tiles of {self.size} pixels, and the limit is {MOST_TILES:,}. "
                "Raise `grid.tile`, or split the region."
            )

    @cached_property
    def blocks(self) -> list[Block]:
        """Made on first use: a job that only samples a few sites of the globe never needs them."""
        self._check_size()
        blocks = [block for zone, part in self.parts.items() for block in _blocks(zone, part, self.size)]
        if not any(patch.mask().any() for block in blocks for patch in block.patches()):
            raise JobError(
                f"The region {list(self.region.bounds)} holds no pixel's centre. Make it at least 10 m across."
            )
        return blocks

    @cached_property
    def extents(self) -> dict[Zone, Extent]:
        extents: dict[Zone, Extent] = {}
        for extent in (block.extent for block in self.blocks):
            extents[extent.zone] = extents.get(extent.zone, extent).union(extent)
        return extents

    def __len__(self) -> int:
        return sum(map(len, self.blocks))

    @cached_property
    def pixels(self) -> float:
        """About how many the region has."""
        return float(sum(zone.project(part).area for zone, part in self.parts.items())) / METRES**2

    def zone(self, epsg: int) -> Zone:
        return Zone(int(epsg), sole=self.epsg is not None)

    def holds(self, epsg: Index, east: Index, north: Index) -> NDArray[np.bool_]:
        inside = np.zeros(len(epsg), bool)
        for zone in self.extents:
            own = epsg == zone.epsg
            inside[own] = belongs(self.parts[zone], zone, *zone.lonlat(east[own], north[own]))
        return inside

    def blocks_holding(self, tiles: Collection[Tile]) -> list[Block]:
        across = _tiles_across_block(self.size)
        names = {_block_name(tile.zone, tile.column // across, tile.row // across) for tile in tiles}
        return [block for block in self.blocks if block.name in names]


def tiles_across_sheet(size: int, pixels: int = 2048) -> int:
    """A sheet is a square of tiles that are read together. A block lists its tiles sheet by sheet."""
    return max(1, min(pixels // size, 8))


def _tiles_across_block(size: int) -> int:
    return min(_BLOCK_METRES // (size * METRES), _MOST_TILES_ACROSS_BLOCK)


def _block_name(zone: Zone, column: int, row: int) -> str:
    return f"{zone.name}/b{column}_{row}"


def _zone_parts(region: shapely.Geometry) -> Iterator[tuple[Zone, shapely.Geometry]]:
    for zone in (Zone(first + index) for index in range(60) for first in (32601, 32701)):
        if region.intersects(zone.area) and (part := footprint.polygonal(region.intersection(zone.area))).area:
            yield zone, part


def _undistorted(region: shapely.Geometry, epsg: int) -> shapely.Geometry:
    """The region, if the CRS's metres are near enough to true ones all over it for pixels and slopes to be right."""
    factors = pyproj.Proj(epsg).get_factors(*shapely.get_coordinates(region).T)
    if (
        not (worst := np.abs(np.array([factors.meridional_scale, factors.parallel_scale]) - 1).max())
        <= _MOST_DISTORTION
    ):
        raise JobError(
            f"`grid.crs` is EPSG:{epsg}, which stretches distances in the region by up to {worst:.0%}. "
            "Choose a CRS made for the region, or remove `crs` to use UTM."
        )
    return region


def _blocks(zone: Zone, part: shapely.Geometry, size: int) -> Iterator[Block]:
    shape, side = zone.project(part), size * METRES
    shapely.prepare(shape)
    across = _tiles_across_block(size)
    west, south, east, north = (math.floor(edge / side) for edge in shape.bounds)
    for block_row in range(north // across, south // across - 1, -1):
        for block_column in range(west // across, east // across + 1):
            rows, columns = np.mgrid[
                min(north, (block_row + 1) * across - 1) : max(south, block_row * across) - 1 : -1,
                max(west, block_column * across) : min(east + 1, (block_column + 1) * across),
            ].reshape(2, -1)
            # Boxes round each tile's pixel centres, with a metre to spare for the projected outline's error.
            inset = METRES / 2 - 1
            centres = shapely.box(
                columns * side + inset, rows * side + inset, (columns + 1) * side - inset, (rows + 1) * side - inset
            )
            if (touched := shapely.intersects(shape, centres)).any():
                tiles = np.column_stack([columns, rows, shapely.contains(shape, centres)])[touched].astype(np.int32)
                sheets = tiles[:, :2] // tiles_across_sheet(size)
                tiles = tiles[np.lexsort((sheets[:, 0], -sheets[:, 1]))]
                extent = Extent(zone, size, *tiles[:, :2].min(0).tolist(), *(tiles[:, :2].max(0) + 1).tolist())
                nearby = footprint.polygonal(part.intersection(zone.degrees(*extent.bounds).buffer(0.01)))
                yield Block(_block_name(zone, block_column, block_row), extent, tiles, nearby)
