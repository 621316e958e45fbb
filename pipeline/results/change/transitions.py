"""Change between two class maps: the matrices in hectares, and the transition map."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Box, Tile, Zone
from prestomap.pipeline.results.assessment.census import hectares_of_pixels
from prestomap.pipeline.results.change import rasters
from prestomap.pipeline.results.change.classes import ClassMap, ClassPair
from prestomap.pipeline.results.change.crosstab import Crosstab, cross_tabulate
from prestomap.pipeline.results.change.lattice import fit_prior
from prestomap.pipeline.results.change.pair import MapPair
from prestomap.pipeline.results.change.posterior import Matrix
from prestomap.pipeline.results.change.rasters import Category, Raster, category_layer
from prestomap.pipeline.results.change.squares import squares_of
from prestomap.pipeline.results.change.summary import Coverage, LoneClass, Transitions
from prestomap.pipeline.results.change.verdicts import CONFIDENCE, Judge
from prestomap.pipeline.results.colours import class_colours
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.products import map_layer

_UNCHANGED = 0
_UNCERTAIN = 1
_NOT_COMPARED = 2
_DECIMALS = 4


@dataclass
class _Sums:
    """In hectares."""

    confident: Matrix
    estimated: Matrix

    @classmethod
    def empty(cls, judge: Judge) -> "_Sums":
        shape = (judge.prior.shared, judge.prior.shared)
        return cls(np.zeros(shape), np.zeros(shape))

    def add(self, other: "_Sums") -> None:
        self.confident += other.confident
        self.estimated += other.estimated


@dataclass(frozen=True)
class _SumTask(Task[Judge, _Sums]):
    window: Tile

    def describe(self, result: str) -> str:
        return f"Summing the change of {self.window}"

    def run(self, shared: Judge) -> _Sums:
        sums = _Sums.empty(shared)
        window_hectares = hectares_of_pixels(self.window)
        for box in squares_of(self.window):
            hectares = window_hectares[self.window.box.window(box)]
            verdicts = shared.verdicts(self.window.zone, box, hectares)
            confident = verdicts.is_confident
            np.add.at(sums.confident, (verdicts.before[confident], verdicts.after[confident]), hectares[confident])
            sums.estimated += verdicts.expected_hectares
        return sums


@dataclass(frozen=True)
class _Painter:
    """`codes` is (class before, class after): the transition map's code for a pixel whose verdict is confident."""

    judge: Judge
    codes: NDArray[np.int64]

    def transition(self, zone: Zone, box: Box) -> NDArray[np.float64]:
        verdicts = self.judge.verdicts(zone, box)
        confident = verdicts.is_confident
        codes = np.full(box.shape, np.nan)
        codes[self.judge.pair.maps.in_region(zone, box, verdicts.is_mapped_now)] = _NOT_COMPARED
        codes[np.isfinite(verdicts.probability)] = _UNCERTAIN
        codes[confident] = self.codes[verdicts.before[confident], verdicts.after[confident]]
        return codes

    def probability(self, zone: Zone, box: Box) -> NDArray[np.float32]:
        return self.judge.verdicts(zone, box).probability


def compare_classes(maps: PublishedMaps, map_pair: MapPair) -> tuple[Coverage, Transitions, list[Raster]]:
    pair = ClassPair.of(map_pair)
    table = cross_tabulate(maps, pair)
    coverage = _coverage(pair, table)
    judge = Judge(pair, fit_prior(maps, pair, table))

    sums = _Sums.empty(judge)
    windows = sorted(table.compared_pixels)
    step = Step("change", len(windows), "windows", quiet=True, advice="Try again.", work=Work.MAPS)
    run_tasks(maps.run, step, map(_SumTask, windows), judge, collect=lambda _, window_sums: sums.add(window_sums))

    shared = len(pair.classes)
    transitions = _transitions(judge, table.hectares[:shared, :shared], sums)
    return coverage, transitions, _rasters(judge, sums.confident)


def _coverage(pair: ClassPair, table: Crosstab) -> Coverage:
    shared = len(pair.classes)
    mapped_in_both = table.hectares[:-1, :-1]
    if not mapped_in_both.any():
        raise pair.maps.no_overlap()
    lone_classes = _lone_classes(pair.before, mapped_in_both.sum(1)) + _lone_classes(pair.after, mapped_in_both.sum(0))
    if not table.compared_pixels:
        names = ", ".join(lone.name for lone in lone_classes)
        raise JobError(
            f"All the land that both maps cover is of classes that only one of them has: {names}. "
            "Give them the same names with the map's `classes`."
        )
    return Coverage(
        compared_ha=float(mapped_in_both[:shared, :shared].sum()),
        not_compared_ha=float(table.hectares[-1].sum() + table.hectares[:-1, -1].sum()),
        not_comparable_ha=float(mapped_in_both[shared:].sum() + mapped_in_both[:shared, shared:].sum()),
        lone_classes=lone_classes,
    )


def _lone_classes(class_map: ClassMap, hectares: NDArray[np.float64]) -> list[LoneClass]:
    own_hectares = hectares[len(class_map.shared) :].tolist()
    period = class_map.source.period
    return [LoneClass(name, period, area) for name, area in zip(class_map.own, own_hectares, strict=True)]


def _transitions(judge: Judge, mapped: Matrix, sums: _Sums) -> Transitions:
    is_change = ~np.eye(len(mapped), dtype=bool)
    return Transitions(
        classes=list(judge.pair.classes),
        confidence=CONFIDENCE,
        power=judge.prior.power,
        disagreement_ha=float(mapped[is_change].sum()),
        confident_change_ha=float(sums.confident[is_change].sum()),
        estimated_change_ha=float(sums.estimated[is_change].sum()),
        unchanged_ha=float(sums.confident.trace()),
        uncertain_ha=max(0, float(mapped.sum() - sums.confident.sum())),
        mapped=mapped.round(_DECIMALS).tolist(),
        confident=sums.confident.round(_DECIMALS).tolist(),
        estimated=sums.estimated.round(_DECIMALS).tolist(),
    )


def _rasters(judge: Judge, confident: Matrix) -> list[Raster]:
    """The legend has only the transitions that occur, with the largest first."""
    classes = judge.pair.classes
    occurring = [(before, after) for before, after in np.argwhere(confident).tolist() if before != after]
    # Rounded, so that the order of summing cannot break a tie.
    occurring.sort(key=lambda transition: -round(confident.item(*transition), 2))
    # The first takes the customary grey, which here would look like no change.
    _, *colours = class_colours(["unchanged", *(classes[after] for _, after in occurring)])

    legend = {
        _UNCHANGED: Category("unchanged", rasters.UNCHANGED_COLOUR),
        _UNCERTAIN: Category("uncertain", rasters.UNCERTAIN_COLOUR),
        _NOT_COMPARED: Category("not compared", rasters.NOT_COMPARED_COLOUR),
    }
    codes = np.full(confident.shape, _UNCERTAIN)
    np.fill_diagonal(codes, _UNCHANGED)
    for (before, after), colour in zip(occurring, colours, strict=True):
        code = len(legend)
        codes[before, after] = code
        legend[code] = Category(f"{classes[before]} -> {classes[after]}", colour)

    painter = _Painter(judge, codes)
    return [
        Raster(category_layer("transition", "transition", legend), painter.transition),
        Raster(map_layer("change", "probability", "uint16", "probability of change", scale=1e-4), painter.probability),
    ]
