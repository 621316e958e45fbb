"""The two class maps as they are, held against each other pixel by pixel."""

from dataclasses import dataclass

import numpy as np

from prestomap.pipeline.grid import Tile
from prestomap.pipeline.results.assessment.census import hectares_of_pixels
from prestomap.pipeline.results.change.classes import ClassPair
from prestomap.pipeline.results.change.posterior import Matrix
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task


@dataclass
class Crosstab:
    """
    Attributes:
        hectares: Of the whole region, by each `ClassMap`'s numbers. So the last row and column are unmapped land.
        compared_pixels: Of each window that has any.
    """

    hectares: Matrix
    compared_pixels: dict[Tile, int]

    def add(self, other: "Crosstab") -> None:
        self.hectares += other.hectares
        self.compared_pixels |= other.compared_pixels


def _empty(pair: ClassPair) -> Crosstab:
    return Crosstab(np.zeros((pair.before.unmapped + 1, pair.after.unmapped + 1)), {})


@dataclass(frozen=True)
class _CrosstabTask(Task[ClassPair, Crosstab]):
    window: Tile

    def describe(self, result: str) -> str:
        return f"Comparing the classes of {self.window}"

    def run(self, shared: ClassPair) -> Crosstab:
        zone = self.window.zone
        box = self.window.box
        before = shared.before.classes(zone, box)
        after = shared.after.classes(zone, box)
        inside = shared.maps.in_region(zone, box, after != shared.after.unmapped)
        table = _empty(shared)
        np.add.at(table.hectares, (before[inside], after[inside]), hectares_of_pixels(self.window)[inside])
        compared = int(shared.is_compared(before, after).sum())
        if compared:
            table.compared_pixels[self.window] = compared
        return table


def cross_tabulate(maps: PublishedMaps, pair: ClassPair) -> Crosstab:
    total = _empty(pair)
    step = Step("classes", len(maps.windows), "windows", quiet=True, advice="Try again.", work=Work.MAPS)
    run_tasks(maps.run, step, map(_CrosstabTask, maps.windows), pair, collect=lambda _, table: total.add(table))
    return total
