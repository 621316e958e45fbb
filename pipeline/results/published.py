"""One version of a job's maps, as the report, `assess` and `export` read it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models import tensor_file
from prestomap.models.card import ModelCard, read_card
from prestomap.models.errors import ModelError
from prestomap.pipeline.errors import JobError, StaleError
from prestomap.pipeline.grid import Box, Grid, Index, Tile, Zone, locate, tiles_across_sheet
from prestomap.pipeline.job.layer_names import Role
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.storage.label_places import read_places
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.layout import OVERVIEW_SHARD
from prestomap.pipeline.storage.names import label_places
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.store import Store
from prestomap.pipeline.storage.versions import Versions

_WINDOW_PIXELS = 1024

# Turns (band, point) values into what is wanted of each point.
Summary = Callable[[NDArray[np.float32]], NDArray[Any]]


@dataclass(frozen=True)
class PublishedMaps:
    """The run's grid must be that of the store."""

    run: Run
    store: Store

    @property
    def job(self) -> Job:
        return self.run.job

    @property
    def output(self) -> Output:
        return self.run.output

    @property
    def grid(self) -> Grid:
        return self.run.grid

    @property
    def period(self) -> str:
        return self.store.manifest.period

    @property
    def names(self) -> list[str]:
        return self.store.manifest.maps

    def version(self, name: str) -> str:
        """Of one map. What is estimated or exported of it belongs to this."""
        return self.store.manifest.entries[name].version

    def choose(self, name: str | None) -> str:
        if not self.names:
            raise JobError("The job made only embeddings, and no map. Add one under `maps`, and run it.")
        if name not in self.names and (name or len(self.names) != 1):
            raise JobError(f"Choose with --map. The finished maps are: {', '.join(self.names)}.")
        return name or self.names[0]

    def layer(self, name: str, role: Role = "value") -> Layer:
        layer = self.store.layer(name, role)
        if layer is None:
            raise JobError(f"The map {name} has no layer for its {role}.")
        return layer

    def model_file(self, name: str) -> bytes:
        """That of the head or adapted network that made a map."""
        model = self.store.manifest.entries[name].model
        content = self.output.read(model.file) if model and model.file else None
        try:
            if model and content and read_card(content, name).fingerprint == model.fingerprint:
                return content
        except ModelError:
            pass
        raise JobError(f"The model that made the map {name} is lost, or has been replaced. Run the job again.")

    def card(self, name: str) -> ModelCard:
        return self._models(name)[0]

    def places(self, name: str) -> tensor_file.Arrays:
        """What is kept apart from a map's model: see `write_places`. Nothing, if another job fitted it."""
        places = self._models(name)[1]
        spec = self.job.maps.get(name)
        if not (places or self.store.manifest.entries[name].is_borrowed or (spec and spec.fitted)):
            # Without them, pixels that taught the model would count towards its accuracy.
            file = self.output.url(label_places(self.card(name).fingerprint))
            raise JobError(f"{file}, which has the places of the labels of {name}, is lost. Run the job with --verify.")
        return places

    @cached_property
    def _models(self) -> Callable[[str], tuple[ModelCard, tensor_file.Arrays]]:
        @cache
        def read(name: str) -> tuple[ModelCard, tensor_file.Arrays]:
            content = self.model_file(name)
            card = read_card(content, name)
            return card, read_places(self.output, card.fingerprint, content)

        return read

    @cached_property
    def windows(self) -> list[Tile]:
        """Fixed squares of whole tiles, of about a million pixels, that cover the region."""
        across = tiles_across_sheet(self.grid.size, _WINDOW_PIXELS)
        windows = set()
        for block in self.grid.blocks:
            if block.extent.zone in self.store.zones:
                for column, row in np.unique(block.tiles[:, :2] // across, axis=0).tolist():
                    windows.add(Tile(block.extent.zone, column, row, across * self.grid.size))
        return sorted(windows)

    def check_unchanged(self) -> None:
        """After reading. Only in an object store can a run change a version, where it replaces single tiles."""
        versions = Versions(self.output, "maps")
        version = versions.all.get(self.store.version)
        now = versions.open(version) if version else None
        if now is None:
            return
        entries = self.store.manifest.entries
        is_same = all(now.manifest.entries.get(name, entry).version == entry.version for name, entry in entries.items())
        if not (now.manifest.complete and is_same) and not self.output.is_local:
            raise StaleError("A run changed the maps while they were read. Once it has ended, try again.")


def published_store(job: Job, output: Output) -> Store:
    """The maps of the job's period; or if that moves with the date, the last that were finished."""
    store = Versions(output, "maps").published(None if job.period.last else str(job.period))
    if store is None:
        raise JobError(f"There are no maps of {job.period} in {output.root}. Run their job to the end first.")
    return store


def read_window(store: Store, layer: Layer, zone: Zone, box: Box, packed: bool = False) -> NDArray[Any]:
    """(..., y, x), through the dataset that `open_maps` gives."""
    from prestomap.pipeline.storage import datasets  # dask is slow to import, and the driver seldom needs it.

    return datasets.read(store.zones[zone], layer, box, packed)


def values_at(
    store: Store, layer: Layer, lon: NDArray[Any], lat: NDArray[Any], level: int = 0, summary: Summary | None = None
) -> NDArray[np.float32]:
    """(..., point): the pixel under each point, at a level of the overviews, or NaN where there is none.

    The store is read a shard at a time.
    """
    epsg, east, north = _pixels_under(list(store.zones), lon, lat)
    values = np.full((*(() if summary else layer.extra_shape), len(lon)), np.nan, np.float32)
    for zone, arrays in store.zones.items():
        layout = arrays.layout
        zone_level = min(level, layout.overview_levels[-1])
        whole = layout.box(zone_level)
        points = np.flatnonzero((epsg == zone.epsg) & layout.box().holds(east, north))
        rows, columns = np.array(layout.box().cells(east[points], north[points])) >> zone_level
        shards = (rows // OVERVIEW_SHARD << 32) + columns // OVERVIEW_SHARD
        for in_shard in pd.Series(shards).groupby(shards).indices.values():
            level_east = whole.west + columns[in_shard]
            level_north = whole.north - 1 - rows[in_shard]
            box = Box.around(level_east, level_north)
            picked = layer.unpack(box.pick(arrays.read(layer, box, level=zone_level), level_east, level_north))
            values[..., points[in_shard]] = summary(picked) if summary else picked
    return values


def _pixels_under(zones: list[Zone], lon: NDArray[Any], lat: NDArray[Any]) -> tuple[Index, Index, Index]:
    """At a zone's edge a point can lie in a pixel whose centre is the next zone's. It takes the next pixel inward."""
    sole = zones[0].epsg if zones[0].sole else None
    epsg, east, north = locate(lon, lat, sole, zones[0].metres)
    if sole:
        return epsg, east, north
    pixel_degrees = zones[0].metres * 1e-5 / np.cos(np.radians(lat))
    is_near_edge = abs((lon + 3) % 6 - 3) < pixel_degrees
    for zone in zones:
        near = np.flatnonzero((epsg == zone.epsg) & is_near_edge)
        beyond = near[Zone.epsg_at(*zone.lonlat(east[near], north[near])) != zone.epsg]
        east[beyond] += np.where(lon[beyond] % 6 < 3, 1, -1)
    return epsg, east, north
