"""What a worker does for one tile: read its series, run each map that is due, and write that map's shards."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from prestomap.models.encoder import Precision
from prestomap.pipeline.cube.series import CubeReader, PackedSeries
from prestomap.pipeline.cube.strips import Outcome, all_made
from prestomap.pipeline.grid import ClippedTile, Tile
from prestomap.pipeline.mapping.patches import PredictedPatch
from prestomap.pipeline.mapping.review import Target
from prestomap.pipeline.methods.protocols import FittedMap, Memo, Pixels
from prestomap.pipeline.runtime.devices import device_of
from prestomap.pipeline.runtime.task import Batch, Hardware, ModelTask
from prestomap.pipeline.storage.arrays import Shard
from prestomap.pipeline.storage.layers import Product

# Pixels that are unpacked at a time. The rest of the tile stays in 16 bits.
_CPU_BATCH = 4096
_GPU_BATCH = 32_768


@dataclass(frozen=True)
class MapContext:
    """What all tiles share."""

    reader: CubeReader
    target: Target
    maps: Sequence[FittedMap]
    precision: Precision

    @property
    def products(self) -> Mapping[str, Product]:
        """By map, the layers that are stored of its predictions."""
        return self.target.provenances.predicted


class TileInputs(NamedTuple):
    """A tile's (y, x) pixels to map, and their data if there are any."""

    mask: NDArray[np.bool_]
    data: PackedSeries | None


class TileOutputs(NamedTuple):
    """Packed (..., y, x), by layer."""

    layers: dict[str, NDArray[Any]]
    began: float


class Mapper:
    """Loads the models once, then maps tile after tile."""

    def __init__(self, context: MapContext, hardware: Hardware) -> None:
        import torch

        # A chip's norm is summed thread by thread, and its rounding is not to depend on how many tiles there are.
        threads = 1 if any(fitted.halo for fitted in context.maps) else hardware.threads
        torch.set_num_threads(threads)
        threadpool_limits(threads)
        device = device_of(hardware.gpu)
        self._batch = _GPU_BATCH if hardware.gpu else _CPU_BATCH
        self._context = context
        self._maps = {fitted.product.name: fitted.on(context.precision, device) for fitted in context.maps}

    def map(self, tile: Tile, inputs: TileInputs, names: Collection[str]) -> dict[str, NDArray[Any]]:
        products = [self._context.products[name] for name in names]
        layers = [layer for product in products for layer in product.layers]
        packed = {layer.name: layer.blank(tile.size, tile.size) for layer in layers}
        for layer in layers:
            if layer.role == "coverage":  # A pixel that was never observed is told from one that was not mapped.
                packed[layer.name][inputs.mask] = 0
        for pixels in self._observed_batches(tile, inputs):
            rows, columns = tile.box.cells(pixels.east, pixels.north)
            for product in products:
                values = self._maps[product.name].predict(pixels)
                for layer in product.layers:
                    role = "probability" if layer.role == "unsmoothed" else layer.role
                    packed[layer.name][..., rows, columns] = layer.pack(values[role].T)
        return packed

    def _observed_batches(self, tile: Tile, inputs: TileInputs) -> Iterator[Pixels]:
        if inputs.data is None:
            return
        reader = self._context.reader
        east, north = tile.pixels(inputs.mask)
        tile_memo = Memo()
        for start in range(0, len(inputs.data), self._batch):
            part = slice(start, start + self._batch)
            series = inputs.data.series(part)
            is_observed = reader.observed_months(series) > 0
            if is_observed.any():
                pixels = Pixels(reader, tile, east[part], north[part], series, inputs.data.descending[part], tile_memo)
                yield pixels.only(is_observed)


@dataclass(frozen=True)
class MapTask(ModelTask):
    """Its results are the tile's products, by name."""

    clipped: ClippedTile

    def describe(self, result: str) -> str:
        return f"{self.clipped.tile} {result}"

    def tile(self, result: str) -> Tile:
        return self.clipped.tile

    def read(self, shared: MapContext, supplied: Sequence[Outcome]) -> TileInputs:
        mask = shared.target.provenances.mask.files.pixels(self.clipped)
        if not mask.any():
            return TileInputs(mask, None)
        east, north = self.clipped.tile.pixels(mask)
        reader = shared.reader
        if reader.zones:
            return TileInputs(mask, reader.read_built(self.clipped.tile, east, north))
        return TileInputs(mask, reader.of_made(reader.contents.tile(self.clipped), all_made(supplied), east, north))

    def compute(self, model: Mapper, inputs: TileInputs) -> TileOutputs:
        began = monotonic()
        return TileOutputs(model.map(self.clipped.tile, inputs, self.recorded.stale()), began)

    def write(self, shared: MapContext, outputs: TileOutputs) -> None:
        tile = self.clipped.tile
        products = [shared.products[name] for name in self.recorded.stale()]
        with self.recorded.writing([product.name for product in products], outputs.began) as writer:
            shared.target.zones[tile.zone].write_products(writer, products, Shard(tile.box), outputs.layers)


@dataclass(frozen=True)
class MapBatch(Batch[MapContext]):
    """Its pieces are the numbers of tiles in the `patch`."""

    patch: PredictedPatch

    def tasks(self, shared: MapContext) -> Iterator[MapTask]:
        patch = self.patch.part(self.pieces)
        arrays = shared.target.zones[patch.zone]
        for clipped, planned in zip(patch.block.clipped_tiles(), patch.plans(shared.target.provenances), strict=True):
            yield MapTask(clipped, results=planned.expected_in(arrays))
