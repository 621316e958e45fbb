"""Choosing each square's radar direction, block by block on workers, and finding what that leaves uncovered."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import shapely

from prestomap.pipeline.cube.directions import (
    Choice,
    Directions,
    SavedDirections,
    areas_by_direction,
    chosen_in,
    directions_in,
    of_block,
    saved_directions,
    usual_direction,
)
from prestomap.pipeline.cube.holes import Holes
from prestomap.pipeline.cube.listing import Listings
from prestomap.pipeline.grid import Block, Zone
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.summarising import SummaryTask, inputs_of, planning, summarise
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.summaries import Summaries, Summary
from prestomap.stac import footprint
from prestomap.stac.months import Month
from prestomap.stac.scene import Scene
from prestomap.stac.settings import Source

log = logging.getLogger(__name__)


class _Chosen(Summary):
    directions: SavedDirections
    holes: Holes
    warning: str


class _Context(NamedTuple):
    listings: Listings
    sensor: str
    parts: Mapping[Zone, shapely.Geometry]
    period: Sequence[Month]
    usual: str | None


@dataclass(frozen=True, kw_only=True)
class _ChooseTask(SummaryTask[_Context, _Chosen]):
    """`question` is the fingerprint of all that it goes by, but for the `earlier` choices."""

    kind = _Chosen

    block: Block
    question: str
    earlier: Directions
    of_map: Directions

    def summarise(self, shared: _Context, earlier: _Chosen | None) -> _Chosen:
        """Choosing again from these choices would change none, so the summary holds once they are saved."""
        listing = shared.listings.of(shared.sensor, self.block.name)
        part = shared.parts[self.block.extent.zone]
        ever = listing.saved.scenes
        scenes = [scene for scene in ever if scene.month in shared.period]
        preferred = {name: choice.direction for name, choice in self.of_map.items()}
        chosen = chosen_in(self.block, part, listing.source, scenes, ever, self.earlier, preferred, shared.usual)

        holes = Holes()
        for area, direction in areas_by_direction(chosen, self.block, part):
            nearby = listing.touching(area)
            used = [scene for scene in scenes if scene.direction == direction and scene.outline in nearby]
            holes.add(Holes.of(area, used, shared.period))
        saved = SavedDirections.of(chosen)
        warning = self._warning(shared.sensor, chosen, scenes)
        return _Chosen(
            inputs=inputs_of(self.question, saved.model_dump()), directions=saved, holes=holes, warning=warning
        )

    def _warning(self, sensor: str, chosen: Directions, scenes: Sequence[Scene]) -> str:
        choices = directions_in(chosen, self.block.extent.zone, self.block.extent.bounds).values()
        in_use = sorted({direction for choice in choices for direction in choice.in_use})
        if not scenes or any(scene.direction in in_use for scene in scenes):
            return ""
        return (
            f"{sensor}: no scene of {self.block.name} is {' or '.join(in_use)}, the direction in use there, "
            f"so it has no radar. To change, set `direction: {scenes[0].direction}`."
        )


def choose_directions(
    run: Run, source: Source, listings: Listings, scenes: Mapping[str, str], of_map: Directions
) -> tuple[Directions, Holes]:
    """A square keeps the direction that the output has for it, unless that was forced or of another collection.

    `scenes` has the fingerprint of each block's. Labels outside the region take the direction `of_map`: that of the
    same square, or else its commonest.
    """
    directions = saved_directions(run.output, source)
    period = run.job.period.each_month
    usual = usual_direction(of_map)
    tasks = []
    for block in run.grid.blocks:
        earlier = of_block(directions, block)
        of_map_here = of_block(of_map, block)
        preferred = [usual, SavedDirections.of(of_map_here).model_dump()]
        question = inputs_of(source.model_dump(), block.fingerprint, scenes[block.name], period, preferred)
        task = _ChooseTask(
            summaries=Summaries(run.output, names.PLANS),
            name=f"directions/{block.name}",
            inputs=inputs_of(question, SavedDirections.of(earlier).model_dump()),
            is_saved=not run.is_small,
            block=block,
            question=question,
            earlier=earlier,
            of_map=of_map_here,
        )
        tasks.append(task)

    chosen: dict[str, Choice] = {}
    holes = Holes()
    context = _Context(listings, source.kind, run.grid.parts, period, usual)
    for summary in summarise(run, planning("directions"), tasks, context):
        for name, choice in summary.directions.choices().items():
            chosen[name] = _of_both(chosen[name], choice) if name in chosen else choice
        holes.add(summary.holes)
        if summary.warning:
            log.warning("%s", summary.warning)
    return directions | chosen, holes


def _of_both(first: Choice, second: Choice) -> Choice:
    """For a square in two blocks. They see the same scenes of the period, but may differ in other months."""
    if second.direction != first.direction or second.hole is None or first.hole == second.hole:
        return first
    return second if first.hole is None else Choice(first.direction, footprint.polygonal(first.hole.union(second.hole)))
