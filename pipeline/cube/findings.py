"""What the search of a source came to, for the plan and the report."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import shapely

from prestomap.pipeline.cube.holes import Holes
from prestomap.pipeline.cube.saved_scenes import SavedScenes
from prestomap.pipeline.grid import Block, Grid
from prestomap.pipeline.runtime.progress import counted
from prestomap.stac import inventory
from prestomap.stac.months import Month
from prestomap.stac.scene import Frozen, Scene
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

    def with_holes(self, holes: Holes) -> "Findings":
        return self.model_copy(
            update={"never_covered": holes.never_covered, "holes": holes.by_month(self.empty_months)}
        )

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


class BlockFindings(Frozen):
    """What one block adds to a source's `Findings`.

    Attributes:
        scenes: How many each month of the period has. `months` are all that have any.
        tile_passes: The scenes over each tile, summed.
        excluded: The ids in `exclude` that it has.
    """

    origin: str
    scenes: dict[str, int]
    months: list[str]
    tile_passes: float
    holes: Holes
    left_out: dict[str, LeftOut]
    excluded: list[str]

    @classmethod
    def of(cls, source: Source, period: Sequence[Month], saved: SavedScenes, block: Block | None) -> "BlockFindings":
        """Scenes that were saved earlier and have since been withdrawn count too, as their months are kept."""
        sensor = source.sensor
        scenes = [scene for scene in saved.scenes if sensor.is_timeless or scene.month in period]
        counts = Counter(scene.month for scene in scenes)
        if sensor.has_own_grid:  # A month needs all of its variables.
            variables = Counter(
                month for month, _ in {(scene.month, name) for scene in scenes for name in scene.assets}
            )
            counts = Counter(month for month, count in variables.items() if count == len(sensor.variables))
        has_area = block is not None and block.region.area > 0
        holes = Holes()
        if block and has_area and not sensor.has_directions:  # Else they depend on directions, which are chosen later.
            holes = Holes.of(block.region, scenes, () if sensor.is_timeless else period)
        by_reason = defaultdict(list)
        for item, reason in saved.last_left_out.items():
            by_reason[inventory.SUPERSEDED if reason.startswith(inventory.SUPERSEDED) else reason].append(item)
        return cls(
            origin=saved.origin,
            scenes={str(month): count for month, count in counts.items()},
            months=sorted({str(scene.month) for scene in saved.scenes}),
            tile_passes=_passes(scenes, block.region) * len(block) if block and has_area else 0,
            holes=holes,
            left_out={reason: LeftOut(count=len(ids), examples=ids[:_IDS_SHOWN]) for reason, ids in by_reason.items()},
            excluded=sorted(saved.last_left_out.keys() & set(source.exclude)),
        )


def _passes(scenes: Sequence[Scene], region: shapely.Geometry) -> float:
    """The number of scenes over an average place."""
    outline = region.convex_hull
    counts = Counter(scene.outline for scene in scenes)
    areas = shapely.area(shapely.intersection(shapely.from_wkt(list(counts)), outline))
    return float(areas @ list(counts.values()) / outline.area)


def findings_of(
    source: Source,
    blocks: Sequence[BlockFindings],
    grid: Grid,
    period: Sequence[Month],
    label_months: Collection[Month],
    may_be_empty: bool,
) -> Findings:
    scenes: Counter[str] = Counter()
    holes = Holes()
    left_out: dict[str, LeftOut] = {}
    for block in blocks:
        scenes.update(block.scenes)
        holes.add(block.holes)
        for reason, items in block.left_out.items():
            before = left_out.get(reason, LeftOut(count=0, examples=[]))
            examples = [*before.examples, *items.examples][:_IDS_SHOWN]
            left_out[reason] = LeftOut(count=before.count + items.count, examples=examples)
    origin = blocks[-1].origin
    if not (scenes or may_be_empty):
        examples_by_reason = {reason: items.examples for reason, items in left_out.items()}
        raise inventory.nothing_usable(source, origin, examples_by_reason, grid.region, period)

    is_timeless = source.sensor.is_timeless
    with_scenes = {month for block in blocks for month in block.months}
    findings = Findings(
        origin=origin,
        scenes=scenes.total(),
        passes=round(sum(block.tile_passes for block in blocks) / len(grid), 1),
        empty_months=[] if is_timeless else [month for month in map(str, period) if month not in scenes],
        empty_label_months=[] if is_timeless else sorted(set(map(str, label_months)) - with_scenes),
        left_out=left_out,
        unmatched_excludes=sorted(set(source.exclude) - {item for block in blocks for item in block.excluded}),
    )
    return findings.with_holes(holes)
