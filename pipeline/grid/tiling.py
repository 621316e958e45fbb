"""Cut a region into zones, blocks and tiles."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyproj
import shapely
from numpy.typing import NDArray

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.fingerprint import digest
from prestomap.pipeline.grid.tiles import SHEETS_ACROSS_SPREAD, ClippedTile, Extent, Tile, tiles_across_sheet
from prestomap.pipeline.grid.zones import DEFAULT_METRES, Index, Zone, locate, pixel_hectares
from prestomap.stac import footprint

MOST_TILES = 20_000_000
_BLOCK_METRES = 400_000
_MOST_DISTORTION = 0.1
_MOST_TILES_ACROSS_BLOCK = 80
_NOWHERE = shapely.Polygon()


@dataclass(frozen=True, eq=False)
class Block:
    """The region's tiles within a fixed square of whole sheets, up to 400 km across. Planning goes block by block.

    Attributes:
        tiles: (tile, 3), spread by spread and sheet by sheet: column, row, and 1 for one wholly in the region.
        region: The region within and around those tiles, in longitude and latitude.
    """

    name: str
    extent: Extent
    tiles: NDArray[np.int32]
    region: shapely.Geometry

    def __len__(self) -> int:
        return len(self.tiles)

    def each_tile(self) -> Iterator[Tile]:
        for column, row, _ in self.tiles.tolist():
            yield Tile(self.extent.zone, column, row, self.extent.size)

    def tile(self, row: int) -> Tile:
        """That of a row of `tiles`."""
        return Tile(self.extent.zone, int(self.tiles[row, 0]), int(self.tiles[row, 1]), self.extent.size)

    @cached_property
    def fingerprint(self) -> str:
        return digest(repr((self.extent, self.extent.zone.metres)).encode() + self.tiles.tobytes() + self.region.wkb)

    @cached_property
    def spreads(self) -> Index:
        """For each tile, the number of its spread, from 0 up."""
        return self._numbered(tiles_across_sheet(self.extent.size) * SHEETS_ACROSS_SPREAD)

    @cached_property
    def sheets(self) -> Index:
        """The same for its sheet."""
        return self._numbered(tiles_across_sheet(self.extent.size))

    def _numbered(self, across: int) -> Index:
        return np.append(0, np.diff(self.tiles[:, :2] // across, axis=0).any(1).cumsum())

    @property
    def tight_extent(self) -> Extent:
        """A `part` has the `extent` of the whole block, and this of its own tiles."""
        return _extent(self.extent.zone, self.extent.size, self.tiles)

    def part(self, rows: Sequence[int] | NDArray[Any]) -> "Block":
        """With only some ascending rows of `tiles`. It has a region only if their outlines need one."""
        tiles = self.tiles[rows]
        return Block(self.name, self.extent, tiles, _NOWHERE if tiles[:, 2].all() else self.region)

    def rows_of(self, tiles: Collection[Tile]) -> Index:
        """Those of its rows that are among some tiles of its zone."""
        wanted = [(tile.column << 32) + tile.row for tile in tiles]
        return np.flatnonzero(np.isin((self.tiles[:, 0].astype(np.int64) << 32) + self.tiles[:, 1], wanted))

    def clipped_tiles(self) -> Iterator[ClippedTile]:
        for tile, is_whole in zip(self.each_tile(), self.tiles[:, 2].tolist(), strict=True):
            if is_whole:
                yield ClippedTile(tile, None)
            else:
                outline = self.region.intersection(tile.zone.degrees(*tile.bounds))
                yield ClippedTile(tile, footprint.polygonal(outline))


class Grid:
    """The tiles that touch a region: in UTM, or wholly in the CRS of `epsg`. `parts` has the region by zone."""

    def __init__(
        self, region: shapely.Geometry, size: int, epsg: int | None = None, metres: int = DEFAULT_METRES
    ) -> None:
        self.region = region
        self.size = size
        self.epsg = epsg
        self.metres = metres
        if epsg:
            _check_undistorted(region, epsg)
            self.parts = {self.zone(epsg): region}
        else:
            self.parts = dict(self._utm_parts())

    def with_tiles_of(self, size: int) -> "Grid":
        return Grid(self.region, size, self.epsg, self.metres)

    @cached_property
    def blocks(self) -> list[Block]:
        """Made on first use: a job that only samples a few sites of the globe never needs them."""
        estimate = self.pixels / self.size**2
        if estimate > MOST_TILES:
            raise JobError(
                f"The region needs about {estimate:,.0f} tiles of {self.size} pixels, and the limit is {MOST_TILES:,}. "
                "Raise `grid.tile`, or split the region."
            )
        blocks = [block for zone, part in self.parts.items() for block in _blocks(zone, part, self.size)]
        if not any(clipped.mask().any() for block in blocks for clipped in block.clipped_tiles()):
            raise JobError(
                f"The region {list(self.region.bounds)} holds no pixel's centre. "
                f"Make it at least {self.metres} m across."
            )
        return blocks

    @cached_property
    def extents(self) -> dict[Zone, Extent]:
        extents: dict[Zone, Extent] = {}
        for block in self.blocks:
            zone = block.extent.zone
            extents[zone] = extents.get(zone, block.extent).union(block.extent)
        return extents

    def __len__(self) -> int:
        return sum(map(len, self.blocks))

    def each_tile(self) -> Iterator[Tile]:
        for block in self.blocks:
            yield from block.each_tile()

    @cached_property
    def pixels(self) -> float:
        """About how many the region has."""
        return float(sum(zone.project(part).area for zone, part in self.parts.items())) / self.metres**2

    @property
    def hectares(self) -> float:
        return self.pixels * pixel_hectares(self.metres)

    def zone(self, epsg: int) -> Zone:
        return Zone(int(epsg), self.epsg is not None, self.metres)

    def locate(self, lon: NDArray[Any], lat: NDArray[Any]) -> tuple[Index, Index, Index]:
        """(epsg, east, north) of the pixel under each point, whether it is in the region or not."""
        return locate(lon, lat, self.epsg, self.metres)

    def holds(self, epsg: Index, east: Index, north: Index) -> NDArray[np.bool_]:
        inside = np.zeros(len(epsg), bool)
        for zone in self.extents:
            in_zone = epsg == zone.epsg
            inside[in_zone] = zone.belongs(self.parts[zone], *zone.lonlat(east[in_zone], north[in_zone]))
        return inside

    def by_tile(self, pixels: pd.DataFrame) -> Iterator[tuple[Tile, pd.DataFrame]]:
        """A table of pixels, tile by tile."""
        keys = [pixels["epsg"], pixels["east"] // self.size, pixels["north"] // self.size]
        for (epsg, column, row), tile_pixels in pixels.groupby(keys):
            yield Tile(self.zone(epsg), int(column), int(row), self.size), tile_pixels

    def blocks_cut_to(self, tiles: Collection[Tile]) -> list[Block]:
        """The blocks that hold any of some tiles, with those alone."""
        by_block = defaultdict(list)
        for tile in tiles:
            by_block[block_name(tile)].append(tile)
        parts = [block.part(block.rows_of(by_block[block.name])) for block in self.blocks if block.name in by_block]
        return [part for part in parts if len(part)]

    def _utm_parts(self) -> Iterator[tuple[Zone, shapely.Geometry]]:
        for number in range(1, 61):
            for zone in (self.zone(32600 + number), self.zone(32700 + number)):
                if not self.region.intersects(zone.area):
                    continue
                part = footprint.polygonal(self.region.intersection(zone.area))
                if part.area:
                    yield zone, part


def block_name(tile: Tile) -> str:
    across = _tiles_across_block(tile.size, tile.zone)
    return f"{tile.zone.name}/b{tile.column // across}_{tile.row // across}"


def _tiles_across_block(size: int, zone: Zone) -> int:
    most = min(_BLOCK_METRES // (size * zone.metres), _MOST_TILES_ACROSS_BLOCK)
    sheet = tiles_across_sheet(size)
    return most // sheet * sheet


def _check_undistorted(region: shapely.Geometry, epsg: int) -> None:
    """The CRS's metres must be near enough to true ones all over the region for pixels and slopes to be right."""
    factors = pyproj.Proj(epsg).get_factors(*shapely.get_coordinates(region).T)
    worst = np.abs(np.array([factors.meridional_scale, factors.parallel_scale]) - 1).max()
    if not worst <= _MOST_DISTORTION:
        raise JobError(
            f"`grid.crs` is EPSG:{epsg}, which stretches distances in the region by up to {worst:.0%}. "
            "Choose a CRS made for the region, or remove `crs` to use UTM."
        )


def _blocks(zone: Zone, part: shapely.Geometry, size: int) -> Iterator[Block]:
    shape = zone.project(part)
    shapely.prepare(shape)
    across = _tiles_across_block(size, zone)
    west, south, east, north = [math.floor(edge / (size * zone.metres)) for edge in shape.bounds]
    for block_row in range(north // across, south // across - 1, -1):
        rows = np.arange(max(south, block_row * across), min(north + 1, (block_row + 1) * across))
        for block_column in range(west // across, east // across + 1):
            columns = np.arange(max(west, block_column * across), min(east + 1, (block_column + 1) * across))
            tiles = _touched_tiles(shape, zone, size, *np.meshgrid(columns, rows[::-1]))
            if not len(tiles):
                continue
            extent = _extent(zone, size, tiles)
            nearby = footprint.polygonal(part.intersection(zone.degrees(*extent.bounds).buffer(0.01)))
            yield Block(block_name(Tile(zone, extent.west, extent.south, size)), extent, tiles, nearby)


def _extent(zone: Zone, size: int, tiles: NDArray[np.int32]) -> Extent:
    return Extent(zone, size, *tiles[:, :2].min(0).tolist(), *(tiles[:, :2].max(0) + 1).tolist())


def _touched_tiles(shape: shapely.Geometry, zone: Zone, size: int, columns: Index, rows: Index) -> NDArray[np.int32]:
    """Of some candidates, the `Block.tiles` of a projected shape."""
    side = size * zone.metres
    left = columns.ravel() * side
    bottom = rows.ravel() * side
    # Boxes round each tile's pixel centres, with a metre to spare for the projected outline's error.
    inset = zone.metres / 2 - 1
    edges = left + inset, bottom + inset, left + side - inset, bottom + side - inset
    tiles = np.column_stack([columns.ravel(), rows.ravel(), np.ones(columns.size)]).astype(np.int32)
    if not shape.contains(shapely.box(edges[0].min(), edges[1].min(), edges[2].max(), edges[3].max())):
        centres = shapely.box(*edges)
        tiles[:, 2] = shapely.contains(shape, centres)
        tiles = tiles[shapely.intersects(shape, centres)]
    sheets = tiles[:, :2] // tiles_across_sheet(size)
    spreads = sheets // SHEETS_ACROSS_SPREAD
    return np.asarray(tiles[np.lexsort((sheets[:, 0], -sheets[:, 1], spreads[:, 0], -spreads[:, 1]))])
