"""Reading as little of a source's rain as will show whether it holds running totals."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prestomap.stac.months import Month
from prestomap.stac.search import Search
from prestomap.stac.sources import running_totals
from prestomap.stac.sources.running_totals import Changes, Pattern
from prestomap.stac.sources.weather_array import VALUES_PER_READ, Cells, Indices, WeatherArray
from prestomap.stac.sources.weather_grid import around

# A store may hold a field of the whole Earth in each chunk, so the first read is short. Each next one is twice as long.
_FIRST_READ_DAYS = 2
_PATCH_SIDE = 16
_OTHER_MONTHS = 12


class Rain(NamedTuple):
    """An array with several values a day, and what makes a stored number the metres of one step."""

    array: WeatherArray
    scale: float
    offset: float


def survey(rains: Sequence[Rain], search: Search) -> Pattern:
    """One answer for the whole source, so that a dry month or place is read as a wet one is."""
    samples = []
    for changes in _samples(rains, search):
        samples.append(changes)
        if running_totals.judge(samples).is_settled:
            break
    return running_totals.judge(samples).pattern


def _samples(rains: Sequence[Rain], search: Search) -> Iterator[Changes]:
    """A patch in the job's months, then that patch in other months, and at last all of the region's cells."""
    near_region = []
    for rain in rains:
        centres = around(rain.array.axes, search.region.bounds)
        if centres.latitude and centres.longitude:
            cells = rain.array.cells_at(np.array(centres.latitude), np.array(centres.longitude))
            if cells:
                near_region.append((rain, cells))

    for rain, cells in near_region:
        yield from _changes(rain, _patch(cells), search.months)
    for rain, cells in near_region:
        yield from _changes(rain, _patch(cells), _other_months(rain.array, search.months))
    for rain, cells in near_region:
        if cells.count > _patch(cells).count:
            yield from _changes(rain, cells, search.months)


def _patch(cells: Cells) -> Cells:
    def middle(indices: Indices) -> Indices:
        start = max(0, (len(indices) - _PATCH_SIDE) // 2)
        return indices[start : start + _PATCH_SIDE]

    return Cells(middle(cells.rows), middle(cells.columns))


def _other_months(array: WeatherArray, months: Sequence[Month]) -> list[Month]:
    """Those of the store that are nearest to the job's."""
    stored = {Month.parse(str(month)) for month in np.unique(array.written_times.astype("datetime64[M]"))}
    nearest_first = sorted(stored - set(months), key=lambda month: (abs(month - months[0]), month))
    return sorted(nearest_first[:_OTHER_MONTHS])


def _changes(rain: Rain, cells: Cells, months: Sequence[Month]) -> Iterator[Changes]:
    array = rain.array
    steps = np.concatenate([np.empty(0, np.intp), *(array.steps_in(month) for month in months)])
    longest_read = max(1, VALUES_PER_READ // cells.count)
    length = min(round(_FIRST_READ_DAYS / array.interval_days), longest_read)
    start = 0
    while start < len(steps) - 1:
        block = steps[start : start + length + 1]
        metres = array.read(block, cells) * rain.scale + rain.offset
        yield running_totals.changes_in(metres, array.times[block], array.interval_days)
        start += length
        length = min(2 * length, longest_read)
