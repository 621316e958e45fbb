"""What an actor does for the maps."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from prestomap.models.heads.features import Features, series_features
from prestomap.models.modules import Precision
from prestomap.models.series import Series
from prestomap.models.student import Student, student_inputs
from prestomap.pipeline.cluster.actors import Hardware
from prestomap.pipeline.grid import Tile, Zone
from prestomap.pipeline.meteor.mapping import ChipMap
from prestomap.pipeline.stages.exact import Exact, Model
from prestomap.pipeline.stages.mask import MaskFiles
from prestomap.pipeline.stages.series import Place, Reader, Stack
from prestomap.pipeline.stores import products
from prestomap.pipeline.stores.records import Record
from prestomap.pipeline.stores.store import Arrays

Values = dict[str, NDArray[Any]]


class MapWork(NamedTuple):
    """A tile, and the record of each product that it lacks."""

    place: Place
    records: dict[str, Record]


class Read(NamedTuple):
    """A tile's (y, x) pixels to map, and their data if there are any and a product needs it."""

    mask: NDArray[np.bool_]
    stack: Stack | None


def read_tile(reader: Reader, masks: MaskFiles, work: MapWork) -> Read:
    mask = masks.pixels(work.place.patch)
    return Read(mask, reader.read(work.place, *work.place.patch.tile.pixels(mask)) if mask.any() else None)


class Mapper:
    """Loads the model once, then maps tile after tile."""

    def __init__(
        self,
        reader: Reader,
        store: Mapping[Zone, Arrays],
        made: Sequence[products.Product],
        model: Model | None,
        students: Mapping[str, Student],
        chip_maps: Sequence[ChipMap],
        precision: Precision,
        hardware: Hardware,
    ) -> None:
        # A chip's norm is summed thread by thread, and its rounding is not to depend on how many tiles there are.
        torch.set_num_threads(threads := 1 if chip_maps else hardware.threads)
        threadpool_limits(threads)
        self.device = "cuda" if hardware.gpu and torch.cuda.is_available() else "cpu"
        self.reader, self.store, self.students = reader, store, students
        self.chip_maps = {each.name: each.on(precision, self.device) for each in chip_maps}
        self.exact, self.products = Exact(model, self.device) if model else None, {each.name: each for each in made}

    def __call__(self, work: MapWork, read: Read) -> None:
        tile = work.place.patch.tile
        with ExitStack() as stack:
            for record in work.records.values():
                stack.enter_context(record.writing(self.reader.output)).update(
                    runtime=self.exact and self.exact.embed.runtime
                )
            for name, numbers in self._packed(tile, read, list(work.records)).items():
                self.store[tile.zone].write(name, tile, numbers)

    def _packed(self, tile: Tile, read: Read, wanted: list[str]) -> Values:
        layers = {layer.name: layer for name in wanted for layer in self.products[name].layers}
        packed = {
            name: layer.blank(*([len(layer.index)] if layer.index else []), read.mask.size)
            for name, layer in layers.items()
        }
        places = np.flatnonzero(read.mask)
        for part, series in read.stack.batches() if read.stack else ():
            months = self.reader.observed_months(series)
            if products.COVERAGE in wanted:
                packed[products.COVERAGE][places[part]] = months
            seen = months > 0
            for name, values in self._values(series if seen.all() else series[seen], wanted) if seen.any() else ():
                if name in layers:
                    packed[name][..., places[part][seen]] = layers[name].pack(values.T)
        for chip_map in (each for name, each in self.chip_maps.items() if name in wanted and len(places)):
            for name, values in chip_map.values(self.reader.cube[tile.zone], tile).items():
                packed[name][..., places] = layers[name].pack(values[..., read.mask])
        return {name: numbers.reshape(*numbers.shape[:-1], *read.mask.shape) for name, numbers in packed.items()}

    def _values(self, series: Series, wanted: list[str]) -> Iterator[tuple[str, NDArray[Any]]]:
        """Layers' names and their (pixel, ...) values."""
        if products.COVERAGE in wanted:
            colours = series.channels(("B04", "B03", "B02"))
            with np.errstate(invalid="ignore"):
                yield products.TRUE_COLOUR, np.nansum(colours, 1) / np.isfinite(colours).sum(1)
        if self.exact is None or not (
            names := [name for name in wanted if name in (*self.exact.model.heads, products.EMBEDDING)]
        ):
            return
        features = series_features(series)
        outputs, unsure = self._outputs(self.exact, series, features, names)
        for name, own in outputs.items():
            head = self.exact.model.heads.get(name)
            yield from (
                products.head_values(name, head, own, features) if head else products.embedding_values(own)
            ).items()
            yield f"{name}_model", ~unsure[name]

    def _outputs(
        self, exact: Exact, series: Series, features: Features, names: list[str]
    ) -> tuple[dict[str, Features], Values]:
        """Each product's outputs, and where they are the exact model's. No product's choice depends on another's."""
        outputs, unsure = {}, {name: np.ones(len(series), bool) for name in names}
        if fast := [name for name in names if name in self.students]:
            inputs = student_inputs(series, features)
            for name in fast:
                outputs[name], risk = self.students[name](inputs, exact.model.precision, self.device)
                unsure[name] = risk > self.students[name].threshold
        if (needed := np.logical_or.reduce(list(unsure.values()))).any():
            some = (series, features) if needed.all() else (series[needed], features[needed])
            for name, values in exact(*some, names).items():
                if name in outputs:
                    outputs[name][unsure[name]] = values[unsure[name][needed]]
                else:
                    outputs[name] = values
        return outputs, unsure
