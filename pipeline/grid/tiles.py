"""Tiles, the sheets that they are read and stored in, and boxes of them."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import shapely
from numpy.typing import NDArray

from prestomap.pipeline.grid.boxes import Box, divide_up
from prestomap.pipeline.grid.zones import Index, Zone
from prestomap.stac import footprint
from prestomap.stac.raster import PixelGrid

_SHEET_PIXELS = 2048
_MOST_TILES_ACROSS_SHEET = 8
SHEETS_ACROSS_SPREAD = 2


def tiles_across_sheet(size: int, pixels: int = _SHEET_PIXELS) -> int:
    """A sheet is a fixed square of tiles, of up to so many pixels across, that one task reads and writes."""
    return max(1, min(pixels // size, _MOST_TILES_ACROSS_SHEET))


@dataclass(frozen=True, order=True)
class Tile:
    """`size` pixels square, with its south-west corner `column` and `row` tiles east and north of the zone's origin."""

    zone: Zone
    column: int
    row: int
    size: int

    @classmethod
    def at(cls, zone: Zone, box: Box, size: int) -> "Tile":
        """The tile that holds a box's north-west pixel."""
        return cls(zone, box.west // size, (box.north - 1) // size, size)

    @property
    def name(self) -> str:
        return f"x{self.column}y{self.row}"

    def named(self, name: str) -> "Tile":
        """Another tile of the same grid."""
        column, row = name.removeprefix("x").split("y")
        return replace(self, column=int(column), row=int(row))

    def __str__(self) -> str:
        return f"{self.zone.name}/{self.name}"

    @property
    def box(self) -> Box:
        west = self.column * self.size
        south = self.row * self.size
        return Box(west, south, west + self.size, south + self.size)

    @property
    def bounds(self) -> footprint.Box:
        """In metres."""
        return _bounds(self.box, self.zone)

    def sheet(self) -> "Tile":
        """The sheet that it lies in, as one large tile."""
        return self.enclosing(_SHEET_PIXELS)

    def spread(self) -> "Tile":
        """The fixed square of four sheets that it lies in, which are read together."""
        sheet = self.sheet()
        return Tile(
            self.zone,
            sheet.column // SHEETS_ACROSS_SPREAD,
            sheet.row // SHEETS_ACROSS_SPREAD,
            SHEETS_ACROSS_SPREAD * sheet.size,
        )

    def enclosing(self, pixels: int) -> "Tile":
        """The fixed square of whole tiles, about so many pixels across, that it lies in."""
        across = tiles_across_sheet(self.size, pixels)
        return Tile(self.zone, self.column // across, self.row // across, across * self.size)

    def pixels(self, mask: NDArray[np.bool_]) -> tuple[Index, Index]:
        """(east, north) of the true pixels of a (y, x) mask, row by row."""
        rows, columns = mask.nonzero()
        return self.box.west + columns, self.box.north - 1 - rows

    def pixel_grid(self) -> PixelGrid:
        return self.box.pixel_grid(self.zone)


@dataclass(frozen=True)
class ClippedTile:
    """The part of a tile that is in the region. `outline` is in longitude and latitude, and None for a whole tile."""

    tile: Tile
    outline: shapely.Geometry | None

    def area(self, margin: float = 0) -> shapely.Geometry:
        """Longitudes and latitudes that hold that part, and `margin` metres around it."""
        if self.outline is None:
            left, bottom, right, top = self.tile.bounds
        elif margin:
            left, bottom, right, top = self.tile.zone.project(self.outline).bounds
        else:
            return self.outline
        return self.tile.zone.degrees(left - margin, bottom - margin, right + margin, top + margin)

    def mask(self) -> NDArray[np.bool_]:
        """(y, x): the tile's pixels that belong to the region and the zone."""
        if self.outline is None:
            return np.ones((self.tile.size, self.tile.size), bool)
        return _mask(self.tile, self.outline).copy()

    @cached_property
    def outline_text(self) -> str:
        """The same for the same outline, for fingerprints."""
        if self.outline is None:
            return ""
        return str(shapely.to_wkt(shapely.normalize(self.outline), rounding_precision=8))


@lru_cache(maxsize=32)
def _mask(tile: Tile, outline: shapely.Geometry) -> NDArray[np.bool_]:
    return tile.zone.belongs(outline, *tile.pixel_grid().centres(4326))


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
    def box(self) -> Box:
        return Box(self.west * self.size, self.south * self.size, self.east * self.size, self.north * self.size)

    @property
    def shape(self) -> tuple[int, int]:
        return self.box.shape

    @property
    def bounds(self) -> footprint.Box:
        """In metres."""
        return _bounds(self.box, self.zone)

    def union(self, other: "Extent") -> "Extent":
        return replace(
            self,
            west=min(self.west, other.west),
            south=min(self.south, other.south),
            east=max(self.east, other.east),
            north=max(self.north, other.north),
        )

    def starting_on(self, across: int) -> "Extent":
        """Widened to the west and north, so that it starts at the corner of a fixed square of so many tiles."""
        return replace(self, west=self.west // across * across, north=divide_up(self.north, across) * across)


def _bounds(box: Box, zone: Zone) -> footprint.Box:
    return box.west * zone.metres, box.south * zone.metres, box.east * zone.metres, box.north * zone.metres
