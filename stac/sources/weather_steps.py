"""Reading one month of a Zarr scene in K or m/day, and refusing values that are not what they were taken for."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.raster import PixelGrid
from prestomap.stac.remote_zarr import Chunks, open_zarr
from prestomap.stac.scene import Asset, Scene
from prestomap.stac.settings import Network
from prestomap.stac.sources import cf, running_totals
from prestomap.stac.sources.running_totals import Changes, Pattern
from prestomap.stac.sources.weather_array import VALUES_PER_READ, Times, WeatherArray

_COLDEST_KELVIN = 175
_HOTTEST_KELVIN = 345
# Packing and interpolation leave rain a little below zero.
_LEAST_METRES_A_DAY = -0.0005
# Record rainfalls grow with about the square root of their duration, and stay below this for one day.
_MOST_METRES_IN_A_DAY = 2


class Steps(NamedTuple):
    """Values as (time, y, x) in K or m/day, and the days that each time covers."""

    values: NDArray[Any]
    days: NDArray[np.float64]


def read_steps(
    scene: Scene, variable: str, grid: PixelGrid, network: Network, counted: set[np.datetime64], chunks: Chunks
) -> Iterator[Steps]:
    """The scene's month in blocks, without the times in `counted`, to which it adds these. It fills in `chunks`."""
    asset = scene.assets[variable]
    step_days = scene.step_days or 1
    dataset = open_zarr(asset, network, chunks)
    if asset.variable not in dataset.data_vars:
        raise ReadError(f"{asset.href} no longer has `{asset.variable}`")
    array = WeatherArray(dataset, asset)
    cells = array.cells_at(grid.y, grid.x)
    if cells is None:
        raise SourceError(
            f"sources.weather: {scene.id} is on another grid than the other items. Use one grid, or exclude it."
        )

    holds_totals = asset.units == cf.RUNNING_TOTAL
    steps = array.steps_in(scene.month)
    steps = steps[_are_new(array.times[steps], counted, holds_totals)]
    times = array.times[steps]
    counted.update(times)
    days = _days_of_totals(times) if holds_totals else np.full(len(times), step_days)

    samples = []
    steps_per_read = max(1, VALUES_PER_READ // cells.count)
    for start in range(0, len(steps), steps_per_read):
        block = slice(start, start + steps_per_read)
        values = _physical(array.read(steps[block], cells), asset, variable, scene)
        if variable == "total_precipitation" and step_days < 1:
            metres = values if holds_totals else values * step_days
            samples.append(running_totals.changes_in(metres, times[block], step_days))
        if holds_totals:
            ends_day = days[block] > 0
            days_covered = days[block][ends_day]
            yield Steps(values[ends_day] / days_covered[:, None, None], days_covered)
        else:
            yield Steps(values, days[block])
    _check_pattern(samples, holds_totals, scene)


def _are_new(times: Times, counted: set[np.datetime64], holds_totals: bool) -> NDArray[np.bool_]:
    """A total includes the earlier hours of its day, so a day is taken from one store only."""
    counted_times = np.array(list(counted), times.dtype)
    if holds_totals:
        return ~np.isin(running_totals.day_of(times), running_totals.day_of(counted_times))
    return ~np.isin(times, counted_times)


def _days_of_totals(times: Times) -> NDArray[np.float64]:
    """For the last total of each of the month's days, the share of that day that it covers. For other times, 0."""
    day = running_totals.day_of(times)
    is_last = np.ones(len(times), bool)
    is_last[:-1] = day[:-1] != day[1:]
    is_of_month = day >= times[:1].astype("datetime64[M]")
    return np.where(is_last & is_of_month, (times - day) / np.timedelta64(1, "D"), 0)


def _physical(stored: NDArray[Any], asset: Asset, variable: str, scene: Scene) -> NDArray[Any]:
    """One fill value in a month would spoil its mean, and might leave it plausible."""
    values: NDArray[Any] = stored.astype(np.float64) * (asset.scale or 1) + (asset.offset or 0)
    if variable == "temperature_2m":
        if asset.offset == 0:  # Unwritten chunks of a store whose fill value is 0 must not become a temperature.
            values[values <= 0] = np.nan
        impossible = (values < _COLDEST_KELVIN) | (values > _HOTTEST_KELVIN)
        unit = "K"
    else:
        days = 1 if asset.units == cf.RUNNING_TOTAL else scene.step_days or 1
        impossible = (values < _LEAST_METRES_A_DAY) | (values > _MOST_METRES_IN_A_DAY / np.sqrt(days))
        unit = "m/day"
    if impossible.any():
        raise SourceError(
            f"sources.weather: in {scene.month}, `{asset.variable}` of {scene.id} has the value "
            f"{stored[impossible][0]!s}, so {variable} is about {values[impossible][0]:.4g} {unit}. If that marks "
            f"missing data, give it as `assets: {{{variable}: {{nodata: VALUE}}}}`. If not, give its `units` there."
        )
    return values


def _check_pattern(samples: list[Changes], holds_totals: bool, scene: Scene) -> None:
    """The search judged the source by a sample, but a store may have been put together from both kinds."""
    pattern = running_totals.judge(samples).pattern
    if holds_totals and pattern in (Pattern.AMOUNTS, Pattern.OTHER_TOTALS):
        finding = "is taken for running totals since 00:00 UTC, but is not such"
    elif not holds_totals and pattern is Pattern.DAILY_TOTALS:
        finding = "is taken for the amounts of single steps, but adds up as running totals"
    else:
        return
    raise SourceError(
        f"sources.weather: the precipitation of {scene.id} {finding} in {scene.month}. "
        "If the next run says so too, use a store that holds one kind throughout."
    )
