"""The weather, which stays on its own coarse cells: a small file for each zone and month, and a copy in the cube."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from prestomap.models import tensor_file
from prestomap.pipeline.cube import keeping
from prestomap.pipeline.cube.keeping import KeptMonths
from prestomap.pipeline.cube.scene_index import Listing, SceneIndex
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Zone
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.arrays import ZoneArrays, weather_file, weather_sharding
from prestomap.pipeline.storage.layers import Layer, Product
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import SOLE, Loss, LostFileError, Records
from prestomap.pipeline.storage.shards import DECODING_ERRORS, ShardReader
from prestomap.pipeline.storage.store import Store
from prestomap.stac.bands import WEATHER
from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.months import Month
from prestomap.stac.scene import Axes, Scene
from prestomap.stac.settings import Network
from prestomap.stac.sources import weather, weather_grid

log = logging.getLogger(__name__)

_SAME_CELL_DEGREES = 1e-3
# What a message calls the cells that a month is stored for.
_CELLS = "`region`"


def read_weather(output: Output, zone: Zone, month: Month, cells: Axes) -> tensor_file.Arrays:
    """(latitude, longitude) by variable. A month that was stored for fewer cells is NaN in the others."""
    records = Records(output, names.WEATHER_RECORDS)
    file = names.weather(zone, month)
    entry = records.read(str(month)).entries.get(SOLE)
    if entry and file not in entry.files:  # It was kept from before the region reached this zone.
        return {name: np.full((len(cells.latitude), len(cells.longitude)), np.nan, np.float32) for name in WEATHER}
    fields, _ = records.load(str(month), file, lambda content: tensor_file.unpack("weather", content, file))
    stored = {axis: fields.pop(axis) for axis in ("latitude", "longitude")}
    wanted = {axis: np.array(getattr(cells, axis)) for axis in stored}
    if all(np.array_equal(stored[axis], wanted[axis]) for axis in stored):
        return fields
    dataset = xr.Dataset({name: (tuple(stored), values) for name, values in fields.items()}, stored)
    regridded = dataset.reindex(wanted, method="nearest", tolerance=_SAME_CELL_DEGREES)
    return {name: regridded[name].to_numpy() for name in fields}


def weather_in_cube(arrays: ZoneArrays, layer: Layer, month: Month) -> NDArray[np.float32]:
    """(latitude, longitude), on the cells of the cube's layout."""
    layout = arrays.layout
    file = weather_file(layout, layer, month)
    key = _copy_key(layout.zone, layer.product, month)

    def check_absent(file: str) -> None:
        if file in arrays.records.read(key).files:
            raise LostFileError.of(Loss(arrays.records, key, file, "is missing"))

    array = weather_sharding(layout).open(
        layer.dtype, ShardReader(arrays.folder, file.partition("/c/")[0], check_absent)
    )
    try:
        return layer.unpack(np.asarray(array[layout.month_index(month)]))
    except DECODING_ERRORS:
        raise LostFileError.of(Loss(arrays.records, key, file, "is damaged")) from None


def _copy_key(zone: Zone, sensor: str, month: Month) -> str:
    return f"{zone.name}/{sensor}/{month}/all"


@dataclass(frozen=True)
class _ReduceTask(Task[Network, list[str]]):
    """One month, for every zone. `data` is the fingerprint of its scenes alone. It returns those that are gone."""

    month: Month
    scenes: Sequence[Scene]
    data: str
    origins: Sequence[str]
    cells: Mapping[Zone, Axes]

    def describe(self, result: str) -> str:
        return f"The weather of {self.month}"

    def run(self, shared: Network) -> list[str]:
        results = self.recorded
        try:
            reduced = weather.composite(self.scenes, self.month, list(self.cells.values()), shared)
        except ReadError as error:
            gone = keeping.keep_if_gone(results.record.entries.get(SOLE), results.wanted[SOLE], [error])
            if not gone:
                raise
            results.records.write(results.key, results.record)
            return gone
        with results.writing() as writer:
            for (zone, cells), fields in zip(self.cells.items(), reduced.areas, strict=True):
                axes = {axis: np.array(centres) for axis, centres in cells.model_dump().items()}
                writer.write(names.weather(zone, self.month), tensor_file.pack("weather", {**fields, **axes}, {}))
            writer.details().update(
                keeping.scene_details(self.scenes, self.origins), data=self.data, notes=reduced.notes
            )
        return []


@dataclass(frozen=True)
class _CopyTask(Task[Product, None]):
    month: Month
    arrays: ZoneArrays
    cells: Axes

    def describe(self, result: str) -> str:
        return f"The cube's weather of {self.month}"

    def run(self, shared: Product) -> None:
        layout = self.arrays.layout
        fields = read_weather(self.arrays.records.output, layout.zone, self.month, self.cells)
        with self.recorded.writing() as writer:
            for layer in shared.layers:
                shard = weather_sharding(layout).encode(layer.pack(fields[layer.name]))
                writer.write(weather_file(layout, layer, self.month), shard)


class Weather:
    """For a job without it, `cells` is empty and there is nothing to do."""

    def __init__(self, run: Run, scenes: SceneIndex, kept: KeptMonths) -> None:
        self._run = run
        self._scenes = scenes
        self._kept = kept
        self._records = Records(run.output, names.WEATHER_RECORDS)

    @cached_property
    def _listing(self) -> Listing | None:
        source = self._scenes.weather_source
        return self._scenes.listing(source.kind, None) if source else None

    @cached_property
    def cells(self) -> dict[Zone, Axes]:
        """Those that each zone needs. A zone beyond the source's grid has none."""
        if self._listing is None or self._listing.saved.axes is None:
            return {}
        grid = self._run.grid
        around = {zone: weather_grid.around(self._listing.saved.axes, grid.parts[zone].bounds) for zone in grid.extents}
        covered = {zone: cells for zone, cells in around.items() if cells.latitude and cells.longitude}
        if not covered:
            raise SourceError(
                f"sources.weather: {self._listing.saved.origin} has no cell near the region. "
                "Use another, or `weather: null`."
            )
        return covered

    @cached_property
    def fingerprints(self) -> dict[Month, str]:
        """What results that use each month are tied to."""
        return {task.month: task.data for task in self._tasks()}

    def reduce(self) -> None:
        """Every tile needs every month of it, so a failure here ends the stage."""
        if self._listing is None or not self.cells:
            return
        sensor = self._listing.source.sensor
        months = self._scenes.all_months
        step = Step("weather", len(months), "months", "cube", advice=f"Run the job again. {sensor.alternatives}")

        def note_gone(task: _ReduceTask, gone: list[str]) -> None:
            if gone:
                self._kept.note(sensor.name, task.month, gone, is_stale=True)

        run_tasks(self._run, step, self._tasks(), self._run.job.network, collect=note_gone)
        vars(self).pop("fingerprints", None)
        for month in months:
            for entry in self._records.read(str(month)).entries.values():
                for note in entry.details["notes"]:
                    log.warning("weather: %s.", note)

    def _tasks(self) -> Iterator[_ReduceTask]:
        listing = self._listing
        if listing is None or not self.cells:
            return
        cells = fingerprint({zone.name: axes.model_dump() for zone, axes in self.cells.items()})
        for month in self._scenes.all_months:
            scenes = listing.of_month(month)
            listed = listing.listed(scenes)
            data = self._data(listing, listed, month)
            wanted = Provenance.of({"its scenes or their files": data.fingerprint, _CELLS: cells})
            results = self._records.expect(str(month), Provenance(wanted.fingerprint, {**wanted.parts, **data.parts}))
            entry = results.record.entries.get(SOLE)
            tied_to = data.fingerprint
            if entry and self._kept.use_stored(entry, results.wanted[SOLE], listing, month):
                tied_to = entry.details.get("data") or self._data(listing, scenes, month).fingerprint
                if entry.provenance.parts and _CELLS in wanted.changed_since(entry.provenance):
                    # It lacks cells, so what is made from it must be made again if its scenes come back.
                    tied_to = fingerprint(tied_to, entry.provenance.parts[_CELLS])
                results.wanted = {SOLE: entry.provenance}
            yield _ReduceTask(month, listed, tied_to, listing.origins, self.cells, results=results)

    def _data(self, listing: Listing, scenes: Sequence[Scene], month: Month) -> Provenance:
        inputs = {"its scenes or their files": listing.fingerprints(scenes)}
        return Provenance.of(inputs, listing.source.sensor.version, self._run.redo.mark("cube", month))

    def copy_into(self, store: Store) -> None:
        """The period's months, and every other that the cube has had."""
        product = store.manifest.weather
        if product is None:
            return
        tasks = []
        for zone, arrays in store.zones.items():
            folder = f"{zone.name}/{product.name}"
            earlier = {Month.parse(key.split("/")[2]) for key in store.records.keys(folder)}
            for month in sorted({*earlier, *self._scenes.months}):
                entry = self._records.read(str(month)).entries.get(SOLE)
                if entry and arrays.layout.weather and names.weather(zone, month) in entry.files:
                    inputs = {"the weather": entry.provenance.fingerprint, "its cells": arrays.layout.weather}
                    results = store.records.expect(_copy_key(zone, product.name, month), Provenance.of(inputs))
                    tasks.append(_CopyTask(month, arrays, arrays.layout.weather, results=results))
        run_tasks(
            self._run, Step("weather in the cube", len(tasks), "months", quiet=True, is_light=True), tasks, product
        )
