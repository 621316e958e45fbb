"""What every tile was made from, in little enough memory for a continent."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.fingerprint import digest
from prestomap.pipeline.grid.boxes import Box, divide_up
from prestomap.pipeline.grid.tiles import Extent, Tile
from prestomap.pipeline.grid.tiling import Block
from prestomap.pipeline.grid.zones import Zone


class TileFingerprints:
    """A fingerprint for each tile. Work that spans several tiles is fingerprinted with theirs."""

    def __init__(self, extents: Mapping[Zone, Extent]) -> None:
        self._extents = extents
        self._tables = {
            zone: np.zeros((extent.north - extent.south, extent.east - extent.west), "S20")
            for zone, extent in extents.items()
        }

    def set_block(self, block: Block, fingerprints: str) -> None:
        """From those of its tiles, `joined`."""
        self._tables[block.extent.zone][self._cells(block)] = np.array(fingerprints.split(" "), "S20")

    def has(self, block: Block) -> NDArray[np.bool_]:
        """Which of its tiles have one."""
        return np.asarray(self._tables[block.extent.zone][self._cells(block)] != b"")

    def _cells(self, block: Block) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        extent = self._extents[block.extent.zone]
        return block.tiles[:, 1] - extent.south, block.tiles[:, 0] - extent.west

    def __getitem__(self, tile: Tile) -> str:
        return str(self._tables[tile.zone][self._cell(tile)].decode())

    def _cell(self, tile: Tile) -> tuple[int, int]:
        extent = self._extents[tile.zone]
        return tile.row - extent.south, tile.column - extent.west

    def __iter__(self) -> Iterator[str]:
        for table in self._tables.values():
            yield from (fingerprint.decode() for fingerprint in table.ravel().tolist() if fingerprint)

    def of_box(self, zone: Zone, box: Box) -> str:
        """The fingerprint of the tiles that a box overlaps, and "" if none has one."""
        fingerprints = self._window(zone, box).ravel().tolist()
        numbers = [int(fingerprint[:15], 16) + 1 for fingerprint in fingerprints if fingerprint]
        return digest(np.array(numbers, "<u8").tobytes()) if numbers else ""

    def of_region(self) -> str:
        return digest("".join(self.of_box(zone, extent.box) for zone, extent in self._extents.items()).encode())

    def of_area(self, zone: Zone, box: Box) -> str:
        """For a large box. It is quicker than `of_box`, tells which tiles have none, and is never ""."""
        return digest(repr(self._extents[zone].box.overlap(box)).encode() + self._window(zone, box).tobytes())

    def _window(self, zone: Zone, box: Box) -> NDArray[np.bytes_]:
        extent = self._extents.get(zone)
        inside = extent.box.overlap(box) if extent else None
        if extent is None or inside is None:
            return np.zeros((0, 0), "S20")
        rows = slice(inside.south // extent.size - extent.south, divide_up(inside.north, extent.size) - extent.south)
        columns = slice(inside.west // extent.size - extent.west, divide_up(inside.east, extent.size) - extent.west)
        return self._tables[zone][rows, columns]


def joined(fingerprints: Iterable[str]) -> str:
    """Those of a block's tiles as one text. A tile may have none."""
    return " ".join(fingerprints)
