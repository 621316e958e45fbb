"""One zone of a store, as workers read and write it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from prestomap.pipeline.errors import StaleError
from prestomap.pipeline.grid import Box, Tile, tiles_across_sheet
from prestomap.pipeline.storage.folder import ROOT, StoreFolder
from prestomap.pipeline.storage.layers import Layer, Product
from prestomap.pipeline.storage.layout import ArrayLayout
from prestomap.pipeline.storage.records import Loss, LostFileError, Records, Writer
from prestomap.pipeline.storage.shards import DECODING_ERRORS, Sharding, ShardReader, padded
from prestomap.stac.months import Month

WEATHER_GROUP = "weather"
STATIC = "static"


@dataclass(frozen=True)
class Shard:
    """A shard's place: its pixels at its level of the overviews, and in the cube its month."""

    box: Box
    month: Month | None = None
    level: int = 0


@dataclass(frozen=True)
class ZoneArrays:
    folder: StoreFolder
    records: Records
    layout: ArrayLayout

    def __reduce__(self) -> tuple[Any, ...]:
        """Each process opens its own arrays, and keeps them."""
        return ZoneArrays, (self.folder, self.records, self.layout)

    def path(self, layer: Layer, level: int = 0) -> str:
        return f"{self.layout.zone.name}/{level}/{layer.name}"

    def sharding(self, layer: Layer, level: int = 0) -> Sharding:
        layout = self.layout
        extra = (layout.months,) if layer.is_monthly else layer.extra_shape
        together = (1,) if layer.is_monthly else extra
        shard = layout.shard_side(level)
        chunk = layout.chunk_side(level)
        shape = (*extra, *layout.box(level).shape)
        return Sharding(shape, (*together, shard, shard), (*together, chunk, chunk), layout.index_first)

    def shards_in(self, box: Box, month: Month | None = None, level: int = 0) -> list[Shard]:
        """Those that a box overlaps."""
        whole = self.layout.box(level)
        side = self.layout.shard_side(level)
        inside = whole.overlap(box)
        if inside is None:
            return []
        west = inside.west - (inside.west - whole.west) % side
        north = inside.north + (whole.north - inside.north) % side
        return [Shard(square, month, level) for square in inside._replace(west=west, north=north).squares(side)]

    def file(self, layer: Layer, shard: Shard) -> str:
        whole = self.layout.box(shard.level)
        side = self.layout.shard_side(shard.level)
        indices = [(whole.north - shard.box.north) // side, (shard.box.west - whole.west) // side]
        if layer.extra_dim:
            indices.insert(0, self.layout.month_index(shard.month) if shard.month else 0)
        return "/".join([self.path(layer, shard.level), "c", *map(str, indices)])

    def shard_of(self, file: str) -> Shard:
        """The inverse of `file`."""
        _, level, _, _, *indices = file.split("/")
        whole = self.layout.box(int(level))
        side = self.layout.shard_side(int(level))
        west = whole.west + int(indices[-1]) * side
        north = whole.north - int(indices[-2]) * side
        month = self.layout.first + int(indices[0]) if self.layout.first and len(indices) == 3 else None
        return Shard(Box(west, north - side, west + side, north), month, int(level))

    def record_key(self, product: str, shard: Shard) -> str:
        """The cube has a record for each sensor, month and sheet. The maps have one for each place of a shard."""
        zone = self.layout.zone
        if self.layout.first is None:
            return f"{zone.name}/{shard.level}/{Tile.at(zone, shard.box, self.layout.shard_side(shard.level)).name}"
        size = self.layout.extent.size
        sheet = Tile.at(zone, shard.box, size * tiles_across_sheet(size))
        return f"{zone.name}/{product}/{shard.month or STATIC}/{sheet.name}"

    def write(self, writer: Writer, layer: Layer, shard: Shard, numbers: NDArray[Any], names: Collection[str]) -> None:
        """A whole shard of packed (..., y, x), which holds the results of these names. No other task touches it."""
        side = self.layout.shard_side(shard.level)
        whole = numbers if numbers.shape[-2:] == (side, side) else padded(layer, numbers, side)
        writer.write(self.file(layer, shard), self.sharding(layer, shard.level).encode(whole), names)

    def write_products(
        self, writer: Writer, products: Sequence[Product], shard: Shard, numbers: Mapping[str, NDArray[Any]]
    ) -> None:
        """One shard of each layer of some maps, whose results are named as their products."""
        layers = [(layer, product.name) for product in products for layer in product.layers]
        self.records.output.each(
            lambda pair: self.write(writer, pair[0], shard, numbers[pair[0].name], [pair[1]]), layers
        )

    def read(self, layer: Layer, box: Box, months: Sequence[Month] = (), level: int = 0) -> NDArray[Any]:
        """Packed (..., y, x), or (month, y, x) for a run of months. Beyond the arrays is the fill value."""
        inside = self.layout.box(level).overlap(box)
        if inside == box:
            return self._read_inside(layer, box, months, level)
        numbers = layer.blank(len(months), *box.shape) if layer.is_monthly else layer.blank(*box.shape)
        if inside:
            numbers[..., *box.window(inside)] = self._read_inside(layer, inside, months, level)
        return numbers

    def _read_inside(self, layer: Layer, box: Box, months: Sequence[Month], level: int) -> NDArray[Any]:
        try:
            return self._decode(layer, box, months, level)
        except DECODING_ERRORS:
            self._open_arrays.clear()  # A shard may have been replaced since its index was read.
        steps: Sequence[Month | None] = months if layer.is_monthly else [None]
        for month in steps:
            for shard in self.shards_in(box, month, level):
                try:
                    self._decode(layer, shard.box.overlap(box) or box, [month] if month else [], level)
                except DECODING_ERRORS:
                    raise self._lost(layer, shard, "is damaged") from None
        return self._decode(layer, box, months, level)

    def _decode(self, layer: Layer, box: Box, months: Sequence[Month], level: int) -> NDArray[Any]:
        path = self.path(layer, level)
        array = self._open_arrays.get(path)
        if array is None:
            reader = ShardReader(self.folder, path, partial(self._check_absent, layer))
            array = self.sharding(layer, level).open(layer.dtype, reader)
            self._open_arrays[path] = array
        window = self.layout.box(level).window(box)
        if layer.is_monthly:
            return np.asarray(
                array[self.layout.month_index(months[0]) : self.layout.month_index(months[-1]) + 1, *window]
            )
        return np.asarray(array[..., *window])

    @cached_property
    def _open_arrays(self) -> dict[str, "zarr.Array[Any]"]:
        return {}

    def _check_absent(self, layer: Layer, file: str) -> None:
        shard = self.shard_of(file)
        record = self.records.read(self.record_key(layer.product, shard))
        if file in record.files or any(file in cause for cause in record.problems.values()):
            raise self._lost(layer, shard, "is missing")
        # A version's records are deleted with it. On a disk, the folder itself notices that it is gone.
        if not record.entries and not self.folder.output.is_local and self.folder.size(ROOT) is None:
            raise StaleError(
                f"What was opened at {self.folder.url} has been replaced since, and is gone. Open it again."
            )

    def require_recorded(self, layer: Layer, tile: Tile, month: Month | None) -> None:
        """That the cube's record has a tile."""
        [shard] = self.shards_in(tile.box, month)
        key = self.record_key(layer.product, shard)
        if tile.name not in self.records.read(key).entries:
            raise self._lost(layer, shard, "has lost its record")

    def _lost(self, layer: Layer, shard: Shard, fault: str) -> LostFileError:
        records = Records(self.records.output, self.records.folder, self.folder.name)
        return LostFileError.of(Loss(records, self.record_key(layer.product, shard), self.file(layer, shard), fault))


def weather_file(layout: ArrayLayout, layer: Layer, month: Month) -> str:
    """The cube's weather is on cells of its own, with one shard for each month."""
    return f"{layout.zone.name}/{WEATHER_GROUP}/{layer.name}/c/{layout.month_index(month)}/0/0"


def weather_sharding(layout: ArrayLayout) -> Sharding:
    cells = (len(layout.weather.latitude), len(layout.weather.longitude)) if layout.weather else (0, 0)
    return Sharding((layout.months, *cells), (1, *cells), (1, *cells), layout.index_first)
