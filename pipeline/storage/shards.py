"""Zarr's sharded arrays, used so that a shard is one request to write, and a lost one is never taken for empty."""

import asyncio
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import MemoryStore, StorePath

from prestomap.pipeline.storage.folder import StoreFolder
from prestomap.pipeline.storage.layers import Layer
from prestomap.stac.read_only_store import ReadOnlyStore

_INDICES_KEPT = 4096
# What a codec raises for bytes that it did not write.
DECODING_ERRORS = (ValueError, RuntimeError)


class Sharding(NamedTuple):
    """An array's shape, and those of its shards and their chunks."""

    shape: tuple[int, ...]
    shard: tuple[int, ...]
    chunk: tuple[int, ...]
    index_first: bool

    def arguments(self, dtype: str) -> dict[str, Any]:
        """For `create_array`."""
        compressor = BloscCodec(cname="zstd", clevel=2, shuffle="shuffle")
        return {
            "shape": self.shape,
            "shards": {"shape": self.shard, "index_location": "start" if self.index_first else "end"},
            "chunks": self.chunk,
            "dtype": dtype,
            "fill_value": Layer("", "", "value", dtype).fill,
            "compressors": [compressor, Crc32cCodec()] if self.index_first else [compressor],
        }

    def open(self, dtype: str, store: Store) -> "zarr.Array[Any]":
        """Without a request: the metadata follows from the layout."""
        return zarr.Array(zarr.AsyncArray(_metadata(self, dtype), StorePath(store)))

    def encode(self, numbers: NDArray[Any]) -> bytes | None:
        """One whole shard, or None if it has only the fill value."""
        written: dict[str, Buffer] = {}
        array = self._replace(shape=self.shard).open(str(numbers.dtype), MemoryStore(written))
        array[...] = numbers.reshape(self.shard)
        return next((content.to_bytes() for content in written.values()), None)


@lru_cache(maxsize=256)
def _metadata(sharding: Sharding, dtype: str) -> Any:
    return zarr.create_array({}, **sharding.arguments(dtype)).metadata


class ShardReader(ReadOnlyStore):
    """One array's shards. `check_absent` is told of any that is not there, and raises if it should be."""

    def __init__(self, folder: StoreFolder, path: str, check_absent: Callable[[str], None]) -> None:
        super().__init__()
        self._folder = folder
        self._path = path
        self._check_absent = check_absent
        self.indices: dict[str, bytes | None] = {}

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        content = await asyncio.to_thread(self._read, f"{self._path}/{key}", byte_range)
        return None if content is None else prototype.buffer.from_bytes(content)

    def _read(self, file: str, byte_range: ByteRequest | None) -> bytes | None:
        if isinstance(byte_range, SuffixByteRequest):
            size = self._folder.size(file) or 0
            return self._read_range(file, max(0, size - byte_range.suffix), max(size, byte_range.suffix))
        if not isinstance(byte_range, RangeByteRequest):
            return self._read_range(file, None, None)
        if byte_range.start:
            return self._read_range(file, byte_range.start, byte_range.end)
        # The index, which every tile of a sheet needs.
        key = f"{file} {byte_range.end}"
        try:
            return self.indices[key]
        except KeyError:
            if len(self.indices) >= _INDICES_KEPT:
                self.indices.clear()
        index = self._read_range(file, 0, byte_range.end)
        self.indices[key] = index
        return index

    def _read_range(self, file: str, start: int | None, end: int | None) -> bytes | None:
        content = self._folder.read(file, start, end)
        if content is None:
            self._check_absent(file)
            if start:
                raise ValueError(f"{file} has gone since its index was read")
        elif not content or (end is not None and len(content) < end - (start or 0)):
            raise ValueError(f"{file} ends too soon")
        return content


def padded(layer: Layer, numbers: NDArray[Any], side: int) -> NDArray[Any]:
    """(..., y, x) filled up to a whole shard, at its south and east."""
    margins = [(0, 0)] * (numbers.ndim - 2) + [(0, side - size) for size in numbers.shape[-2:]]
    return np.pad(numbers, margins, constant_values=layer.fill)
