"""Smoothed classes, from the probabilities of a tile and its neighbours."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.job.layer_names import layer_name
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.arrays import Shard, ZoneArrays
from prestomap.pipeline.storage.layers import Product
from prestomap.pipeline.storage.products import class_values

_DEVIATIONS = 3


class Smoothing(NamedTuple):
    """A map in two products: `raw` is predicted, and `smoothed` is made from it by a Gaussian of so many `pixels`."""

    raw: Product
    smoothed: Product
    pixels: float

    @classmethod
    def of(cls, product: Product, metres: float, resolution: int) -> "Smoothing":
        value, probability, *others = product.layers
        unsmoothed = replace(probability, name=layer_name(product.name, "unsmoothed"), role="unsmoothed", overview=None)
        raw = Product(product.name, f"{product.recipe}-raw", (unsmoothed, *others))
        smoothed = Product(f"{product.name}~smoothed", f"{raw.recipe}-{metres:g}", (value, probability))
        return cls(raw, smoothed, metres / resolution)

    @property
    def halo(self) -> int:
        return math.ceil(_DEVIATIONS * self.pixels)


@dataclass(frozen=True)
class SmoothTask(Task[object, None]):
    """`smoothings` is by the name of the smoothed product."""

    arrays: ZoneArrays
    shard: Shard
    smoothings: Mapping[str, Smoothing]

    def describe(self, result: str) -> str:
        return f"Smoothing {self.recorded.key}"

    def run(self, shared: object) -> None:
        smoothings = [self.smoothings[name] for name in self.recorded.stale()]
        layers = {name: numbers for smoothing in smoothings for name, numbers in self._packed(smoothing).items()}
        products = [smoothing.smoothed for smoothing in smoothings]
        with self.recorded.writing([product.name for product in products]) as writer:
            self.arrays.write_products(writer, products, self.shard, layers)

    def _packed(self, smoothing: Smoothing) -> dict[str, NDArray[Any]]:
        """A Gaussian mean over the pixels that have a prediction. Those without one get none."""
        from scipy.ndimage import gaussian_filter

        halo = smoothing.halo
        unsmoothed = smoothing.raw.layers[0]
        raw = unsmoothed.unpack(self.arrays.read(unsmoothed, self.shard.box.padded(halo)))
        weights = np.isfinite(raw[:1])
        weighted = np.nan_to_num(np.vstack([raw, weights]))
        blurred = gaussian_filter(weighted, smoothing.pixels, mode="constant", radius=halo, axes=(1, 2))
        blurred = blurred[:, halo:-halo, halo:-halo]
        is_predicted = weights[0, halo:-halo, halo:-halo]
        value, probability = smoothing.smoothed.layers
        values = class_values(value, probability, (blurred[:-1, is_predicted] / blurred[-1, is_predicted]).T)
        packed = {}
        for layer in smoothing.smoothed.layers:
            packed[layer.name] = layer.blank(*is_predicted.shape)
            packed[layer.name][..., is_predicted] = layer.pack(values[layer.role].T)
        return packed
