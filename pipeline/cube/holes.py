"""The share of the region that a source's scenes do not cover, for the period and by month."""

import math
from collections.abc import Sequence

import shapely
from pydantic import BaseModel

from prestomap.stac.months import Month
from prestomap.stac.scene import Scene

# Footprints are rough, so a smaller share of the region says nothing.
_SMALLEST_HOLE = 0.01
_WHOLE_PERIOD = ""


class Holes(BaseModel):
    """Of an `area`, how much is `uncovered` in each month and in the whole period. Parts of the region add up."""

    area: float = 0
    uncovered: dict[str, float] = {}

    @classmethod
    def of(cls, part: shapely.Geometry, scenes: Sequence[Scene], months: Sequence[Month]) -> "Holes":
        """`scenes` are those of the period that are used there."""
        if not part.area:
            return cls()
        stretch = math.cos(math.radians(part.centroid.y))
        by_month: dict[str, dict[str, Scene]] = {name: {} for name in (_WHOLE_PERIOD, *map(str, months))}
        for scene in scenes:
            for name in by_month.keys() & {_WHOLE_PERIOD, str(scene.month)}:
                by_month[name].setdefault(scene.outline, scene)
        uncovered = {}
        for name, by_outline in by_month.items():
            covered = shapely.union_all([scene.footprint for scene in by_outline.values()])
            uncovered[name] = part.difference(covered).area * stretch
        return cls(area=part.area * stretch, uncovered=uncovered)

    def add(self, other: "Holes") -> None:
        self.area += other.area
        for name, area in other.uncovered.items():
            self.uncovered[name] = self.uncovered.get(name, 0) + area

    @property
    def never_covered(self) -> float:
        return self._share(_WHOLE_PERIOD)

    def by_month(self, empty_months: Sequence[str]) -> dict[str, float]:
        """For each month that lacks more than the whole period does, and that is not known to have no scene at all."""
        shares = {month: self._share(month) for month in self.uncovered if month not in (_WHOLE_PERIOD, *empty_months)}
        return {month: share for month, share in shares.items() if share >= self.never_covered + _SMALLEST_HOLE}

    def _share(self, name: str) -> float:
        share = self.uncovered[name] / self.area if self.area else 0
        return round(share, 3) if share >= _SMALLEST_HOLE else 0
