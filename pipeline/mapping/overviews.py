"""Overviews: level after level, each half as fine as the one before."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.grid import Box
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.arrays import Shard, ZoneArrays
from prestomap.pipeline.storage.layers import Layer, Product
from prestomap.pipeline.storage.layout import ArrayLayout


def with_overviews(product: Product) -> Product:
    """With only those of its layers that have any."""
    return replace(product, layers=tuple(layer for layer in product.layers if layer.overview))


def box_below(layout: ArrayLayout, shard: Shard, level: int) -> Box:
    """The pixels of a finer level that an overview's shard covers."""
    corner = layout.box(level)
    factor = 2 ** (shard.level - level)
    west, south, east, north = [edge * factor for edge in shard.box]
    return Box(corner.west + west, corner.north + south, corner.west + east, corner.north + north)


@dataclass(frozen=True)
class OverviewTask(Task[object, None]):
    arrays: ZoneArrays
    shard: Shard
    products: Mapping[str, Product]

    def describe(self, result: str) -> str:
        return f"The overview {self.recorded.key} of {result}"

    def run(self, shared: object) -> None:
        arrays = self.arrays
        finer = self.shard.level - 1
        box = box_below(arrays.layout, self.shard, finer)
        box = arrays.layout.box(finer).overlap(box) or box
        products = [with_overviews(self.products[name]) for name in self.recorded.stale()]
        halves = {}
        for layer in (layer for product in products for layer in product.layers):
            numbers = arrays.read(layer, box, level=finer)
            halves[layer.name] = (
                np.stack([halve(plane, layer) for plane in numbers]) if layer.extra_dim else halve(numbers, layer)
            )
        with self.recorded.writing([product.name for product in products]) as writer:
            arrays.write_products(writer, products, self.shard, halves)


def halve(numbers: NDArray[Any], layer: Layer) -> NDArray[Any]:
    """The mean or the commonest of the known values in each square of four. At a draw the first wins."""
    even = np.pad(numbers, [(0, size % 2) for size in numbers.shape], constant_values=layer.fill)
    four = np.stack([even[row::2, column::2] for row in (0, 1) for column in (0, 1)])
    is_known = np.isfinite(four) & (four != layer.fill)
    if layer.overview == "mode":
        votes = (four[:, None] == four).sum(1, dtype=np.uint8) * is_known
        return np.asarray(np.take_along_axis(four, votes.argmax(0)[None], axis=0)[0])
    with np.errstate(invalid="ignore"):
        mean = np.where(is_known, four, 0).sum(0, dtype=np.float32) / is_known.sum(0, dtype=np.uint8)
    return layer.pack(mean * (layer.scale or 1))
