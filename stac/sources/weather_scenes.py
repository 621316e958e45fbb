"""Zarr stores of weather as scenes: one for each store, variable and month, with its conversion to K or m/day."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from prestomap.stac.bands import WEATHER
from prestomap.stac.errors import SourceError
from prestomap.stac.footprint import WORLD
from prestomap.stac.item import Item, asset_at
from prestomap.stac.months import Month
from prestomap.stac.providers import provider_at
from prestomap.stac.remote_zarr import open_zarr
from prestomap.stac.scene import Asset, Axes, Scene
from prestomap.stac.search import Search
from prestomap.stac.settings import AssetMap, Source, WeatherSource
from prestomap.stac.sources import cf, rain_survey
from prestomap.stac.sources.running_totals import Pattern
from prestomap.stac.sources.weather_array import WeatherArray

ScenesAndAxes = tuple[list[Scene], Axes | None]

_RAIN = "total_precipitation"
_STATE_UNITS = "Under `assets: {total_precipitation: {units: ...}}`, state"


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
            key = item.find([mapping_of(source, variable).name or "", *cf.NAMES[variable]])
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


class _Field(NamedTuple):
    """One variable of one store."""

    scene_id: str
    variable: str
    array: WeatherArray
    mapping: AssetMap

    @property
    def units(self) -> str | None:
        return self.mapping.units or self.array.attributes.get("units")


def from_zarr(stores: Sequence[WeatherStore], search: Search) -> ScenesAndAxes:
    fields = [field for store in stores for field in _fields(store, search)]
    absent = [variable for variable in WEATHER if all(field.variable != variable for field in fields)]
    if stores and absent:
        raise SourceError(
            f"{stores[0].asset.href} has no {absent[0]}. "
            f"Name its array with `assets: {{{absent[0]}: {{variable: NAME}}}}`."
        )
    pattern = _rain_pattern(fields, search)
    scenes = [scene for field in fields for scene in _monthly_scenes(field, pattern, search.months)]
    return scenes, fields[0].array.axes if fields else None


def mapping_of(source: Source, variable: str) -> AssetMap:
    return source.mapping(variable) or AssetMap()


def weather_scene(scene_id: str, month: Month, variable: str, asset: Asset, step_days: float, revision: str) -> Scene:
    return Scene(
        id=scene_id,
        time=month.start,
        outline=WORLD.wkt,
        assets={variable: asset},
        step_days=step_days,
        revision=revision,
    )


def _fields(store: WeatherStore, search: Search) -> Iterator[_Field]:
    dataset = open_zarr(store.asset, search.network)
    for variable in store.variables:
        mapping = mapping_of(search.source, variable)
        array_name = mapping.variable or cf.find_variable(dataset, variable)
        if array_name in dataset.data_vars:
            asset = store.asset.model_copy(update={"variable": array_name, "nodata": mapping.nodata})
            yield _Field(store.scene_id, variable, WeatherArray(dataset, asset), mapping)


def _rain_pattern(fields: Sequence[_Field], search: Search) -> Pattern:
    """Whether the rain of the stores with several values a day adds up. That of the built-in providers does not."""
    location = search.source.location
    if location is None or provider_at(location):
        return Pattern.AMOUNTS
    rains = []
    for field in fields:
        step_days = field.array.interval_days
        if field.variable == _RAIN and step_days < 1 and not cf.is_running_total(field.units):
            metres = cf.depth_in_metres(field.units) or cf.conversion(_RAIN, field.units, step_days)[0] * step_days
            scale = (field.mapping.scale or 1) * metres
            offset = (field.mapping.offset or 0) * metres
            rains.append(rain_survey.Rain(field.array, scale, offset))
    return rain_survey.survey(rains, search)


def _holds_running_totals(field: _Field, pattern: Pattern) -> bool:
    """Raises where that cannot be told, or they cannot be read."""
    interval_days = field.array.interval_days
    if field.variable != _RAIN or interval_days > 1:
        return False
    if cf.is_running_total(field.units):
        return True
    if interval_days == 1:
        return False
    is_depth = cf.depth_in_metres(field.units) is not None
    rain = f"The precipitation `{field.array.name}`"
    if pattern is Pattern.OTHER_TOTALS:
        raise SourceError(
            f"{rain} holds running totals that do not start again after each 00:00 UTC, as ERA5-Land's do. "
            "Write a store with the amount of each step."
        )
    if pattern is Pattern.DAILY_TOTALS and not is_depth:
        raise SourceError(
            f"{rain} holds running totals, as in ERA5-Land, so its units cannot be `{field.units}`. "
            f"{_STATE_UNITS} a depth, as in `{cf.RUNNING_TOTAL}`."
        )
    if pattern is Pattern.UNCLEAR and is_depth:
        raise SourceError(
            f"{rain} has too little rain to tell running totals from the amounts of single steps. {_STATE_UNITS} "
            f"`{field.units} since midnight` for ERA5-Land, or `{field.units}/hour` for ERA5."
        )
    return pattern is Pattern.DAILY_TOTALS


def _check_values_cover_their_days(field: _Field) -> None:
    """Refuse daily or monthly values that say that they are extremes, or the rain of only a part of the day."""
    array = field.array
    if array.interval_days < 1:
        return
    method = cf.time_method(array.attributes)
    if method in ("maximum", "minimum") and not field.mapping.variable:
        raise SourceError(
            f"`{array.name}` holds the {method} of each interval, and {field.variable} is a mean. "
            f"Name another array with `assets: {{{field.variable}: {{variable: NAME}}}}`."
        )
    is_stored_depth = cf.depth_in_metres(field.units) is not None and not field.mapping.units
    if array.interval_days == 1 and is_stored_depth and method != "sum":
        time_of_day = array.times - array.times.astype("datetime64[D]")
        is_one_hour_of_era5 = array.attributes.get("GRIB_stepType") == "accum" and time_of_day.all()
        if method in ("mean", "point") or is_one_hour_of_era5:
            raise cf.unclear_depth(str(field.units), 1)


def _monthly_scenes(field: _Field, pattern: Pattern, months: Sequence[Month]) -> Iterator[Scene]:
    array = field.array
    mapping = field.mapping
    _check_values_cover_their_days(field)
    holds_totals = _holds_running_totals(field, pattern)
    month_of_time = array.written_times.astype("datetime64[M]")
    for month in months:
        count = np.count_nonzero(month_of_time == np.datetime64(str(month)))
        if not count:
            continue
        step_days = array.step_days(month)
        if holds_totals:
            scale = cast(float, cf.depth_in_metres(field.units))
            offset = 0.0
        else:
            scale, offset = cf.conversion(field.variable, field.units, step_days)
        reading = {
            "scale": (mapping.scale or 1) * scale,
            "offset": (mapping.offset or 0) * scale + offset,
            "units": cf.RUNNING_TOTAL if holds_totals else None,
        }
        asset = array.asset.model_copy(update=reading)
        yield weather_scene(field.scene_id, month, field.variable, asset, step_days, f"{count} steps")
