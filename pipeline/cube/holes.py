"""The share of the region that a source's scenes do not cover, for the period and by month."""

import math
from collections import defaultdict
from collections.abc import Sequence

import shapely

from prestomap.stac.months import Month
from prestomap.stac.scene import Scene

# Footprints are rough, so a smaller share of the region says nothing.
_SMALLEST_HOLE = 0.01


class HoleCounter:
    """It is given the region part by part."""

    def __init__(self, months: Sequence[Month]) -> None:
        self._months = months
        self._area = 0.0
        # By month, and with None for the whole period.
        self._uncovered: defaultdict[Month | None, float] = defaultdict(float)

    def add(self, part: shapely.Geometry, scenes: Sequence[Scene]) -> None:
        """`scenes` are those of the period that are used there."""
        if not part.area:
            return
        stretch = math.cos(math.radians(part.centroid.y))
        self._area += part.area * stretch
        for month in (None, *self._months):
            footprints = [scene.footprint for scene in scenes if month in (None, scene.month)]
            self._uncovered[month] += part.difference(shapely.union_all(footprints)).area * stretch

    @property
    def never_covered(self) -> float:
        return self._share(None)

    def by_month(self, empty_months: Sequence[str]) -> dict[str, float]:
        """For each month that lacks more than the whole period does, and that is not known to have no scene at all."""
        shares = {str(month): self._share(month) for month in self._months if str(month) not in empty_months}
        return {month: share for month, share in shares.items() if share >= self.never_covered + _SMALLEST_HOLE}

    def _share(self, month: Month | None) -> float:
        share = self._uncovered[month] / self._area if self._area else 0
        return round(share, 3) if share >= _SMALLEST_HOLE else 0
