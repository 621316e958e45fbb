"""Two class maps in one legend."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline import wording
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Box, Zone
from prestomap.pipeline.job.layer_names import Role
from prestomap.pipeline.labels.values import same_class
from prestomap.pipeline.results.change.pair import MapPair, Mask, PeriodMap
from prestomap.pipeline.results.change.posterior import Probabilities


@dataclass(frozen=True)
class ClassMap:
    """A period's map, with its classes numbered anew: first the `shared` ones, then its `own`, then `unmapped`."""

    source: PeriodMap
    shared: tuple[str, ...]
    own: tuple[str, ...]

    @classmethod
    def of(cls, source: PeriodMap, shared: list[str]) -> "ClassMap":
        return cls(source, tuple(shared), tuple(name for name in _class_names(source) if name not in shared))

    @property
    def unmapped(self) -> int:
        return len(self.shared) + len(self.own)

    def classes(self, zone: Zone, box: Box) -> NDArray[np.intp]:
        """(y, x)."""
        layer = self.source.layer("value")
        numbers = {name: number for number, name in enumerate(self.shared + self.own)}
        number_of_code = np.full(int(layer.fill) + 1, self.unmapped, np.intp)
        for code, name in layer.class_names.items():
            number_of_code[code] = numbers[name]
        return np.asarray(number_of_code[self.source.read("value", zone, box)])

    def packed_probabilities(self, zone: Zone, box: Box, pixels: Mask) -> NDArray[Any]:
        """(pixel, class)."""
        stored = self.source.layer(self._calibrated).extra_coords
        bands = [stored.index(name) for name in self.shared + self.own]
        return self.source.read(self._calibrated, zone, box)[:, pixels][bands].T

    def unpack(self, packed: NDArray[Any]) -> Probabilities:
        return self.source.layer(self._calibrated).unpack(packed)

    @property
    def _calibrated(self) -> Role:
        """A mean of neighbours' probabilities is too unsure of itself, and would hide change."""
        return "unsmoothed" if self.source.has("unsmoothed") else "probability"


@dataclass(frozen=True)
class ClassPair:
    maps: MapPair
    before: ClassMap
    after: ClassMap

    @classmethod
    def of(cls, maps: MapPair) -> "ClassPair":
        for period_map in (maps.before, maps.after):
            if not period_map.has("probability"):
                raise JobError(
                    f"The map {period_map} has no probabilities, so its errors cannot be told from change. "
                    "A map with `task: change` shows the change within its own period."
                )
        names_before = _class_names(maps.before)
        names_after = _class_names(maps.after)
        spelling_before = {name: same_class(name, names_before) for name in names_after}
        shared = [name for name in names_after if spelling_before[name] in names_before]
        if len(shared) < 2:
            raise JobError(
                f"The two maps share {f'only the class {shared[0]}' if shared else 'no class'}, and change needs two. "
                f"{maps.before} has {wording.some(names_before)}. {maps.after} has {wording.some(names_after)}. "
                "Give them the same names with the map's `classes`."
            )
        before = ClassMap.of(maps.before, [spelling_before[name] for name in shared])
        return cls(maps, before, ClassMap.of(maps.after, shared))

    @property
    def classes(self) -> tuple[str, ...]:
        """The shared ones, as the present map spells them."""
        return self.after.shared

    def is_mapped_twice(self, before: NDArray[np.intp], after: NDArray[np.intp]) -> Mask:
        return np.asarray((before != self.before.unmapped) & (after != self.after.unmapped))

    def is_compared(self, before: NDArray[np.intp], after: NDArray[np.intp]) -> Mask:
        return (before < len(self.classes)) & (after < len(self.classes))


def _class_names(period_map: PeriodMap) -> list[str]:
    return list(period_map.layer("value").class_names.values())
