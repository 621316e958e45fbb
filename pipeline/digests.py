"""What every tile was made from, in little enough memory for a continent."""

import hashlib

import numpy as np

from prestomap.pipeline.grid import Box, Grid, Tile, Zone


class Digests:
    """A number for each tile, in 8 bytes: what the work that spans several tiles is fingerprinted with."""

    def __init__(self, grid: Grid) -> None:
        self.extents = grid.extents
        self._tables = {
            zone: np.zeros([side // grid.size for side in extent.shape], np.uint64)
            for zone, extent in grid.extents.items()
        }

    def __setitem__(self, tile: Tile, fingerprint: str) -> None:
        extent = self.extents[tile.zone]
        self._tables[tile.zone][tile.row - extent.south, tile.column - extent.west] = int(fingerprint[:15], 16) + 1

    def under(self, zone: Zone, box: Box) -> str:
        """The fingerprint of the tiles that a box overlaps, and "" if none has a number."""
        extent = self.extents[zone]
        rows, columns = (
            slice(max(0, low // extent.size - first), max(0, -(-high // extent.size) - first))
            for low, high, first in ((box.south, box.north, extent.south), (box.west, box.east, extent.west))
        )
        numbers = self._tables[zone][rows, columns]
        return hashlib.sha256(numbers[numbers > 0].tobytes()).hexdigest()[:20] if numbers.any() else ""

    def whole(self) -> str:
        return hashlib.sha256(
            "".join(self.under(zone, extent.box) for zone, extent in self.extents.items()).encode()
        ).hexdigest()[:20]
