"""Fit the joint prior on a lattice of pixels, which is anchored to the grid and so to no tiling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.grid import Box, Index, Tile, Zone
from prestomap.pipeline.grid.draws import pixel_hash
from prestomap.pipeline.results.change.classes import ClassPair
from prestomap.pipeline.results.change.crosstab import Crosstab
from prestomap.pipeline.results.change.posterior import JointPrior
from prestomap.pipeline.results.change.squares import squares_of
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.runtime.run_tasks import Step, Work, gather
from prestomap.pipeline.runtime.task import Task

# The sample has about so many probabilities of each map, but no fewer pixels than the second figure.
_PROBABILITIES = 2_000_000
_FEWEST_PIXELS = 40_000
# Each task's value is an argument of the one that fits.
_MOST_TASKS = 2_000


class _Sample(NamedTuple):
    """`before` and `after` are packed (pixel, class). `order` puts pixels in an order that no tiling changes."""

    order: NDArray[np.uint64]
    before: NDArray[Any]
    after: NDArray[Any]


@dataclass(frozen=True)
class _SampleTask(Task[ClassPair, list[_Sample]]):
    windows: Sequence[Tile]
    spacing: int

    def describe(self, result: str) -> str:
        return f"Sampling the probabilities of {self.windows[0]}"

    def run(self, shared: ClassPair) -> list[_Sample]:
        samples = [self._sample(shared, window.zone, box) for window in self.windows for box in squares_of(window)]
        return [sample for sample in samples if sample]

    def _sample(self, pair: ClassPair, zone: Zone, box: Box) -> _Sample | None:
        east, north = np.meshgrid(np.arange(box.west, box.east), np.arange(box.north, box.south, -1) - 1)
        is_mapped = pair.is_mapped_twice(pair.before.classes(zone, box), pair.after.classes(zone, box))
        chosen = is_mapped & self._is_on_lattice(east, north)
        if not chosen.any():
            return None
        before = pair.before.packed_probabilities(zone, box, chosen)
        after = pair.after.packed_probabilities(zone, box, chosen)
        return _Sample(pixel_hash(east[chosen], north[chosen]), before, after)

    def _is_on_lattice(self, east: Index, north: Index) -> NDArray[np.bool_]:
        """One pixel of each cell, at a place of its own, so that a road or a row of fields cannot slip between."""
        place = east % self.spacing * self.spacing + north % self.spacing
        drawn = pixel_hash(east.ravel() // self.spacing, north.ravel() // self.spacing) % self.spacing**2
        return np.asarray(place == drawn.reshape(place.shape))


@dataclass(frozen=True)
class _FitTask(Task[Sequence[list[_Sample]], JointPrior]):
    pair: ClassPair

    def describe(self, result: str) -> str:
        return "Estimating the transitions"

    def run(self, shared: Sequence[list[_Sample]]) -> JointPrior:
        samples = [sample for task_samples in shared for sample in task_samples]
        order = np.concatenate([sample.order for sample in samples]).argsort()
        before = np.concatenate([sample.before for sample in samples])[order]
        after = np.concatenate([sample.after for sample in samples])[order]
        return JointPrior.fit(self.pair.before.unpack(before), self.pair.after.unpack(after), len(self.pair.classes))


def fit_prior(maps: PublishedMaps, pair: ClassPair, table: Crosstab) -> JointPrior:
    wanted_pixels = max(_FEWEST_PIXELS, _PROBABILITIES // len(pair.classes))
    shared = len(pair.classes)
    compared_share = table.hectares[:shared, :shared].sum() / table.hectares[:-1, :-1].sum()
    mapped_pixels = sum(table.compared_pixels.values()) / compared_share
    spacing = math.ceil(math.sqrt(mapped_pixels / wanted_pixels))
    windows = sorted(table.compared_pixels)
    count = min(len(windows), _MOST_TASKS)
    tasks = [_SampleTask(windows[first::count], spacing) for first in range(count)]
    priors: list[JointPrior] = []
    step = Step("transitions", count, "samples", quiet=True, advice="Try again.", work=Work.MAPS)
    gather(
        maps.run,
        step,
        tasks,
        pair,
        Step("transitions", 1, "fits", quiet=True),
        [_FitTask(pair)],
        lambda _, prior: priors.append(prior),
    )
    return priors[0]
