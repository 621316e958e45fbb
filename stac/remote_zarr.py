"""Opening a Zarr source, over HTTP with this package's signing and retries if it is remote."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

import xarray as xr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store

from prestomap.stac.access import is_local, request
from prestomap.stac.errors import ReadError
from prestomap.stac.network import PatientSession
from prestomap.stac.scene import Asset
from prestomap.stac.settings import Network


def open_zarr(asset: Asset, network: Network) -> xr.Dataset:
    """The store as a lazy, CF-decoded dataset. Over HTTP it must have consolidated metadata."""
    local = is_local(asset.href)
    try:
        store: Any = asset.href if local else _HttpStore(asset, network)
        return xr.open_dataset(store, engine="zarr", consolidated=not local, decode_timedelta=False, cache=False)
    except (OSError, ValueError, KeyError) as error:
        status = 404 if isinstance(error, FileNotFoundError) else None
        raise ReadError(f"{asset.href} cannot be opened as a Zarr store ({error})", status) from None


class _HttpStore(Store):
    """Read-only. Only a 404 means that a key is absent: any other failure would read as the fill value."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, asset: Asset, network: Network) -> None:
        super().__init__(read_only=True)
        self.asset = asset
        self.session = PatientSession(network)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _HttpStore) and other.asset == self.asset

    def _fetch(self, key: str, byte_range: ByteRequest | None) -> bytes | None:
        headers = {} if byte_range is None else {"Range": f"bytes={_range(byte_range)}"}
        response = request("GET", self.asset.below(key), self.session, headers)
        if response.status_code == 404:
            return None
        if response.status_code != (206 if headers else 200):
            raise ReadError(f"{self.asset.href}/{key} answered HTTP {response.status_code}", response.status_code)
        return response.content

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        content = await asyncio.to_thread(self._fetch, key, byte_range)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, byte_range) for key, byte_range in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._fetch, key, None) is not None

    async def set(self, key: str, value: Buffer) -> None:
        raise NotImplementedError

    async def delete(self, key: str) -> None:
        raise NotImplementedError

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError


def _range(wanted: ByteRequest) -> str:
    if isinstance(wanted, RangeByteRequest):
        return f"{wanted.start}-{wanted.end - 1}"
    return f"{wanted.offset}-" if isinstance(wanted, OffsetByteRequest) else f"-{wanted.suffix}"
