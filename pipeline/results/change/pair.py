"""One map in two periods, and whether they can be compared at all."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import shapely
from numpy.typing import NDArray

from prestomap.pipeline import wording
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Box, Zone
from prestomap.pipeline.job.layer_names import Role
from prestomap.pipeline.results.change.earlier import ends_of
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.store import Store

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class PeriodMap:
    """One period's map of a name."""

    store: Store
    name: str

    def __str__(self) -> str:
        return f"{self.name} of {self.period}"

    @property
    def period(self) -> str:
        return self.store.manifest.period

    @property
    def version(self) -> str:
        return self.store.manifest.entries[self.name].version

    @property
    def kind(self) -> Literal["classes", "values"]:
        return "classes" if self.layer("value").class_names else "values"

    def has(self, role: Role) -> bool:
        return self.store.layer(self.name, role) is not None

    def layer(self, role: Role) -> Layer:
        layer = self.store.layer(self.name, role)
        if layer is None:
            raise JobError(f"The map {self} has no layer for its {role}.")
        return layer

    def read(self, role: Role, zone: Zone, box: Box) -> NDArray[Any]:
        """Packed (..., y, x), with the fill value beyond its region."""
        layer = self.layer(role)
        arrays = self.store.zones.get(zone)
        return arrays.read(layer, box) if arrays else layer.blank(*box.shape)


@dataclass(frozen=True)
class MapPair:
    """`region` is the present one, by zone. Nothing beyond it is counted."""

    before: PeriodMap
    after: PeriodMap
    region: Mapping[Zone, shapely.Geometry]

    def in_region(self, zone: Zone, box: Box, is_mapped_now: Mask) -> Mask:
        """(y, x). Only the pixels that the present map lacks need a look at the outline."""
        inside = is_mapped_now.copy()
        rows, columns = np.nonzero(~is_mapped_now)
        inside[rows, columns] = zone.belongs(self.region[zone], *zone.lonlat(box.west + columns, box.north - 1 - rows))
        return inside

    def check(self) -> None:
        """All that can be told without reading a pixel."""
        earlier_maps = self.before.store.manifest.maps
        if self.before.name not in earlier_maps:
            raise JobError(
                f"There is no map {self.before} in {self.before.store.output.root}. "
                f"That period has: {', '.join(earlier_maps) or 'only embeddings'}."
            )
        if self.before.store.version == self.after.store.version:
            raise JobError(f"--since names the job's own maps, of {self.after.period}. Give an earlier period.")
        if ends_of(self.before.period) > ends_of(self.after.period):
            raise JobError(
                f"--since is {self.before.period}, which is later than the job's period, {self.after.period}. "
                "Give the job of the later period, and the earlier one as --since."
            )
        self._check_kinds()
        self._check_grids()

    def warnings(self) -> list[str]:
        if self.before.period == self.after.period:
            return [f"Both maps are of {self.after.period}, so they differ by how they were made, and not by change."]
        if _calendar_months(self.before.period) == _calendar_months(self.after.period):
            return []
        return [
            f"The periods are of different calendar months: {in_words(self.before.period)}, and "
            f"{in_words(self.after.period)}. A difference of season can look like change."
        ]

    def no_overlap(self) -> JobError:
        return JobError(
            f"No pixel is mapped in both {self.before.period} and {self.after.period}. Their regions do not overlap, "
            "or a mask or a lack of observations leaves nothing of the overlap."
        )

    def _check_kinds(self) -> None:
        for period_map in (self.before, self.after):
            if period_map.layer("value").extra_dim:
                raise JobError(
                    f"The map {period_map} is multi-label, so a pixel has no one class to change from or to. "
                    "Make a map with `task: classification` for the class that matters."
                )
        if self.before.kind != self.after.kind:
            raise JobError(
                f"The map {self.before} has {self.before.kind}, and {self.after} has {self.after.kind}. "
                "Give both the same `task`."
            )

    def _check_grids(self) -> None:
        before = next(iter(self.before.store.zones))
        after = next(iter(self.after.store.zones))
        if before.metres != after.metres:
            raise JobError(
                f"The map {self.before} has pixels of {before.metres} m, and {self.after} has {after.metres} m. "
                "Give both the same `grid.resolution`."
            )
        if _crs(before) != _crs(after):
            raise JobError(
                f"The map {self.before} is in {_crs(before)}, and {self.after} is in {_crs(after)}. "
                "Give both the same `grid.crs`."
            )
        if not self.before.store.zones.keys() & self.after.store.zones.keys():
            raise self.no_overlap()


def in_words(period: str) -> str:
    first, last = ends_of(period)
    return wording.period(first, last - first + 1)


def _calendar_months(period: str) -> list[int]:
    first, last = ends_of(period)
    return [month.month for month in first.onwards(last - first + 1)]


def _crs(zone: Zone) -> str:
    return f"EPSG:{zone.epsg}" if zone.sole else "UTM"
