"""What an actor does for the maps."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from prestomap.models.embed import Embedder, Precision
from prestomap.models.features import head_features
from prestomap.models.heads import Head
from prestomap.models.series import Series
from prestomap.models.weights import Weights
from prestomap.pipeline.cluster import Hardware
from prestomap.pipeline.grid import Patch
from prestomap.pipeline.stages.series import CubeReader
from prestomap.pipeline.stores import maps
from prestomap.pipeline.stores.output import Output
from prestomap.pipeline.stores.records import Record
from prestomap.pipeline.stores.store import Frame, write_tile


class MapWork(NamedTuple):
    """A tile, and the record of each product that it lacks."""

    patch: Patch
    frame: Frame
    records: dict[str, Record]


class Mapper:
    """Loads the model once, then maps tile after tile."""

    def __init__(
        self,
        hardware: Hardware,
        output: Output,
        reader: CubeReader,
        weights: Weights,
        precision: Precision,
        products: Sequence[maps.Product],
        heads: dict[str, Head],
    ) -> None:
        torch.set_num_threads(hardware.threads)
        threadpool_limits(hardware.threads)
        self.embed = Embedder(weights, precision, "cuda" if hardware.gpu and torch.cuda.is_available() else "cpu")
        self.output, self.reader, self.heads = output, reader, heads
        self.products = {product.name: product for product in products}

    def __call__(self, work: MapWork) -> None:
        with ExitStack() as stack:
            for record in work.records.values():
                stack.enter_context(record.writing(self.output)).update(
                    device=str(self.embed.device), dtype=str(self.embed.dtype)
                )
            for name, numbers in self.map_tile(work.patch, list(work.records)).items():
                write_tile(self.output.url(maps.MAPS), work.frame, work.patch.tile, name, numbers)

    def map_tile(self, patch: Patch, wanted: list[str]) -> dict[str, NDArray[Any]]:
        """The packed layers of the wanted products."""
        size = patch.tile.size
        layers = {layer.name: layer for name in wanted for layer in self.products[name].layers}
        packed = {
            name: layer.blank(*([len(layer.index)] if layer.index else []), size, size)
            for name, layer in layers.items()
        }
        rows, columns = patch.mask().nonzero()
        for part, series in self.reader.series(patch.tile, rows, columns):
            months = self.reader.observed_months(series)
            y, x, seen = rows[part], columns[part], months > 0
            if maps.COVERAGE in wanted:
                packed[maps.COVERAGE][y, x] = months
            for name, values in self._predict(series[seen], wanted):
                packed[name][..., y[seen], x[seen]] = layers[name].pack(values.T)
        return packed

    def _predict(self, series: Series, wanted: list[str]) -> Iterator[tuple[str, NDArray[Any]]]:
        """Each layer's name and its (pixel, ...) values."""
        if wanted == [maps.COVERAGE] or not len(series):
            return
        embeddings = self.embed(series)
        heads = {name: head for name, head in self.heads.items() if name in wanted}
        features = head_features(series, embeddings) if heads else embeddings
        results: dict[str, tuple[NDArray[Any], ...]] = (
            {maps.EMBEDDING: maps.quantise(embeddings)} if maps.EMBEDDING in wanted else {}
        )
        for name, head in heads.items():
            predicted = head.predict(features)
            codes = np.array(maps.class_codes(head.classes))
            results[name] = (codes[predicted.argmax(1)], predicted) if head.classes else (predicted,)
        for name, arrays in results.items():
            yield from zip((layer.name for layer in self.products[name].layers), arrays, strict=True)
