"""Reading the series of some random pixels of the region."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.cube.mask import Mask, MaskFiles
from prestomap.pipeline.cube.series import CubeReader, PackedSeries
from prestomap.pipeline.grid import ClippedTile, Tile

# A mask that keeps less of the region than this does not make a draw any larger.
SMALLEST_MASK_SHARE = 0.02


class Sampled(NamedTuple):
    pixels: pd.DataFrame
    data: PackedSeries


@dataclass(frozen=True)
class TileSample:
    """The sampled pixels of one tile. Unless it `is_stored` for certain, its worker finds out how to read it."""

    clipped: ClippedTile
    pixels: pd.DataFrame
    is_stored: bool

    @property
    def tile(self) -> Tile:
        return self.clipped.tile

    def read(self, reader: CubeReader, masks: MaskFiles) -> Sampled | None:
        """The pixels that are within the mask, if any are."""
        east, north = self.pixels[["east", "north"]].to_numpy(np.int64).T
        within = self.tile.box.pick(masks.pixels(self.clipped), east, north)
        if not within.any():
            return None
        if self.is_stored:
            data = reader.read_built(self.tile, east[within], north[within])
        else:
            data = reader.read(reader.contents.tile(self.clipped).source, east[within], north[within])
        return Sampled(self.pixels[within], data)


def tile_samples(cube: Cube, mask: Mask, pixels: pd.DataFrame) -> Iterator[TileSample]:
    """A tile that the cube does not hold is read from its scenes. One that has failed is left out."""
    grid = cube.run.grid
    by_tile = {
        tile: tile_pixels
        for tile, tile_pixels in grid.by_tile(pixels)
        if mask.keeps(tile) and tile not in cube.failed_tiles
    }
    for block in grid.blocks_cut_to(by_tile):
        for clipped in block.clipped_tiles():
            yield TileSample(clipped, by_tile[clipped.tile], cube.has_stored(clipped.tile))
