"""Which scenes go into each tile and month, and the provenance of that."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import shapely

from prestomap.pipeline.cube.composite import Composite
from prestomap.pipeline.cube.directions import (
    Directions,
    areas_by_direction,
    choose_directions,
    described,
    directions_in,
    remember_directions,
)
from prestomap.pipeline.cube.holes import HoleCounter
from prestomap.pipeline.cube.saved_scenes import SavedScenes, SceneFiles, scene_key
from prestomap.pipeline.cube.search import LabelMonths, Refresh, Searches
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import DEFAULT_METRES, Block, ClippedTile, Tile
from prestomap.pipeline.job.origins import same_origin
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.arrays import STATIC
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.stac.months import Month
from prestomap.stac.scene import Scene
from prestomap.stac.settings import Source
from prestomap.stac.stamps import local_stamp

_LISTINGS_KEPT = 16


class Listing:
    """One source's scenes in one block, as they are now. Local files are looked at anew, as that costs no search.

    `spelling` stands for a local catalogue's folder in fingerprints, so that moving it changes none.
    """

    def __init__(self, files: SceneFiles, saved: SavedScenes, months: Collection[Month], spelling: str) -> None:
        self.source = files.source
        self.origins = files.origins
        self.saved = saved
        self.scenes = [scene for scene in saved.scenes if self.source.sensor.is_timeless or scene.month in months]
        self._deleted = set()
        self._fingerprints = {}
        for scene in self.scenes:
            key = scene_key(scene)
            stamp = local_stamp(scene)
            if stamp is None:
                self._deleted.add(key)
            stamp = stamp or scene.stamp
            text = scene.description()
            text = text.replace(files.local_folder, spelling) if files.local_folder else text
            is_as_first_seen = stamp in ("", saved.first_stamps.get(key))
            self._fingerprints[key] = fingerprint(text) if is_as_first_seen else fingerprint(text, stamp)

    def fingerprints(self, scenes: Sequence[Scene]) -> list[str]:
        return [self._fingerprints[scene_key(scene)] for scene in scenes]

    def listed(self, scenes: Sequence[Scene]) -> list[Scene]:
        """Those that the catalogue still has."""
        return [scene for scene in scenes if scene_key(scene) not in self.saved.withdrawn]

    def gone(self, scenes: Sequence[Scene]) -> frozenset[str]:
        gone = self.saved.withdrawn | self._deleted
        return frozenset(scene.id for scene in scenes if scene_key(scene) in gone) if gone else frozenset()

    def gone_from(self, details: Mapping[str, Any], month: Month | None) -> list[str]:
        """The ids of the scenes that a stored result was made from, and that can no longer be read."""
        if not same_origin(details.get("origins", ()), self.origins):
            return []
        return [scene for scene in details["scenes"] if scene not in self._accounted_for(month)]

    @lru_cache(maxsize=64)  # noqa: B019
    def _accounted_for(self, month: Month | None) -> set[str]:
        scenes = self.scenes if self.source.sensor.is_timeless else self.of_month(month)
        return {scene.id for scene in scenes} - self.gone(scenes) | self.saved.dropped

    def of_month(self, month: Month | None) -> list[Scene]:
        return self.source.sensor.scenes_for(self.scenes, month)

    def touching(self, area: shapely.Geometry) -> set[str]:
        """The ids of the scenes whose pixels count somewhere in an area."""
        return {self.scenes[index].id for index in np.asarray(self._tree.query(area, predicate="intersects"))}

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree([scene.reach for scene in self.scenes])


class SceneIndex:
    """Deals the saved searches out to tiles.

    Attributes:
        sources: Those that are composited on the grid, which is all but the weather.
        all_months: The period's and the labels'.
        main: The job's own, if these are the scenes of labels outside its region. A source may then have none.
    """

    def __init__(
        self, run: Run, refresh: Refresh, label_months: LabelMonths | None = None, main: "SceneIndex | None" = None
    ) -> None:
        self.run = run
        self.main = main
        self.searches = Searches.of(run, refresh, label_months or {}, may_be_empty=main is not None)
        self.months = run.job.period.each_month
        further = [month for months in self.searches.label_months.values() for month in months]
        self.all_months = tuple(sorted({*self.months, *further}))
        every_source = [files.source for files in self.searches.files.values()]
        self.sources = [source for source in every_source if not source.sensor.has_own_grid]
        self.weather_source = next((source for source in every_source if source.sensor.has_own_grid), None)
        self.listing = lru_cache(_LISTINGS_KEPT)(self._listing)
        self._spellings = (run.output.read_json(names.ADOPTED_SCENES) or {}).get("spellings", {})
        self._directed = next((source for source in self.sources if source.sensor.has_directions), None)
        if main is None:
            if self._directed and not run.only_checks:
                self._find_holes(self._directed)
            for source in every_source:
                self.searches.findings[source.kind].tell(source)

    @property
    def cpus(self) -> float:
        """For a task that reads scenes. Two share a core where they would wait for a network."""
        return 1 if all(self.searches.files[source.kind].local_folder for source in self.sources) else 0.5

    @property
    def composites_per_tile(self) -> int:
        return sum(len(self.months) if source.sensor.is_monthly else 1 for source in self.sources)

    @cached_property
    def directions(self) -> Directions:
        """Once they are used, the output keeps to them."""
        if self._directed:
            remember_directions(self.run.output, self._directed, self._chosen_directions)
        return self._chosen_directions

    @cached_property
    def _chosen_directions(self) -> Directions:
        source = self._directed
        if source is None:
            return {}
        of_map = self.main._chosen_directions if self.main else {}
        return choose_directions(self.run, source, lambda block: self.listing(source.kind, block).saved.scenes, of_map)

    def _find_holes(self, source: Source) -> None:
        """Only the scenes of the direction in use at a place cover it."""
        counter = HoleCounter(self.months)
        for block in self.run.grid.blocks:
            listing = self.listing(source.kind, block)
            in_period = [scene for scene in listing.scenes if scene.month in self.months]
            for area, direction in areas_by_direction(self._chosen_directions, block, self.run.grid):
                nearby = listing.touching(area)
                counter.add(area, [scene for scene in in_period if scene.direction == direction and scene.id in nearby])
        findings = self.searches.findings
        self.searches.findings = findings | {source.kind: findings[source.kind].with_holes(counter)}

    def _listing(self, sensor: str, block: Block | None) -> Listing:
        saved = self.searches.load(sensor, block)
        return Listing(self.searches.files[sensor], saved, self.all_months, self._spellings.get(sensor, "./"))

    def composites(
        self, block: Block, only: Collection[Tile] | None = None, months: Sequence[Month] = ()
    ) -> Iterator[tuple[ClippedTile, list[Composite]]]:
        """Each tile's, for the job's period or for other `months`."""
        listings = [self.listing(source.kind, block) for source in self.sources]
        by_month = {
            listing: {month: listing.of_month(month) for month in self._months_of(listing.source, months)}
            for listing in listings
        }
        for clipped in block.clipped_tiles(only):
            composites = []
            for listing in listings:
                nearby = listing.touching(clipped.area(listing.source.sensor.halo_metres))
                for month, scenes in by_month[listing].items():
                    composites.append(
                        self._composite(listing, clipped, month, [scene for scene in scenes if scene.id in nearby])
                    )
            yield clipped, composites

    def _months_of(self, source: Source, months: Sequence[Month]) -> Sequence[Month | None]:
        return (months or self.months) if source.sensor.is_monthly else [None]

    def _composite(self, listing: Listing, clipped: ClippedTile, month: Month | None, scenes: list[Scene]) -> Composite:
        source = listing.source
        sensor = source.sensor
        settings = sensor.settings(source)
        directions = {}
        if sensor.has_directions:
            directions = directions_in(self.directions, clipped.tile.zone, clipped.tile.bounds)
            in_use = {direction for choice in directions.values() for direction in choice.in_use}
            scenes = [scene for scene in scenes if scene.direction in in_use]
            in_words = described(directions, clipped.tile)
            settings = in_words if settings is None else [settings, in_words]

        def provenance_with(used: Sequence[Scene]) -> Provenance:
            inputs = {
                "the sensor": sensor.name,
                "`region`": clipped.outline_text,
                "the source's settings": settings,
                "its scenes or their files": listing.fingerprints(used),
            }
            metres = self.run.grid.metres
            resolution = {"`grid.resolution`": None if metres == DEFAULT_METRES else metres}
            return Provenance.of(inputs, sensor.version, self.run.redo.mark("cube", month or STATIC), resolution)

        listed = listing.listed(scenes)
        provenance = provenance_with(listed)
        with_all = provenance if len(listed) == len(scenes) else provenance_with(scenes)
        return Composite(
            source, clipped, month, tuple(listed), provenance, with_all.fingerprint, listing.gone(scenes), directions
        )
