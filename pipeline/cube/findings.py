"""What the search of a source came to, for the plan and the report."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from prestomap.pipeline.cube.holes import HoleCounter
from prestomap.pipeline.cube.saved_scenes import SavedScenes
from prestomap.pipeline.grid import Block, Grid
from prestomap.pipeline.runtime.progress import counted
from prestomap.stac import inventory
from prestomap.stac.months import Month
from prestomap.stac.scene import Frozen
from prestomap.stac.settings import Source

log = logging.getLogger(__name__)

_IDS_SHOWN = 3


class LeftOut(Frozen):
    count: int
    examples: list[str]


class Findings(Frozen):
    """
    Attributes:
        passes: The number of scenes over an average tile.
        left_out: By reason.
        never_covered: The share of the region that no scene of the period covers.
        holes: The share that none covers, for each month in which that is more and that has scenes.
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

    def with_holes(self, counter: HoleCounter) -> "Findings":
        holes = {"never_covered": counter.never_covered, "holes": counter.by_month(self.empty_months)}
        return self.model_copy(update=holes)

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
        self._holes = HoleCounter(() if self._sensor.is_timeless else period)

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
            if not self._sensor.has_directions:  # Its holes depend on the directions, which are chosen later.
                self._holes.add(block.region, scenes)
        self._unmatched -= saved.last_left_out.keys()
        for item, reason in saved.last_left_out.items():
            kind = inventory.SUPERSEDED if reason.startswith(inventory.SUPERSEDED) else reason
            self._reasons[kind] += 1
            self._examples[kind] = [*self._examples[kind], item][:_IDS_SHOWN]

    def findings(self, grid: Grid, may_be_empty: bool) -> Findings:
        if not (self._scenes or may_be_empty):
            raise inventory.nothing_usable(self._source, self._origin, self._examples, grid.region, self._period)
        empty = [] if self._sensor.is_timeless else [month for month in self._period if month not in self._scenes]
        findings = Findings(
            origin=self._origin,
            scenes=self._scenes.total(),
            passes=round(self._tile_passes / len(grid), 1),
            empty_months=[str(month) for month in empty],
            empty_label_months=[str(month) for month in sorted(self._empty_label_months)],
            left_out={
                reason: LeftOut(count=count, examples=self._examples[reason]) for reason, count in self._reasons.items()
            },
            unmatched_excludes=sorted(self._unmatched),
        )
        return findings.with_holes(self._holes)
