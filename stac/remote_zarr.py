"""Opening a Zarr source, over HTTP with this package's signing and retries if it is remote."""

import asyncio
import lzma
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xarray as xr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.storage import LocalStore

from prestomap.stac.access import is_local, request
from prestomap.stac.errors import ReadError, advice_if_refused
from prestomap.stac.network import PatientSession
from prestomap.stac.read_only_store import ReadOnlyStore
from prestomap.stac.scene import Asset
from prestomap.stac.settings import Network

# What Zarr, its codecs and xarray raise for a damaged chunk or damaged metadata.
DAMAGE = (OSError, EOFError, RuntimeError, ValueError, KeyError, TypeError, OverflowError, zlib.error, lzma.LZMAError)
_METADATA_FILES = ("zarr.json", ".zarray", ".zattrs", ".zgroup")


@dataclass
class Chunks:
    """The keys of the chunks that were asked for. Zarr reads an absent one as its fill value, and says nothing."""

    present: set[str] = field(default_factory=set)
    absent: set[str] = field(default_factory=set)


def local_store(folder: str | Path) -> LocalStore:
    """Zarr would take a bare path with `::` for a chain of URLs."""
    return LocalStore(folder, read_only=True)


def open_zarr(asset: Asset, network: Network, chunks: Chunks | None = None) -> xr.Dataset:
    """The store as a lazy, CF-decoded dataset. Over HTTP it must have consolidated metadata.

    `chunks` is filled in as the asset's `variable` is read.
    """
    local = is_local(asset.href)
    try:
        store: Any = local_store(asset.href) if local else _HttpStore(asset, network)
        if chunks is not None:
            store = _WatchedStore(store, str(asset.variable), chunks)
        return xr.open_dataset(store, engine="zarr", consolidated=not local, decode_timedelta=False, cache=False)
    except DAMAGE as error:
        status = 404 if isinstance(error, FileNotFoundError) else None
        raise ReadError(f"{asset.href} cannot be opened as a Zarr store ({error})", status) from None


class _WatchedStore(ReadOnlyStore):
    """It notes which chunks of one array are there."""

    def __init__(self, store: Store, array_name: str, chunks: Chunks) -> None:
        super().__init__()
        self.supports_listing = store.supports_listing
        self._store = store
        self._array_name = array_name
        self._chunks = chunks

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        content = await self._store.get(key, prototype, byte_range)
        if key.startswith(f"{self._array_name}/") and not key.endswith(_METADATA_FILES):
            keys = self._chunks.absent if content is None else self._chunks.present
            keys.add(key)
        return content

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self._store.list_dir(prefix)


class _HttpStore(ReadOnlyStore):
    """Only a 404 means that a key is absent: any other failure would read as the fill value."""

    def __init__(self, asset: Asset, network: Network) -> None:
        super().__init__()
        self.asset = asset
        self.session = PatientSession(network)

    def _fetch(self, key: str, byte_range: ByteRequest | None) -> bytes | None:
        headers = {} if byte_range is None else {"Range": f"bytes={_range(byte_range)}"}
        response = request("GET", self.asset.below(key), self.session, headers)
        status = response.status_code
        if status == 404:
            return None
        if status != (206 if headers else 200):
            raise ReadError(f"{self.asset.href}/{key} answered HTTP {status}{advice_if_refused(status)}", status)
        return response.content

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        content = await asyncio.to_thread(self._fetch, key, byte_range)
        return None if content is None else prototype.buffer.from_bytes(content)


def _range(wanted: ByteRequest) -> str:
    if isinstance(wanted, RangeByteRequest):
        return f"{wanted.start}-{wanted.end - 1}"
    return f"{wanted.offset}-" if isinstance(wanted, OffsetByteRequest) else f"-{wanted.suffix}"
