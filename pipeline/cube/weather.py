"""The weather, which stays on its own coarse cells: a small file for each zone and month, and a copy in the cube."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from prestomap.models import tensor_file
from prestomap.pipeline import wording
from prestomap.pipeline.cube import keeping, weather_losses
from prestomap.pipeline.cube.keeping import KeptMonths
from prestomap.pipeline.cube.listing import Listing
from prestomap.pipeline.cube.scene_index import SceneIndex
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Zone
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.arrays import ZoneArrays, weather_file, weather_sharding
from prestomap.pipeline.storage.layers import Layer, Product
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import SOLE, File, Loss, LostFileError, Records, TaskResults
from prestomap.pipeline.storage.shards import DECODING_ERRORS, ShardReader
from prestomap.pipeline.storage.store import Store
from prestomap.stac.bands import WEATHER
from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.months import Month
from prestomap.stac.scene import Axes, Scene
from prestomap.stac.settings import Network
from prestomap.stac.sources import weather, weather_grid
from prestomap.stac.sources.weather import MonthlyWeather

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
class _SourceMonth:
    """One month of the source, for every zone. `data` is the fingerprint of its scenes alone."""

    month: Month
    scenes: Sequence[Scene]
    data: str
    origins: Sequence[str]
    cells: Mapping[Zone, Axes]

    def reduce(self, network: Network) -> MonthlyWeather:
        return weather.composite(self.scenes, self.month, list(self.cells.values()), network)

    def files(self, reduced: MonthlyWeather) -> dict[str, bytes]:
        files = {}
        for (zone, cells), fields in zip(self.cells.items(), reduced.areas, strict=True):
            axes = {axis: np.array(centres) for axis, centres in cells.model_dump().items()}
            files[names.weather(zone, self.month)] = tensor_file.pack("weather", {**fields, **axes}, {})
        return files

    def store(self, reduced: MonthlyWeather, results: TaskResults, is_tied_to_values: bool) -> None:
        """Where the same scenes can give other values later, what is made from the month is tied to its values."""
        files = self.files(reduced)
        with results.writing() as writer:
            for file, content in files.items():
                writer.write(file, content)
            details = writer.details()
            details.update(keeping.scene_details(self.scenes, self.origins))
            details.update(weather_losses.details(self.scenes, reduced))
            details.update(data=self.data, notes=reduced.notes, has_gaps=reduced.has_gaps)
            if is_tied_to_values:
                details["values"] = fingerprint([File.of(content) for content in files.values()])
                details["data"] = fingerprint(self.data, details["values"])

    def losses(self, reduced: MonthlyWeather, results: TaskResults) -> list[str]:
        """What the stored month has and `reduced` lacks, unless the job has asked for the change."""
        entry = results.record.entries.get(SOLE)
        if entry is None or keeping.is_asked_for(entry, results.wanted[SOLE]):
            return []
        if not weather_losses.is_read_alike(entry.details, self.scenes, self.origins):
            return []
        output = results.records.output
        try:
            stored_areas = [read_weather(output, zone, self.month, cells) for zone, cells in self.cells.items()]
        except LostFileError:
            return []
        return weather_losses.losses(entry.details, stored_areas, reduced)


@dataclass(frozen=True)
class _ReduceTask(Task[Network, list[str]]):
    """It returns what is gone, if the stored month is kept. `tied_to` is for the results that use the month."""

    source: _SourceMonth
    tied_to: str

    def describe(self, result: str) -> str:
        return f"The weather of {self.source.month}"

    def run(self, shared: Network) -> list[str]:
        results = self.recorded
        wanted = results.wanted[SOLE]
        try:
            reduced = self.source.reduce(shared)
        except ReadError as error:
            gone = keeping.keep_if_gone(results.record.entries.get(SOLE), wanted, [error])
            if not gone:
                raise
            results.records.write(results.key, results.record)
            return gone
        losses = self.source.losses(reduced, results)
        if losses:
            keeping.keep(results.record.entries[SOLE], wanted, losses)
            results.records.write(results.key, results.record)
            return losses
        may_fill = reduced.has_gaps and weather.has_remote_store(self.source.scenes)
        self.source.store(reduced, results, is_tied_to_values=may_fill)
        return []


@dataclass(frozen=True)
class _SecondLookTask(Task[Network, str | None]):
    """A `stored` month for which a remote store lacked something. It returns why it could not be read, if so."""

    source: _SourceMonth
    stored: TaskResults

    def describe(self, result: str) -> str:
        return f"The weather of {self.source.month}"

    def run(self, shared: Network) -> str | None:
        self.stored.reread()
        try:
            reduced = self.source.reduce(shared)
        except ReadError as error:
            return str(error)
        losses = self.source.losses(reduced, self.stored)
        if losses:
            return f"the store now lacks {wording.some(losses)}"
        files = {file: File.of(content) for file, content in self.source.files(reduced).items()}
        is_unchanged = files == self.stored.record.files and not self.stored.stale()
        if not (is_unchanged and reduced.has_gaps):
            self.source.store(reduced, self.stored, is_tied_to_values=True)
        return None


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
        return self._scenes.listings.of(source.kind, None) if source else None

    @cached_property
    def cells(self) -> dict[Zone, Axes]:
        """Those that each zone needs. A zone beyond the source's grid has none."""
        if self._listing is None or self._listing.saved.axes is None:
            return {}
        grid = self._run.grid
        around = {zone: weather_grid.around(self._listing.saved.axes, grid.parts[zone].bounds) for zone in grid.extents}
        covered = {zone: cells for zone, cells in around.items() if cells.latitude and cells.longitude}
        if not covered and self._scenes.main is None:
            raise SourceError(
                f"sources.weather: {self._listing.saved.origin} has no cell near the region. "
                "Use another, or `weather: null`."
            )
        return covered

    @cached_property
    def fingerprints(self) -> dict[Month, str]:
        """What results that use each month are tied to."""
        return {task.source.month: task.tied_to for task in self._tasks()}

    def reduce(self) -> None:
        """Every tile needs every month of it, so a failure here ends the stage."""
        if self._listing is None or not self.cells:
            return
        sensor = self._listing.source.sensor
        months = self._scenes.all_months
        step = Step("weather", len(months), "months", "cube", advice=f"Run the job again. {sensor.alternatives}")

        def note_gone(task: _ReduceTask, gone: list[str]) -> None:
            if gone:
                self._kept.note(sensor.name, task.source.month, gone, is_stale=True)

        self._look_again(self._listing)
        run_tasks(self._run, step, self._tasks(), self._run.job.network, collect=note_gone)
        vars(self).pop("fingerprints", None)
        for month in months:
            for entry in self._records.read(str(month)).entries.values():
                for note in entry.details["notes"]:
                    log.warning("weather: %s.", note)

    def _look_again(self, listing: Listing) -> None:
        """At the stored months that a remote store may have more of by now."""
        if self._run.only_checks:
            return
        tasks = []
        for month in self._scenes.all_months:
            source, results = self._expect(listing, month)
            entry = results.record.entries.get(SOLE)
            if entry is None or not weather.has_remote_store(source.scenes) or listing.gone_from(entry.details, month):
                continue
            has_gaps = entry.details.get("has_gaps", bool(entry.details["notes"]))
            is_current = not results.stale()
            if (is_current and has_gaps) or keeping.is_kept_for(entry, results.wanted[SOLE]):
                tasks.append(_SecondLookTask(source, results))

        def warn(task: _SecondLookTask, problem: str | None) -> None:
            if problem:
                log.warning("weather: %s could not be read again, and stays as it is: %s.", task.source.month, problem)

        if tasks:
            step = Step("weather with gaps", len(tasks), "months", quiet=True)
            run_tasks(self._run, step, tasks, self._run.job.network, collect=warn)

    def _expect(self, listing: Listing, month: Month) -> tuple[_SourceMonth, TaskResults]:
        """The month as the source has it now, and the result that it should give."""
        listed = listing.listed(listing.of_month(month))
        data = self._data(listing, listed, month)
        cells = fingerprint({zone.name: axes.model_dump() for zone, axes in self.cells.items()})
        wanted = Provenance.of({"its scenes or their files": data.fingerprint, _CELLS: cells})
        results = self._records.expect(str(month), Provenance(wanted.fingerprint, {**wanted.parts, **data.parts}))
        return _SourceMonth(month, listed, data.fingerprint, listing.origins, self.cells), results

    def _tasks(self) -> Iterator[_ReduceTask]:
        listing = self._listing
        if listing is None or not self.cells:
            return
        for month in self._scenes.all_months:
            source, results = self._expect(listing, month)
            wanted = results.wanted[SOLE]
            entry = results.record.entries.get(SOLE)
            tied_to = source.data
            if entry and self._kept.use_stored(entry, wanted, listing, month):
                tied_to = entry.details.get("data") or self._data(listing, listing.of_month(month), month).fingerprint
                if entry.provenance.parts and _CELLS in wanted.changed_since(entry.provenance):
                    # It lacks cells, so what is made from it must be made again if its scenes come back.
                    tied_to = fingerprint(tied_to, entry.provenance.parts[_CELLS])
                results.wanted = {SOLE: entry.provenance}
            yield _ReduceTask(source, tied_to, results=results)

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
                    wanted = Provenance.of(inputs, optional={"its values": entry.details.get("values")})
                    results = store.records.expect(_copy_key(zone, product.name, month), wanted)
                    tasks.append(_CopyTask(month, arrays, arrays.layout.weather, results=results))
        run_tasks(
            self._run, Step("weather in the cube", len(tasks), "months", quiet=True, work=Work.FILES), tasks, product
        )
