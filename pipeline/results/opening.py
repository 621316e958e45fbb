"""`open_cube` and `open_maps`: a job's stores as lazy, georeferenced datasets."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from prestomap.pipeline.cube.weather import weather_in_cube
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Box, Grid, Zone
from prestomap.pipeline.job.layer_names import EMBEDDING
from prestomap.pipeline.job.load import JobLike, as_job
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.region import read_region
from prestomap.pipeline.results.published import published_store
from prestomap.pipeline.storage import datasets
from prestomap.pipeline.storage.arrays import ZoneArrays
from prestomap.pipeline.storage.layers import TIME, Layer
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.store import Store
from prestomap.pipeline.storage.versions import Versions
from prestomap.stac.months import Month
from prestomap.stac.sources.weather_grid import at_pixels


def open_cube(job: JobLike, zone: str | int | None = None) -> xr.Dataset:
    """The job's months and sources in physical units, cut to its region, with the weather at every pixel.

    `zone`, such as "utm31n" or 32631, picks one where the region spans several.
    """
    job = as_job(job)
    output = Output(job.locate(job.output), read_only=True)
    store = Versions(output, "cube").published()
    if store is None:
        raise JobError(f"There is no cube in {output.root}. Build it with `prestomap cube`.")
    arrays, box = _zone_and_box(job, store, zone)
    months = job.period.each_month
    absent = [month for month in months if month not in arrays.layout.time_axis]
    if absent:
        raise JobError(f"The cube in {output.root} has no {absent[0]}. Build it with `prestomap cube`.")
    layers = [layer for layer in store.layers.values() if layer.product in job.sources.active()]
    cube = datasets.dataset(arrays, layers, box, months)
    weather = store.manifest.weather
    if weather and weather.name in job.sources.active() and arrays.layout.weather:
        cube = cube.assign({layer.name: _weather(arrays, layer, box, months) for layer in weather.layers})
    return cube.assign_attrs(complete=store.manifest.complete)


def open_maps(job: JobLike, zone: str | int | None = None) -> xr.Dataset:
    """The job's published maps, cut to its region, with embeddings scaled. It keeps the version that it has opened.

    `zone`, such as "utm31n" or 32631, picks one where the region spans several.
    """
    job = as_job(job)
    store = published_store(job, Output(job.locate(job.output), read_only=True))
    arrays, box = _zone_and_box(job, store, zone)
    maps = datasets.dataset(arrays, store.layers.values(), box)
    scale = store.layer(EMBEDDING, "scale")
    if scale:
        maps[EMBEDDING] = (maps[EMBEDDING] * maps[scale.name]).assign_attrs(long_name="embedding")
        maps = maps.drop_vars(scale.name)
    return maps.assign_attrs(period=store.manifest.period, version=store.version, complete=store.manifest.complete)


def _zone_and_box(job: Job, store: Store, chosen: str | int | None) -> tuple[ZoneArrays, Box]:
    first = next(iter(store.zones.values())).layout
    grid = Grid(read_region(job), first.extent.size, first.zone.epsg if first.zone.sole else None, first.zone.metres)
    zones = [zone for zone in grid.parts if zone in store.zones]
    if not zones:
        raise JobError(f"{store.folder.url} holds nothing of the job's region. Run the job first.")
    spelling = str(chosen).lower().removeprefix("epsg:")
    matching = [zone for zone in zones if chosen is None or spelling in (zone.name, str(zone.epsg))]
    if len(matching) != 1:
        raise JobError(f"Choose with `zone=`. The region's zones are: {', '.join(zone.name for zone in zones)}.")
    [zone] = matching
    return store.zones[zone], _box_of_centres(zone, grid)


def _box_of_centres(zone: Zone, grid: Grid) -> Box:
    """Of the pixels whose centres are within the bounds of the region."""
    west, south, east, north = [edge / zone.metres - 0.5 for edge in zone.project(grid.parts[zone]).bounds]
    return Box(math.ceil(west), math.ceil(south), math.floor(east) + 1, math.floor(north) + 1)


def _weather(arrays: ZoneArrays, layer: Layer, box: Box, months: Sequence[Month]) -> xr.Variable:
    chunks = ((len(months),), *datasets.spatial_chunks(arrays, box))
    read = partial(_weather_block, arrays, layer, box, months)
    lazy = da.map_blocks(read, chunks=chunks, dtype=np.float32, meta=np.empty((0, 0, 0), np.float32))  # type: ignore[no-untyped-call]
    return xr.Variable([TIME, "y", "x"], lazy, dict(layer.attributes), {"grid_mapping": "spatial_ref"})


def _weather_block(
    arrays: ZoneArrays, layer: Layer, box: Box, months: Sequence[Month], block_info: Any = None
) -> NDArray[np.float32]:
    """(month, y, x). Each pixel has its own cell, or the nearest that has a value, as models are given it."""
    zone = arrays.layout.zone
    cells = arrays.layout.weather
    _, rows, columns = block_info[None]["array-location"]
    east, north = np.meshgrid(box.west + np.arange(*columns), box.north - 1 - np.arange(*rows))
    if cells is None:
        return np.full((len(months), *east.shape), np.nan, np.float32)
    lon, lat = zone.lonlat(east.ravel(), north.ravel())
    fields = np.stack([weather_in_cube(arrays, layer, month) for month in months])
    return at_pixels(fields, cells, np.column_stack([lat, lon])).T.reshape(len(months), *east.shape)
