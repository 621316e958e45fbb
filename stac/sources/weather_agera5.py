"""AgERA5's monthly GeoTIFFs as scenes: one for each variable and month."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import rasterio

from prestomap.stac.access import first_byte, is_local
from prestomap.stac.errors import ReadError, SourceError, advice_if_refused
from prestomap.stac.item import asset_at
from prestomap.stac.months import Month
from prestomap.stac.network import PatientSession
from prestomap.stac.opening import with_dataset
from prestomap.stac.raster import Pixels
from prestomap.stac.scene import Asset, Axes, Scene
from prestomap.stac.settings import Network, WeatherSource
from prestomap.stac.sources import cf
from prestomap.stac.sources.weather_scenes import ScenesAndAxes, mapping_of, weather_scene

# Each file's name, and its numbers in hundredths of this unit.
_BANDS = {"temperature_2m": ("temperature-mean", "K"), "total_precipitation": ("precipitation-flux", "mm/month")}
_NODATA = 65535
# The producer stores any more rain as this number too.
_HIGHEST_NUMBER = 65534
_LAG_MONTHS = 2


def from_pattern(pattern: str, source: WeatherSource, months: Sequence[Month], network: Network) -> ScenesAndAxes:
    """A month whose file is not there is a month that the source lacks."""
    scenes = []
    overdue_refusals = []
    for month in months:
        for variable in _BANDS:
            asset = _asset(pattern, source, variable, month)
            status = _status(asset, network)
            if status in (200, 206):
                scenes.append(weather_scene(f"agera5-{month}", month, variable, asset, month.days, ""))
            elif status not in (403, 404):
                raise ReadError(f"{asset.href} answered HTTP {status}{advice_if_refused(status)}", status)
            elif status == 403 and Month.of(datetime.now(UTC)) - month > _LAG_MONTHS:
                overdue_refusals.append(asset)
    # A bucket that cannot be listed answers 403 for a file that it lacks. If it gives no file at all, it may be closed.
    if overdue_refusals and not scenes:
        raise ReadError(f"{overdue_refusals[0].href} answered HTTP 403{advice_if_refused(403)}", 403)
    if not scenes:
        return [], None
    (first_asset,) = scenes[0].assets.values()
    return scenes, with_dataset(first_asset, network, _raster_axes)


def count_clipped(rain: Pixels, scenes: Sequence[Scene]) -> int:
    """How many cells of a month's rain, in m/day, hold the highest number that its file can."""
    for scene in scenes:
        asset = scene.assets.get("total_precipitation")
        if asset and asset.variable is None:
            numbers = (rain - (asset.offset or 0)) / (asset.scale or 1)
            return int(np.count_nonzero(numbers.round() == _HIGHEST_NUMBER))
    return 0


def _asset(pattern: str, source: WeatherSource, variable: str, month: Month) -> Asset:
    band, units = _BANDS[variable]
    mapping = mapping_of(source, variable)
    scale, offset = cf.conversion(variable, mapping.units or units, month.days)
    return asset_at(
        pattern.replace("{month}", str(month)).replace("{band}", mapping.name or band),
        scale=(mapping.scale or 0.01) * scale,
        offset=(mapping.offset or 0) * scale + offset,
        nodata=_NODATA if mapping.nodata is None else mapping.nodata,
    )


def _status(asset: Asset, network: Network) -> int:
    """HTTP's, for a local file too."""
    if is_local(asset.href):
        return 200 if Path(asset.href).is_file() else 404
    with PatientSession(network) as session:
        return first_byte(asset, session).status_code


def _raster_axes(dataset: rasterio.DatasetReader) -> Axes:
    if not dataset.crs.is_geographic:
        raise SourceError(f"The weather files are in {dataset.crs}. They must be in longitude and latitude.")
    across, _, left, _, down, top = dataset.transform[:6]
    return Axes(
        latitude=tuple(top + down * (np.arange(dataset.height) + 0.5)),
        longitude=tuple(left + across * (np.arange(dataset.width) + 0.5)),
    )
