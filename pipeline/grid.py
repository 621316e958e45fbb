"""The fixed grid: UTM zones, 10 m pixels counted from each zone's origin, square tiles, and blocks of tiles.

A pixel belongs to the region, and to a zone, if its centre does.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from prestomap.pipeline.errors import JobError
from prestomap.stac import footprint
from prestomap.stac.raster import Target, transformer

METRES = 10
MOST_TILES = 20_000_000
_BLOCK_METRES = 400_000
_MOST_TILES_ACROSS_BLOCK = 80
_SQUARE_METRES_PER_DEGREE = 111_320**2


@dataclass(frozen=True, order=True)
class Zone:
    """A UTM zone in one hemisphere. It holds its western edge and the north holds the equator, so none overlap."""

    epsg: int

    @staticmethod
    def epsg_at(lon: NDArray[Any], lat: NDArray[Any]) -> NDArray[np.int64]:
        codes: NDArray[np.int64] = np.where(lat >= 0, 32601, 32701) + np.floor((lon + 180) / 6).astype(np.int64) % 60
        return codes

    @property
    def name(self) -> str:
        return f"utm{self.epsg % 100:02d}{'n' if self.epsg < 32700 else 's'}"

    @property
    def area(self) -> shapely.Polygon:
        west = self.epsg % 100 * 6 - 186
        return shapely.box(west, 0, west + 6, 90 if self.epsg < 32700 else -90)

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
        return belongs(self.outline, self.tile.zone, *self.tile.target().centres(4326))

    @cached_property
    def identity(self) -> str:
        return (
            "" if self.outline is None else str(shapely.to_wkt(shapely.normalize(self.outline), rounding_precision=8))
        )


def belongs(region: shapely.Geometry, zone: Zone, lon: NDArray[Any], lat: NDArray[Any]) -> NDArray[np.bool_]:
    shapely.prepare(region)
    inside: NDArray[np.bool_] = shapely.intersects_xy(region, lon, lat) & (Zone.epsg_at(lon, lat) == zone.epsg)
    return inside


def bounding_window(rows: NDArray[np.intp], columns: NDArray[np.intp]) -> tuple[slice, slice]:
    return slice(int(rows.min()), int(rows.max()) + 1), slice(int(columns.min()), int(columns.max()) + 1)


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

    def __init__(self, region: shapely.Geometry, size: int) -> None:
        self.region, self.size = region, size
        square_metres = region.area * _SQUARE_METRES_PER_DEGREE * math.cos(math.radians(region.centroid.y))
        if (estimate := square_metres / (size * METRES) ** 2) > MOST_TILES:
            raise JobError(
                f"The region needs about {estimate:,.0f} tiles of {size} pixels, and the limit is {MOST_TILES:,}. "
                "Raise `grid.tile`, or split the region."
            )
        self.parts = dict(_zone_parts(region))
        self.blocks = [block for zone, part in self.parts.items() for block in _blocks(zone, part, size)]
        self.extents: dict[Zone, Extent] = {}
        for block in self.blocks:
            zone = block.extent.zone
            self.extents[zone] = self.extents.get(zone, block.extent).union(block.extent)
        if not any(patch.mask().any() for block in self.blocks for patch in block.patches()):
            raise JobError(f"The region {list(region.bounds)} holds no pixel's centre. Make it at least 10 m across.")

    def __len__(self) -> int:
        return sum(map(len, self.blocks))

    def blocks_holding(self, tiles: Collection[Tile]) -> list[Block]:
        across = _tiles_across_block(self.size)
        names = {_block_name(tile.zone, tile.column // across, tile.row // across) for tile in tiles}
        return [block for block in self.blocks if block.name in names]


def _tiles_across_block(size: int) -> int:
    return min(_BLOCK_METRES // (size * METRES), _MOST_TILES_ACROSS_BLOCK)


def _block_name(zone: Zone, column: int, row: int) -> str:
    return f"{zone.name}/b{column}_{row}"


def _zone_parts(region: shapely.Geometry) -> Iterator[tuple[Zone, shapely.Geometry]]:
    for zone in (Zone(first + index) for index in range(60) for first in (32601, 32701)):
        if region.intersects(zone.area) and (part := footprint.polygonal(region.intersection(zone.area))).area:
            yield zone, part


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
                extent = Extent(zone, size, *tiles[:, :2].min(0).tolist(), *(tiles[:, :2].max(0) + 1).tolist())
                nearby = footprint.polygonal(part.intersection(zone.degrees(*extent.bounds).buffer(0.01)))
                yield Block(_block_name(zone, block_column, block_row), extent, tiles, nearby)
