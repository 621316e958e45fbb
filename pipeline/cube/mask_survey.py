"""About how much of the region a mask keeps, from a sample of its tiles."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from prestomap.pipeline.cube.mask import kept_pixels
from prestomap.pipeline.cube.mask_origins import TileValues, origin_of
from prestomap.pipeline.grid import ClippedTile
from prestomap.pipeline.runtime.run import Run

_TILES = 200
_READS_AT_ONCE = 8


class MaskShares(NamedTuple):
    """Of the region's `pixels`, and of its `tiles`, of which one pixel is enough."""

    pixels: float
    tiles: float


def mask_shares(run: Run) -> MaskShares | None:
    """None if the job has no mask. One that the sample misses counts as half a tile of it."""
    if run.job.mask is None:
        return None
    origin = origin_of(run, run.job.mask)
    count = min(_TILES, len(run.grid))
    # One tile at random from each of so many equal stretches of the grid.
    numbers = ((np.arange(count) + np.random.default_rng(0).random(count)) * len(run.grid) / count).astype(int)
    sample: list[tuple[ClippedTile, TileValues]] = []
    for block in run.grid.blocks:
        rows = numbers[(numbers >= 0) & (numbers < len(block))]
        numbers = numbers - len(block)
        if len(rows):
            tiles = list(block.part(rows).clipped_tiles())
            sample += zip(tiles, origin.in_block(block).of(tiles), strict=True)

    in_region = np.array([clipped.mask().sum() for clipped, _ in sample])

    def count_kept(clipped: ClippedTile, values: TileValues) -> int:
        return int(kept_pixels(clipped, values, origin.codes).sum())

    threads = 1 if run.job.mask.file else _READS_AT_ONCE  # Polygons wait for no network.
    with ThreadPoolExecutor(threads) as pool:
        kept = np.array(list(pool.map(count_kept, *zip(*sample, strict=True))))
    least = 0.5 / count
    return MaskShares(max(least, float(kept.sum() / max(1, in_region.sum()))), max(least, float((kept > 0).mean())))
