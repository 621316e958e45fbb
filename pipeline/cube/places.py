"""Reading the series of pixels that may lie anywhere, and be of any year."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import shapely

from prestomap.pipeline import wording
from prestomap.pipeline.cube.block_search import LabelMonths
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.cube.labelled import LabelReadTask
from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.grid import PIXEL, Grid, Tile, Zone, block_name
from prestomap.pipeline.job.period import Period
from prestomap.pipeline.labels.located import KEY
from prestomap.pipeline.runtime.progress import counted
from prestomap.pipeline.runtime.run import Run
from prestomap.stac import footprint
from prestomap.stac.months import Month
from prestomap.stac.raster import transformer

log = logging.getLogger(__name__)

# Pixels outside the region are read in tiles of this size, whatever the job's.
_TILE_BEYOND = 512
_EDGE_METRES = 500
_MANY_TILES = 100


def are_inside(pixels: pd.DataFrame, grid: Grid) -> np.ndarray:
    return grid.holds(*pixels[PIXEL].to_numpy(np.int64).T)


def label_months(run: Run, tables: Iterable[pd.DataFrame]) -> LabelMonths:
    """What the job's cube must be told of some pixels: the other years of those in the region."""
    period = run.job.period
    further: defaultdict[str, set[Month]] = defaultdict(set)
    for table in tables:
        of_other_years = table[table["start"] != str(period.start)]
        for start, pixels in of_other_years[are_inside(of_other_years, run.grid)].groupby("start"):
            months = set(Month.parse(str(start)).onwards(period.months)) - set(period.each_month)
            for tile, _ in run.grid.by_tile(pixels):
                further[block_name(tile)] |= months
    return dict(further)


@dataclass(frozen=True)
class _Part:
    """The pixels that one cube has, by tile."""

    cube: Cube
    tiles: Mapping[Tile, pd.DataFrame]

    def months(self, starts: pd.Series | list[str]) -> tuple[Month, ...]:
        length = self.cube.run.job.period.months
        return tuple(sorted({month for start in set(starts) for month in Month.parse(start).onwards(length)}))


class Places:
    """Those in the region come from the job's cube. For the others, only the tiles under them are searched.

    Args:
        pixels: Each with its `start`. The cube must have been told of those in the region that are of other years.
        folder: Where in the output the searches for the others are kept.
    """

    def __init__(self, cube: Cube, pixels: pd.DataFrame, folder: str) -> None:
        pixels = pixels[KEY].drop_duplicates()
        self._grid = cube.run.grid
        is_inside = are_inside(pixels, self._grid)
        self._inside = _Part(cube, dict(self._grid.by_tile(pixels[is_inside])))
        self._beyond = {
            str(start): _beyond(cube, of_period, f"{folder}/{start}")
            for start, of_period in pixels[~is_inside].groupby("start")
        }
        self._parts = [self._inside, *self._beyond.values()]

    def __len__(self) -> int:
        """The number of tiles."""
        return sum(len(part.tiles) for part in self._parts)

    def search(self) -> None:
        for start, part in self._beyond.items():
            findings = part.cube.scenes.searches.findings
            scenes = ", ".join(f"{counted(found.scenes, 'item')} of {name}" for name, found in findings.items())
            log.info("outside the region, from %s: %s, with %s", start, counted(len(part.tiles), "tile"), scenes)
        tiles = len(self) - len(self._inside.tiles)
        if tiles > max(_MANY_TILES, len(self._grid)):
            log.warning(
                "Labels outside the region lie in %s, which may cost more to read than the region's %s. "
                "To do without them, set `outside_labels: ignore`.",
                counted(tiles, "tile"),
                f"{len(self._grid):,}",
            )

    def may_be_observed(self, pixels: pd.DataFrame) -> bool:
        """False if they all lie outside the region, where the search has found no image at all."""
        if are_inside(pixels, self._grid).any():
            return True
        sources = self._inside.cube.run.job.sources.active()
        imagery = [name for name, source in sources.items() if source.sensor.is_imagery] or list(sources)
        searches = [self._beyond[start].cube.scenes.searches for start in set(pixels["start"])]
        return any(search.findings[name].scenes for search in searches for name in imagery)

    def build(self, whole_tiles: bool) -> None:
        """The weather; and with `whole_tiles`, those of the job's cube that hold a pixel."""
        cube = self._inside.cube
        cube.build(only=set(self._inside.tiles) if whole_tiles else set())
        failed = cube.failed_tiles & self._inside.tiles.keys()
        if failed:
            raise UnfinishedError(f"No head was fitted, as the labels in tile {min(failed)} have no pixels yet.")
        for part in self._beyond.values():
            part.cube.build()

    def fingerprints(self, pixels: pd.DataFrame) -> list[str]:
        """Of all that the series of some of the pixels are read from."""
        is_inside = are_inside(pixels, self._grid)
        keys = [
            (self._inside.cube, tile, start)
            for tile, tile_pixels in self._grid.by_tile(pixels[is_inside])
            for start in sorted(set(tile_pixels["start"]))
        ]
        for start, of_period in pixels[~is_inside].groupby("start"):
            cube = self._beyond[str(start)].cube
            keys += [(cube, tile, str(start)) for tile, _ in cube.run.grid.by_tile(of_period)]
        return [self._fingerprints.get(key, "") for key in keys]

    @cached_property
    def _fingerprints(self) -> dict[tuple[Cube, Tile, str], str]:
        fingerprints: dict[tuple[Cube, Tile, str], str] = {}
        cut_off: set[str] = set()
        gone: set[str] = set()
        for part in self._parts:
            starts = {tile: set(pixels["start"]) for tile, pixels in part.tiles.items()}
            for block, answer in part.cube.look_up("labels", starts):
                for tile in block.each_tile():
                    by_start = answer.fingerprints[tile.name]
                    fingerprints |= {(part.cube, tile, start): by_start[start] for start in by_start}
                cut_off |= answer.cut_off
                gone |= answer.gone
        if cut_off:
            log.warning(
                "fit: scenes under the labels are gone, of %s (%s). Labels keep any series that was saved from them.",
                wording.some(sorted(cut_off)),
                wording.some(sorted(gone)),
            )
        return fingerprints

    def tasks(self) -> Iterator[LabelReadTask]:
        """They share the reader of the job's cube."""
        for part in self._parts:
            own_reader = None if part is self._inside else part.cube.reader
            for block in part.cube.run.grid.blocks_cut_to(part.tiles):
                for clipped in block.clipped_tiles():
                    pixels = part.tiles[clipped.tile].sort_values(KEY)
                    yield LabelReadTask(clipped, pixels, part.months(pixels["start"]), own_reader)


def _beyond(cube: Cube, pixels: pd.DataFrame, folder: str) -> _Part:
    """For pixels of one period. Its region is of whole tiles, so that one more label changes no other's series."""
    job = cube.run.job
    metres = cube.run.grid.metres
    squares = (pixels[PIXEL] // [1, _TILE_BEYOND, _TILE_BEYOND]).drop_duplicates().to_numpy().tolist()
    tiles = [Tile(Zone(epsg, metres=metres), column, row, _TILE_BEYOND) for epsg, column, row in squares]
    grid = Grid(shapely.union_all([_outline(tile) for tile in sorted(tiles)]), _TILE_BEYOND, metres=metres)
    period = Period(start=pixels["start"].iloc[0], months=job.period.months)
    return _Part(cube.beyond(grid, period, folder), dict(grid.by_tile(pixels)))


def _outline(tile: Tile) -> shapely.Geometry:
    """In longitude and latitude, and within its zone."""
    square = shapely.segmentize(shapely.box(*tile.bounds), _EDGE_METRES)
    lon, lat = transformer(tile.zone.epsg, 4326).transform(*shapely.get_coordinates(square).T)
    middle = tile.zone.area.centroid.x
    unwrapped = (lon - middle + 180) % 360 - 180 + middle
    return footprint.polygonal(shapely.Polygon(np.column_stack([unwrapped, lat])).intersection(tile.zone.area))
