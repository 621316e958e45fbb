"""The fixed grid: zones, pixels counted from each zone's origin, square tiles, and sheets and blocks of tiles.

A pixel belongs to the region, and to a zone, if its centre does.
"""

from prestomap.pipeline.grid.boxes import Box, divide_up
from prestomap.pipeline.grid.draws import pixel_hash, random_pixels, random_points
from prestomap.pipeline.grid.fingerprints import TileFingerprints, joined
from prestomap.pipeline.grid.tiles import ClippedTile, Extent, Tile, tiles_across_sheet
from prestomap.pipeline.grid.tiling import Block, Grid, block_name
from prestomap.pipeline.grid.zones import DEFAULT_METRES, PIXEL, Index, Zone, locate, pixel_hectares

__all__ = [
    "DEFAULT_METRES", "PIXEL", "Block", "Box", "ClippedTile", "Extent", "Grid", "Index", "Tile", "TileFingerprints",
    "Zone", "block_name", "divide_up", "joined", "locate", "pixel_hash", "pixel_hectares", "random_pixels",
    "random_points", "tiles_across_sheet",
]  # fmt: skip
