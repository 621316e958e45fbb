"""Reading a file block by block: none that is not wanted, and none twice for neighbouring windows."""

import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import rasterio
from numpy.typing import NDArray

from prestomap.stac.scene import Asset

# (first, end) of the rows, and of the columns.
Window = tuple[tuple[int, int], tuple[int, int]]
# Strips of a few rows are not worth handling one by one.
_SMALLEST_SIDE = 16


class _Slot(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    size: int


class Shelf:
    """Decoded blocks that stick out of a window, in a temporary file, for the windows to its east and south.

    Attributes:
        cache_keys: By href, under which GDAL remembers a remote file's size and header.
    """

    def __init__(self) -> None:
        self.cache_keys: dict[str, str] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._slots: dict[tuple[str, int, Window], _Slot] = {}
        self._free_offsets: defaultdict[int, list[int]] = defaultdict(list)
        self._end = 0
        self._lock = threading.Lock()

    def close(self) -> None:
        self._file.close()

    def get(self, asset: Asset, block: Window) -> NDArray[Any] | None:
        with self._lock:
            slot = self._slots.get((asset.href, asset.band, block))
            if slot is None:
                return None
            self._file.seek(slot.offset)
            return np.frombuffer(self._file.read(slot.size), slot.dtype).reshape(slot.shape)

    def after_reading(self, asset: Asset, window: Window, fresh: Mapping[Window, NDArray[Any]]) -> None:
        """Keep the `fresh` blocks that a later window may want, and drop those that none will."""
        with self._lock:
            for key in list(self._slots):
                if key[:2] == (asset.href, asset.band) and not _sticks_out(key[2], window):
                    slot = self._slots.pop(key)
                    self._free_offsets[slot.size].append(slot.offset)
            for block, numbers in fresh.items():
                slot = _Slot(self._room_for(numbers.nbytes), numbers.shape, numbers.dtype, numbers.nbytes)
                self._file.seek(slot.offset)
                self._file.write(numbers.tobytes())
                self._slots[asset.href, asset.band, block] = slot

    def _room_for(self, size: int) -> int:
        if self._free_offsets[size]:
            return self._free_offsets[size].pop()
        self._end += size
        return self._end - size


def _sticks_out(block: Window, window: Window) -> bool:
    return block[0][1] > window[0][1] or block[1][1] > window[1][1]


class Spans(NamedTuple):
    """Some rectangles of a file: each field is (rectangle,), and the last row and column are included."""

    first_rows: NDArray[Any]
    last_rows: NDArray[Any]
    first_columns: NDArray[Any]
    last_columns: NDArray[Any]

    def touch(self, block: Window) -> bool:
        (top, bottom), (left, right) = block
        in_rows = (self.first_rows < bottom) & (self.last_rows >= top)
        return bool((in_rows & (self.first_columns < right) & (self.last_columns >= left)).any())


class BlockRead(NamedTuple):
    """
    Attributes:
        skipped: The parts of `stored` that were not read.
        fresh: The blocks that were decoded, and stick out to the east or south.
    """

    stored: NDArray[Any]
    skipped: list[tuple[slice, slice]]
    fresh: dict[Window, NDArray[Any]]


def read_blocks(
    dataset: rasterio.DatasetReader, asset: Asset, window: Window, wanted: Spans | None, shelf: Shelf | None
) -> BlockRead:
    """A window within the file, of which only the blocks that touch what is `wanted`."""
    block_shape = dataset.block_shapes[asset.band - 1]
    if min(block_shape) < _SMALLEST_SIDE or (wanted is None and shelf is None):
        return BlockRead(dataset.read(asset.band, window=window), [], {})

    stored = np.zeros([end - first for first, end in window], dataset.dtypes[asset.band - 1])
    result = BlockRead(stored, [], {})
    due = []
    for block in _blocks_of(window, block_shape, dataset.shape):
        if wanted is not None and not wanted.touch(block):
            result.skipped.append(_part(window, block))
            continue
        kept = shelf.get(asset, block) if shelf else None
        if kept is None:
            due.append(block)
        else:
            stored[_part(window, block)] = kept[_part(block, window)]

    for run in _runs(due):
        whole = (run[0][0], (run[0][1][0], run[-1][1][1]))
        if shelf is None:
            stored[_part(window, whole)] = dataset.read(asset.band, window=_overlap(whole, window))
            continue
        numbers = dataset.read(asset.band, window=whole)
        stored[_part(window, whole)] = numbers[_part(whole, window)]
        result.fresh.update({block: numbers[_part(whole, block)].copy() for block in run if _sticks_out(block, window)})
    return result


def _blocks_of(window: Window, block_shape: tuple[int, int], file_shape: tuple[int, int]) -> Iterator[Window]:
    """Row by row."""
    rows, columns = (
        [(start, min(start + step, size)) for start in range(first // step * step, end, step)]
        for (first, end), step, size in zip(window, block_shape, file_shape, strict=True)
    )
    return ((row, column) for row in rows for column in columns)


def _runs(blocks: list[Window]) -> list[list[Window]]:
    """Those side by side follow each other in the file, and take one request."""
    runs: list[list[Window]] = []
    for block in blocks:
        previous = runs[-1][-1] if runs else None
        if previous and previous[0] == block[0] and previous[1][1] == block[1][0]:
            runs[-1].append(block)
        else:
            runs.append([block])
    return runs


def _overlap(one: Window, other: Window) -> Window:
    rows, columns = ((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(one, other, strict=True))
    return rows, columns


def _part(window: Window, other: Window) -> tuple[slice, slice]:
    """Where in the window's array it overlaps the other."""
    (top, bottom), (left, right) = _overlap(window, other)
    return slice(top - window[0][0], bottom - window[0][0]), slice(left - window[1][0], right - window[1][0])
