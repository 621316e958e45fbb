"""What Zarr needs of a store that is only read."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store
from zarr.buffer import default_buffer_prototype


class ReadOnlyStore(Store):
    """Every read goes through `get`, which a subclass writes.

    Zarr's `WrapperStore` cannot promise that: each release hands its new ways of reading straight to the wrapped store.
    """

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self) -> None:
        super().__init__(read_only=True)

    def __eq__(self, other: object) -> bool:
        return other is self

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, byte_range) for key, byte_range in key_ranges))

    async def get_ranges(self, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
        """Later releases of Zarr read a shard's chunks with this. It would hide an error of `get` in a group."""
        try:
            async for parts in super().get_ranges(*arguments, **options):  # type: ignore[misc]
                yield parts
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def exists(self, key: str) -> bool:
        return await self.get(key, default_buffer_prototype()) is not None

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
