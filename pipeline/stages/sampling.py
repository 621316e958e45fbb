"""Random pixels of the region, and their series. A draw depends on a seed and the region, and on no tiling."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from prestomap.pipeline.grid import Grid, locate
from prestomap.pipeline.labels.pixels import by_tile
from prestomap.pipeline.scatter import random_points
from prestomap.pipeline.stages.cube import Built, CubeRecords
from prestomap.pipeline.stages.mask import MaskFiles, Masks
from prestomap.pipeline.stages.plan import Plan
from prestomap.pipeline.stages.series import Place, Reader, Stack
from prestomap.pipeline.stages.units import Unit

# A mask that keeps less of the region than this does not make a draw any larger.
SMALLEST_MASK_SHARE = 0.02


class TileSample(NamedTuple):
    """The sampled pixels of one tile, and the units of the tile."""

    place: Place
    pixels: pd.DataFrame
    units: list[Unit]


def random_pixels(grid: Grid, count: int, clusters: int | None, reach: int, rng: np.random.Generator) -> pd.DataFrame:
    """Up to `count` pixels with their `order` in the draw and their `cluster`.

    With `clusters`, they lie within `reach` pixels of so many places, so that few tiles are read.
    """
    places = min(count, clusters or count)
    cluster = np.arange(count) % max(places, 1)
    lon, lat = random_points(grid.region, places, rng).T
    epsg, east, north = locate(lon[cluster], lat[cluster], grid.epsg)
    if clusters:
        east, north = np.array([east, north]) + rng.integers(-reach, reach, (2, count))
    table = pd.DataFrame({"epsg": epsg, "east": east, "north": north, "cluster": cluster})
    return table[grid.holds(epsg, east, north)].reset_index(names="order")


def tile_samples(plan: Plan, built: Built, masks: Masks, pixels: pd.DataFrame) -> Iterator[TileSample]:
    """A tile that the cube does not hold is read from its scenes. One that has failed is left out."""
    tiles = {
        tile: own
        for tile, own in by_tile(pixels, plan.grid)
        if masks.any(tile) and tile not in built.outcome.failed_tiles
    }
    for block in plan.grid.blocks_holding(tiles):
        records = CubeRecords(plan, block)
        for patch, units in plan.units.of_block(block, tiles):
            in_cube = bool(built.reader.cube) and all(records.expect(unit).current for unit in units)
            yield TileSample(Place(patch, None if in_cube else units), tiles[patch.tile], units)


def read_sample(
    place: Place, pixels: pd.DataFrame, reader: Reader, masks: MaskFiles
) -> tuple[pd.DataFrame, Stack] | None:
    """The pixels that are within the mask, and their data."""
    east, north = pixels[["east", "north"]].to_numpy(np.int64).T
    within = place.patch.tile.box.pick(masks.pixels(place.patch), east, north)
    if not within.any():
        return None
    return pixels[within], reader.read(place, east[within], north[within])
