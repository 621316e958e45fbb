"""What the search of a source came to, for the plan and the report."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import shapely

from prestomap.pipeline.cube.saved_scenes import SavedScenes
from prestomap.pipeline.grid import Block, Grid
from prestomap.pipeline.runtime.progress import counted
from prestomap.stac import inventory
from prestomap.stac.months import Month
from prestomap.stac.scene import Frozen, Scene
from prestomap.stac.settings import Source

log = logging.getLogger(__name__)

_IDS_SHOWN = 3
# Footprints are rough, so a smaller share of the region says nothing.
_SMALLEST_HOLE = 0.01


class LeftOut(Frozen):
    count: int
    examples: list[str]


class Findings(Frozen):
    """
    Attributes:
        passes: The number of scenes over an average tile.
        left_out: By reason.
        never_covered: The share of the region that no scene of the period covers.
        holes: The share that none covers, for each month in which that is more, but not all.
    """

    origin: str
    scenes: int
    passes: float
    empty_months: list[str]
    empty_label_months: list[str]
    left_out: dict[str, LeftOut]
    unmatched_excludes: list[str]
    never_covered: float = 0
    holes: dict[str, float] = {}  # noqa: RUF012  (pydantic copies it)

    @property
    def lacks(self) -> str:
        """In words, such as "40% of the region throughout; 100% of the region in 2022-01"."""
        parts = [f"{self.never_covered:.0%} of the region throughout"] if self.never_covered else []
        months_by_share = defaultdict(list)
        for month, share in sorted((self.holes | dict.fromkeys(self.empty_months, 1)).items()):
            months_by_share[f"{share:.0%}"].append(month)
        parts += [f"{share} of the region in {', '.join(months)}" for share, months in months_by_share.items()]
        return "; ".join(parts)

    def tell(self, source: Source) -> None:
        name = source.kind
        log.info(
            "%s: %s of %s", name, counted(self.scenes, "month" if source.sensor.has_own_grid else "scene"), self.origin
        )
        if self.never_covered or self.holes:
            log.warning("%s has nothing for %s. %s", name, self.lacks, source.sensor.for_holes)
        elif self.empty_months:
            log.warning("%s has nothing for %s. %s", name, ", ".join(self.empty_months), source.sensor.for_holes)
        if self.empty_label_months:
            months = ", ".join(self.empty_label_months)
            log.warning("%s has nothing for %s, in the labels' period. Heads map without it.", name, months)
        for reason, items in self.left_out.items():
            level = logging.INFO if reason in inventory.ROUTINE_REASONS else logging.WARNING
            examples = ", ".join(items.examples) + (", and more in plan/" if items.count > _IDS_SHOWN else "")
            log.log(level, "%s: %d items are left out (%s): %s.", name, items.count, examples, reason)
        if self.unmatched_excludes:
            log.warning(
                "%s: `exclude` names %s, which the search did not find.", name, ", ".join(self.unmatched_excludes)
            )


class FindingsCounter:
    """Its memory does not grow with the region."""

    def __init__(self, source: Source, period: Sequence[Month], label_months: Collection[Month]) -> None:
        self._source = source
        self._sensor = source.sensor
        self._period = period
        self._empty_label_months = set() if self._sensor.is_timeless else set(label_months)
        self._scenes: Counter[Month] = Counter()
        self._reasons: Counter[str] = Counter()
        self._examples: defaultdict[str, list[str]] = defaultdict(list)
        self._unmatched = set(source.exclude)
        self._origin = ""
        self._tile_passes = 0.0
        self._area = 0.0
        # By month, and with None for the whole period.
        self._uncovered: defaultdict[Month | None, float] = defaultdict(float)

    def add(self, saved: SavedScenes, block: Block | None) -> None:
        """Scenes that were saved earlier and have since been withdrawn count too, as their months are kept."""
        self._origin = saved.origin
        self._empty_label_months -= {scene.month for scene in saved.scenes}
        scenes = [scene for scene in saved.scenes if self._sensor.is_timeless or scene.month in self._period]
        if self._sensor.has_own_grid:  # A month needs all of its variables.
            variables = Counter(
                month for month, _ in {(scene.month, name) for scene in scenes for name in scene.assets}
            )
            self._scenes.update(month for month, count in variables.items() if count == len(self._sensor.variables))
        else:
            self._scenes.update(scene.month for scene in scenes)
        if block and block.region.area:
            outline = block.region.convex_hull
            covered = sum(scene.footprint.intersection(outline).area for scene in scenes)
            self._tile_passes += covered / outline.area * len(block)
            self._add_holes(scenes, block.region)
        self._unmatched -= saved.last_left_out.keys()
        for item, reason in saved.last_left_out.items():
            kind = inventory.SUPERSEDED if reason.startswith(inventory.SUPERSEDED) else reason
            self._reasons[kind] += 1
            self._examples[kind] = [*self._examples[kind], item][:_IDS_SHOWN]

    def _add_holes(self, scenes: Sequence[Scene], region: shapely.Geometry) -> None:
        stretch = math.cos(math.radians(region.centroid.y))
        self._area += region.area * stretch
        months = () if self._sensor.is_timeless else self._period
        for month in (None, *months):
            footprints = [scene.footprint for scene in scenes if month in (None, scene.month)]
            self._uncovered[month] += region.difference(shapely.union_all(footprints)).area * stretch

    def _share_lacking(self, month: Month | None) -> float:
        share = self._uncovered[month] / self._area if self._area else 0
        return round(share, 3) if share >= _SMALLEST_HOLE else 0

    def findings(self, grid: Grid) -> Findings:
        if not self._scenes:
            raise inventory.nothing_usable(self._source, self._origin, self._examples, grid.region, self._period)
        empty = [] if self._sensor.is_timeless else [month for month in self._period if month not in self._scenes]
        never_covered = self._share_lacking(None)
        by_month = {str(month): self._share_lacking(month) for month in self._period if month in self._scenes}
        return Findings(
            origin=self._origin,
            scenes=self._scenes.total(),
            passes=round(self._tile_passes / len(grid), 1),
            empty_months=[str(month) for month in empty],
            empty_label_months=[str(month) for month in sorted(self._empty_label_months)],
            left_out={
                reason: LeftOut(count=count, examples=self._examples[reason]) for reason, count in self._reasons.items()
            },
            unmatched_excludes=sorted(self._unmatched),
            never_covered=never_covered,
            holes={month: share for month, share in by_month.items() if share >= never_covered + _SMALLEST_HOLE},
        )
