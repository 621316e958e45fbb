"""Weather sources as scenes: one for each store, variable and month, with its conversion to K or m/day."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
import xarray as xr
from numpy.typing import NDArray

from prestomap.stac.access import first_byte, is_local
from prestomap.stac.bands import WEATHER
from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.footprint import WORLD
from prestomap.stac.item import Item, asset_at
from prestomap.stac.months import Month
from prestomap.stac.network import PatientSession
from prestomap.stac.opening import with_dataset
from prestomap.stac.remote_zarr import open_zarr
from prestomap.stac.scene import Asset, Axes, Scene
from prestomap.stac.settings import AssetMap, Network, WeatherSource
from prestomap.stac.sources import cf

ScenesAndAxes = tuple[list[Scene], Axes | None]

# AgERA5's files: each one's name, and its numbers in hundredths of this unit.
_AGERA5 = {"temperature_2m": ("temperature-mean", "K"), "total_precipitation": ("precipitation-flux", "mm/month")}
_AGERA5_NODATA = 65535
_AGERA5_LAG_MONTHS = 2


class WeatherStore(NamedTuple):
    """A Zarr store, the id that its scenes take, and the variables to look for in it."""

    scene_id: str
    asset: Asset
    variables: tuple[str, ...]


def stores_of(items: Sequence[Item], source: WeatherSource) -> list[WeatherStore]:
    """Each Zarr asset that may hold weather."""
    stores = []
    for item in items:
        variables_by_key: dict[str, tuple[str, ...]] = {}
        for variable in WEATHER:
            key = item.find([_mapping(source, variable).name or "", *cf.NAMES[variable]])
            if key:
                variables_by_key[key] = (*variables_by_key.get(key, ()), variable)
        # Where keys name the variables, the other assets are other things, such as the hourly maximum temperature.
        if not variables_by_key:
            for key, entry in item.assets.items():
                if "zarr" in f"{entry.get('type')} {entry['href']}":
                    variables_by_key[key] = WEATHER
        for key, variables in variables_by_key.items():
            stores.append(WeatherStore(item.id, asset_at(item.href(key)), variables))
    return stores


def from_zarr(
    stores: Sequence[WeatherStore], source: WeatherSource, months: Sequence[Month], network: Network
) -> ScenesAndAxes:
    scenes: list[Scene] = []
    axes = None
    present = set()
    for store in stores:
        dataset = open_zarr(store.asset, network)
        for variable in store.variables:
            mapping = _mapping(source, variable)
            array_name = mapping.variable or cf.find_variable(dataset, variable)
            if array_name not in dataset.data_vars:
                continue
            array = cf.standard_axes(dataset[array_name])
            present.add(variable)
            axes = axes or Axes(latitude=tuple(array.latitude.values), longitude=tuple(array.longitude.values))
            asset = store.asset.model_copy(update={"variable": array_name, "nodata": mapping.nodata})
            times = _written_times(array, dataset)
            scenes += _monthly_scenes(store.scene_id, asset, variable, mapping, array, times, months)
    absent = [variable for variable in WEATHER if variable not in present]
    if stores and absent:
        raise SourceError(
            f"{stores[0].asset.href} has no {absent[0]}. "
            f"Name its array with `assets: {{{absent[0]}: {{variable: NAME}}}}`."
        )
    return scenes, axes


def from_pattern(pattern: str, source: WeatherSource, months: Sequence[Month], network: Network) -> ScenesAndAxes:
    """Monthly AgERA5 GeoTIFFs. A month whose file is not there is a month that the source lacks."""
    scenes = []
    for month in months:
        for variable, (band, units) in _AGERA5.items():
            mapping = _mapping(source, variable)
            scale, offset = cf.conversion(variable, mapping.units or units, month.days)
            asset = asset_at(
                pattern.replace("{month}", str(month)).replace("{band}", mapping.name or band),
                scale=(mapping.scale or 0.01) * scale,
                offset=(mapping.offset or 0) * scale + offset,
                nodata=_AGERA5_NODATA if mapping.nodata is None else mapping.nodata,
            )
            if _exists(asset, month, network):
                scenes.append(_scene(f"agera5-{month}", month, variable, asset, month.days, ""))
    if not scenes:
        return [], None
    (first_asset,) = scenes[0].assets.values()
    return scenes, with_dataset(first_asset, network, _raster_axes)


def _mapping(source: WeatherSource, variable: str) -> AssetMap:
    return source.mapping(variable) or AssetMap()


def _scene(scene_id: str, month: Month, variable: str, asset: Asset, step_days: float, revision: str) -> Scene:
    return Scene(
        id=scene_id,
        time=month.start,
        outline=WORLD.wkt,
        assets={variable: asset},
        step_days=step_days,
        revision=revision,
    )


def _written_times(array: xr.DataArray, dataset: xr.Dataset) -> NDArray[np.datetime64]:
    """The time stamps that hold data. ARCO-ERA5's axis runs far beyond them, and attributes say where they end."""
    times: NDArray[np.datetime64] = array.time.values
    stop = dataset.attrs.get("valid_time_stop_era5t") or dataset.attrs.get("valid_time_stop")
    if stop:
        times = times[times < np.datetime64(stop, "D") + 1]
    start = dataset.attrs.get("valid_time_start")
    if start:
        times = times[times >= np.datetime64(start, "D")]
    return times


def _monthly_scenes(
    scene_id: str,
    asset: Asset,
    variable: str,
    mapping: AssetMap,
    array: xr.DataArray,
    times: NDArray[np.datetime64],
    months: Sequence[Month],
) -> Iterator[Scene]:
    intervals = np.diff(np.unique(array.time.values)) / np.timedelta64(1, "D")
    if len(intervals) == 0:
        raise SourceError(f"{asset.href} has a single time, so its interval is unknown. Use an hourly or daily store.")
    interval = float(np.median(intervals))
    month_of_time = times.astype("datetime64[M]")
    for month in months:
        count = np.count_nonzero(month_of_time == np.datetime64(str(month)))
        if count:
            step_days = month.days if interval >= 28 else interval
            scale, offset = cf.conversion(variable, mapping.units or array.attrs.get("units"), step_days)
            scaling = {"scale": (mapping.scale or 1) * scale, "offset": (mapping.offset or 0) * scale + offset}
            yield _scene(scene_id, month, variable, asset.model_copy(update=scaling), step_days, f"{count} steps")


def _exists(asset: Asset, month: Month, network: Network) -> bool:
    if is_local(asset.href):
        return Path(asset.href).is_file()
    with PatientSession(network) as session:
        status = first_byte(asset, session).status_code
    # A bucket that cannot be listed answers 403 for a file that it lacks. That is believed only of recent months.
    if status == 404 or (status == 403 and Month.of(datetime.now(UTC)) - month <= _AGERA5_LAG_MONTHS):
        return False
    if status not in (200, 206):
        raise ReadError(f"{asset.href} answered HTTP {status}", status)
    return True


def _raster_axes(dataset: rasterio.DatasetReader) -> Axes:
    if not dataset.crs.is_geographic:
        raise SourceError(f"The weather files are in {dataset.crs}. They must be in longitude and latitude.")
    across, _, left, _, down, top = dataset.transform[:6]
    return Axes(
        latitude=tuple(top + down * (np.arange(dataset.height) + 0.5)),
        longitude=tuple(left + across * (np.arange(dataset.width) + 0.5)),
    )
