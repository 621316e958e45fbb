"""Telling values that cannot be what they are taken for.

A bad pixel is masked by its sensor. A scene is bad only if its whole file says so, whichever window first looked odd.
A source is bad only if several scenes are, and none is in order.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.stac.errors import BadFileError, SourceError
from prestomap.stac.raster import Ground, Lookup, Mask, Pixels, RawWindow
from prestomap.stac.scene import Scene
from prestomap.stac.sensor import Sensor, Variable

# A few pixels can be anything: a refinery, a glasshouse.
FEWEST_PIXELS = 16
# Nor is a file judged by a sliver.
_SMALLEST_SHARE = 0.1
_SPARSE_SIDE = 128
_IDS_SHOWN = 3
_FEWEST_BAD_SCENES = 2
# Numbers that files use for no data without saying so. They show nothing of a file's units.
_USUAL_FILLS = (-32768, -32767, -9999, -999, 1, 9999, 32767, 65535)
_LARGEST_NUMBER = 1e30


def mostly(condition: Mask, values: NDArray[Any], fewest: int = FEWEST_PIXELS, share: float = 0.5) -> bool:
    """Whether a condition holds for over a share of the known values, and there are enough of them to tell."""
    known = np.count_nonzero(np.isfinite(values))
    return bool(known >= fewest and np.count_nonzero(condition) > share * known)


def sparse(image: NDArray[Any]) -> NDArray[Any]:
    """Enough of a large (y, x) image to judge it by."""
    height, width = image.shape
    return image[:: math.ceil(height / _SPARSE_SIDE) or 1, :: math.ceil(width / _SPARSE_SIDE) or 1]


def sparse_lookup(lookup: Lookup) -> Lookup:
    """Of the `sparse` pixels of its grid."""
    rows, columns = np.broadcast_arrays(lookup.rows, lookup.columns)
    return lookup._replace(rows=sparse(rows), columns=sparse(columns))


def evidence(raw: RawWindow) -> Pixels:
    """Some physical values of a window to judge it by, and NaN for any fill."""
    stored = sparse(raw.stored)
    is_fill = np.isin(stored, _USUAL_FILLS) | (abs(stored.astype(np.float64)) > _LARGEST_NUMBER)
    return raw._replace(stored=stored, valid=sparse(raw.valid) & ~is_fill).physical()


def is_sliver(values: Pixels) -> bool:
    return bool(np.isfinite(values).mean() < _SMALLEST_SHARE)


def out_of_range(variable: Variable, values: Pixels, fewest: int = FEWEST_PIXELS, share: float = 0.5) -> str | None:
    """What to say, if over a share of the values are outside the variable's valid range."""
    if variable.valid_range is None:
        return None
    lowest, highest, unit, remedy = variable.valid_range
    outside = (values < lowest) | (values > highest)
    if not mostly(outside, values, fewest, share):
        return None
    typical = f"{np.median(values[outside]):.4g} {unit}".rstrip()
    return f"{variable.name} is about {typical}, outside {lowest:g} to {highest:g}. {remedy}"


def implausible(sensor: Sensor, scenes: Iterable[Scene], finding: str) -> SourceError:
    ids = list(dict.fromkeys(scene.id for scene in scenes))
    named = ", ".join(ids[:_IDS_SHOWN])
    if len(ids) > _IDS_SHOWN:
        named += f" and {len(ids) - _IDS_SHOWN} more"
    return SourceError(f"sources.{sensor.name}: {finding} The values came from {named}.")


def check_ranges(
    sensor: Sensor, images: Mapping[str, NDArray[Any]], scenes: Iterable[Scene], fewest: int = FEWEST_PIXELS
) -> None:
    """Stop the job if one of the images, which are named by variable, is mostly outside that variable's valid range."""
    for variable in sensor.variables:
        finding = out_of_range(variable, images[variable.name], fewest) if variable.name in images else None
        if finding:
            raise implausible(sensor, scenes, finding)


class Inspection:
    """Collects what looks wrong while the scenes of one composite are read.

    Args:
        judge: What is wrong with a scene as a whole, if anything is. It is asked only of suspects.
    """

    def __init__(self, sensor: Sensor, judge: Callable[[Scene], str | None]) -> None:
        self._sensor = sensor
        self._judge = judge
        self._suspects: set[str] = set()
        self._findings: dict[str, str] = {}
        self._grounds: dict[str, tuple[str, Ground]] = {}

    def suspect(self, scene: Scene) -> None:
        self._suspects.add(scene.id)

    def reject(self, scene: Scene, finding: str) -> None:
        self._findings[scene.id] = finding

    def check_ground(self, scene: Scene, variable: str, ground: Ground | None) -> None:
        """All of a scene's files must cover the same ground."""
        if ground is None:
            return
        first_variable, first = self._grounds.setdefault(scene.id, (variable, ground))
        if not ground.is_about(first):
            variables = " and ".join(sorted([first_variable, variable]))
            self.reject(scene, f"{variables} do not cover the same ground. One has the wrong size or CRS.")

    def conclude(self, scenes: Sequence[Scene]) -> None:
        """Raise for the first bad scene of those that were read, or for the source."""
        for scene in scenes:
            if scene.id in self._suspects and scene.id not in self._findings:
                finding = self._judge(scene)
                if finding:
                    self.reject(scene, finding)
        bad = [scene for scene in scenes if scene.id in self._findings]
        if not bad:
            return
        finding = self._findings[bad[0].id]
        none_is_in_order = all(scene.id in self._suspects or scene.id in self._findings for scene in scenes)
        if len(bad) >= _FEWEST_BAD_SCENES and none_is_in_order:
            raise implausible(self._sensor, bad, finding)
        raise BadFileError(f"item {bad[0].id}: {finding.rstrip('.')}", scene=bad[0].id)
