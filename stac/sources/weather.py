"""Monthly mean temperature in K and precipitation in m/day, on the source's own grid."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import cast

import numpy as np
from numpy.typing import NDArray

from prestomap.stac.access import is_local
from prestomap.stac.bands import WEATHER
from prestomap.stac.errors import SourceError
from prestomap.stac.item import Item, asset_at
from prestomap.stac.months import Month
from prestomap.stac.providers import DEFAULT, ERA5_PDS_LAST_MONTH
from prestomap.stac.raster import PixelGrid, Pixels, read_nearest, transformer
from prestomap.stac.remote_zarr import Chunks
from prestomap.stac.scene import Axes, Inventory, Scene
from prestomap.stac.search import EXCLUDED, Listing, Search
from prestomap.stac.sensor import CompositeRequest, Sensor, ValidRange, Variable
from prestomap.stac.settings import Network, WeatherSource
from prestomap.stac.sources import guards, weather_agera5, weather_scenes
from prestomap.stac.sources.passes import naming
from prestomap.stac.sources.weather_grid import around, near, nearest_index
from prestomap.stac.sources.weather_steps import Steps, read_steps

# A cell with less of the month than this is masked.
LEAST_COVERAGE = 0.8
_REMEDY = "Give its true `units` under `assets`."


class WeatherSensor(Sensor):
    name = "weather"
    title = "weather"
    credit = "ERA5 and AgERA5 are by the Copernicus Climate Change Service."
    variables = (
        Variable(
            "temperature_2m",
            "float32",
            attributes={"standard_name": "air_temperature", "units": "K"},
            valid_range=ValidRange(170.0, 340.0, "K", _REMEDY),
        ),
        Variable(
            "total_precipitation",
            "float32",
            attributes={"standard_name": "lwe_precipitation_rate", "units": "m day-1"},
            valid_range=ValidRange(-0.001, 0.15, "m/day", _REMEDY),
        ),
    )
    has_own_grid = True

    for_holes = "Heads learn without it. `weather: agera5` and `weather: arco-era5` reach almost to the present."

    @property
    def alternatives(self) -> str:
        return (
            f"The alternatives are `weather: planetary-computer` (until {ERA5_PDS_LAST_MONTH}), `weather: agera5`, "
            "`weather: arco-era5`, `weather: {zarr: PATH}`, and `weather: null` to do without."
        )

    def default_provider(self, last_month: Month) -> str:
        return "agera5" if last_month > ERA5_PDS_LAST_MONTH else DEFAULT

    def time_span(self, item: Item) -> tuple[datetime, datetime]:
        return item.span

    def find(self, search: Search) -> Inventory:
        source = cast(WeatherSource, search.source)
        form, location = _form_and_location(source, search)
        if form == "catalog":
            return _find_in_catalog(source, search)
        if form == "pattern":
            scenes, axes = weather_agera5.from_pattern(location, source, search.months, search.network)
        else:
            store = weather_scenes.WeatherStore("zarr", asset_at(location), WEATHER)
            scenes, axes = weather_scenes.from_zarr([store], search)
        left_out = {scene.id: EXCLUDED for scene in scenes if scene.id in source.exclude}
        scenes = [scene for scene in scenes if scene.id not in left_out]
        return search.inventory(Listing(location), scenes, left_out, axes)

    def composite(self, request: CompositeRequest) -> dict[str, Pixels]:
        """The request's grid must be cells of the source, in longitude and latitude."""
        cells = Axes(latitude=tuple(request.grid.y), longitude=tuple(request.grid.x))
        return composite(request.scenes, cast(Month, request.month), [cells], request.network).areas[0]

    def probe_request(self, request: CompositeRequest, inventory: Inventory) -> CompositeRequest:
        """The whole month, on the cells round the request's corner."""
        lon, lat = transformer(request.grid.epsg, 4326).transform(request.grid.x[0], request.grid.y[0])
        cells = around(cast(Axes, inventory.axes), (lon, lat, lon, lat))
        if not (cells.latitude and cells.longitude):
            raise SourceError(f"{inventory.origin} has no cell near the region")
        grid = PixelGrid(4326, np.array(cells.longitude), np.array(cells.latitude))
        return replace(request, scenes=self.scenes_for(inventory.scenes, request.month), grid=grid)


SENSOR = WeatherSensor()


def _form_and_location(source: WeatherSource, search: Search) -> tuple[str, str]:
    if source.pattern:
        return "pattern", source.pattern
    if source.zarr:
        return "zarr", source.zarr
    return search.provider.form, search.provider.url


def _find_in_catalog(source: WeatherSource, search: Search) -> Inventory:
    listing = search.list_items()
    left_out = {item.id: EXCLUDED for item in listing.items if item.id in source.exclude}
    stores = weather_scenes.stores_of([item for item in listing.items if item.id not in left_out], source)
    if listing.items and not (stores or left_out or listing.unreadable):
        raise SourceError(f"The items of {listing.origin} have no Zarr asset.")
    scenes, axes = weather_scenes.from_zarr(stores, search)
    return search.inventory(listing, scenes, left_out, axes)


@dataclass(frozen=True)
class MonthlyWeather:
    """Each variable as (latitude, longitude) for each area that was asked for, and what was missing from the month.

    Attributes:
        days: By variable, the most days that any cell has.
        chunks: By the id of a Zarr scene, those that were read.
    """

    areas: list[dict[str, Pixels]]
    notes: list[str]
    days: dict[str, float]
    chunks: dict[str, Chunks]

    @property
    def has_gaps(self) -> bool:
        return bool(self.notes) or any(chunks.absent for chunks in self.chunks.values())


def has_remote_store(scenes: Sequence[Scene]) -> bool:
    """A remote Zarr store has no stamp, so only reading it again shows whether a gap has been filled."""
    return any(asset.variable and not is_local(asset.href) for scene in scenes for asset in scene.assets.values())


def composite(scenes: Sequence[Scene], month: Month, areas: Sequence[Axes], network: Network) -> MonthlyWeather:
    """Reduce a month for several areas, reading the source once for all of them."""
    latitudes = [np.array(area.latitude) for area in areas]
    longitudes = [near(np.array(area.longitude), 0).round(5) for area in areas]
    grid = PixelGrid(4326, np.unique(np.concatenate(longitudes)), np.unique(np.concatenate(latitudes)))

    fields = {}
    notes = []
    most_days = {}
    chunks = {scene.id: Chunks() for scene in scenes}
    for variable in WEATHER:
        variable_scenes = [scene for scene in scenes if variable in scene.assets]
        total, days = _sum_over_days(variable_scenes, variable, grid, network, chunks)
        most_days[variable] = float(days.max())
        enough = days >= LEAST_COVERAGE * month.days
        fields[variable] = np.where(enough, total / np.where(enough, days, 1), np.nan).astype(np.float32)
        guards.check_ranges(SENSOR, {variable: fields[variable]}, variable_scenes, fewest=1)
        if enough.any():
            fewest_days = days[enough].min()
            if fewest_days < month.days - 0.5:
                notes.append(
                    f"{month} has {variable} for only {fewest_days:.3g} of {month.days} days, so it is their mean"
                )
        elif variable_scenes:
            notes.append(f"{month} has {variable} for only {days.max():.3g} of {month.days} days, so it is masked")
        elif scenes:
            notes.append(f"{month} has no {variable}, so it is masked")

    absent = sorted(key for scene_chunks in chunks.values() for key in scene_chunks.absent)
    if absent and not notes and has_remote_store(scenes):
        notes.append(
            f"{month} has the store's fill value for {len(absent)} of its chunks, such as {absent[0]}, as the server "
            "has no file for them. Each run asks for them again"
        )

    area_fields = []
    for latitude, longitude in zip(latitudes, longitudes, strict=True):
        cells = np.ix_(nearest_index(grid.y, latitude), nearest_index(grid.x, longitude))
        area_fields.append({variable: field[cells] for variable, field in fields.items()})

    clipped_cells = sum(weather_agera5.count_clipped(area["total_precipitation"], scenes) for area in area_fields)
    if clipped_cells:
        notes.append(
            f"{month} has total_precipitation at AgERA5's limit of 655 mm a month in {clipped_cells} of the cells "
            "in or near the region, so more rain fell there than the cube holds. `weather: arco-era5` has no such limit"
        )
    return MonthlyWeather(area_fields, notes, most_days, chunks)


def _sum_over_days(
    scenes: Sequence[Scene], variable: str, grid: PixelGrid, network: Network, chunks: Mapping[str, Chunks]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For each cell, the sum of its values times the days that each covers, and the sum of those days."""
    total = np.zeros(grid.shape)
    days = np.zeros(grid.shape)
    counted: set[np.datetime64] = set()
    for scene in scenes:
        with naming(scene):
            for steps in _steps(scene, variable, grid, network, counted, chunks[scene.id]):
                known = np.isfinite(steps.values)
                step_days = steps.days[:, None, None]
                total += (np.where(known, steps.values, 0) * step_days).sum(0)
                days += (known * step_days).sum(0)
    return total, days


def _steps(
    scene: Scene, variable: str, grid: PixelGrid, network: Network, counted: set[np.datetime64], chunks: Chunks
) -> Iterable[Steps]:
    asset = scene.assets[variable]
    if asset.variable:
        return read_steps(scene, variable, grid, network, counted, chunks)
    values = read_nearest(asset, grid, network)
    if variable == "temperature_2m" and asset.offset == 0:
        values = np.where(values > 0, values, np.nan)
    return [Steps(values[None], np.array([scene.month.days], np.float64))]
