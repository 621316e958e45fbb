"""Change between two maps of values: the difference, and where it is more than their errors."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Box, Tile, Zone
from prestomap.pipeline.results.assessment.census import hectares_of_pixels
from prestomap.pipeline.results.change import rasters
from prestomap.pipeline.results.change.pair import MapPair
from prestomap.pipeline.results.change.rasters import Category, Raster, category_layer
from prestomap.pipeline.results.change.summary import Coverage, Differences
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.products import map_layer

_NO_CLEAR_CHANGE = 0
_UP = 1
_DOWN = 2
_NOT_COMPARED = 3
_LEGEND = {
    _NO_CLEAR_CHANGE: Category("no clear change", rasters.UNCHANGED_COLOUR),
    _UP: Category("up", "#2166ac"),
    _DOWN: Category("down", "#d6604d"),
    _NOT_COMPARED: Category("not compared", rasters.NOT_COMPARED_COLOUR),
}


def _difference(pair: MapPair, zone: Zone, box: Box) -> NDArray[np.float32]:
    return np.asarray(pair.after.read("value", zone, box) - pair.before.read("value", zone, box))


def _direction(pair: MapPair, zone: Zone, box: Box) -> NDArray[np.float64]:
    """A pixel has gone up or down if its two intervals do not meet."""
    is_mapped_before = np.isfinite(pair.before.read("value", zone, box))
    is_mapped_now = np.isfinite(pair.after.read("value", zone, box))
    codes = np.full(box.shape, np.nan)
    codes[pair.in_region(zone, box, is_mapped_now)] = _NOT_COMPARED
    codes[is_mapped_before & is_mapped_now] = _NO_CLEAR_CHANGE
    codes[pair.after.read("lower", zone, box) > pair.before.read("upper", zone, box)] = _UP
    codes[pair.after.read("upper", zone, box) < pair.before.read("lower", zone, box)] = _DOWN
    return codes


class _Sums(NamedTuple):
    """By the direction's code: its hectares, and the sum of each difference times its hectares."""

    hectares: NDArray[np.float64]
    weighted: NDArray[np.float64]

    @classmethod
    def empty(cls) -> "_Sums":
        return cls(np.zeros(len(_LEGEND)), np.zeros(len(_LEGEND)))

    def add(self, other: "_Sums") -> None:
        self.hectares[:] += other.hectares
        self.weighted[:] += other.weighted

    def mean(self, code: int) -> float | None:
        return float(self.weighted[code] / self.hectares[code]) if self.hectares[code] else None


@dataclass(frozen=True)
class _SumTask(Task[MapPair, _Sums]):
    window: Tile

    def describe(self, result: str) -> str:
        return f"Summing the change of {self.window}"

    def run(self, shared: MapPair) -> _Sums:
        direction = _direction(shared, self.window.zone, self.window.box)
        difference = np.nan_to_num(_difference(shared, self.window.zone, self.window.box))
        inside = np.isfinite(direction)
        codes = direction[inside].astype(np.intp)
        hectares = hectares_of_pixels(self.window)[inside]
        sums = _Sums.empty()
        np.add.at(sums.hectares, codes, hectares)
        np.add.at(sums.weighted, codes, hectares * difference[inside])
        return sums


def compare_values(maps: PublishedMaps, pair: MapPair) -> tuple[Coverage, Differences, list[Raster]]:
    for period_map in (pair.before, pair.after):
        if not period_map.has("lower"):
            raise JobError(
                f"The map {period_map} has no 90% interval, so its errors cannot be told from change. "
                "Fit it with more labels."
            )
    sums = _Sums.empty()
    step = Step("change", len(maps.windows), "windows", quiet=True, advice="Try again.", work=Work.MAPS)
    run_tasks(maps.run, step, map(_SumTask, maps.windows), pair, collect=lambda _, window_sums: sums.add(window_sums))

    compared = float(sums.hectares[[_NO_CLEAR_CHANGE, _UP, _DOWN]].sum())
    if not compared:
        raise pair.no_overlap()
    differences = Differences(
        up_ha=float(sums.hectares[_UP]),
        down_ha=float(sums.hectares[_DOWN]),
        no_clear_change_ha=float(sums.hectares[_NO_CLEAR_CHANGE]),
        mean_difference=float(sums.weighted.sum()) / compared,
        mean_up=sums.mean(_UP),
        mean_down=sums.mean(_DOWN),
    )
    layers = [
        Raster(category_layer("direction", "direction of change", _LEGEND), partial(_direction, pair)),
        Raster(map_layer("difference", "value", "float32", "later value less earlier"), partial(_difference, pair)),
    ]
    return Coverage(compared, float(sums.hectares[_NOT_COMPARED])), differences, layers
