"""Stop a job whose values cannot be what they are taken for."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.stac import bands
from prestomap.stac.errors import SourceError
from prestomap.stac.scene import Scene

# Far beyond anything real, so that ice, cities and calm water pass: (lowest, highest, unit, the likely cause).
_LIMITS = {
    **dict.fromkeys(bands.OPTICAL, (-0.05, 3.0, "reflectance", "Check the source's `scale` and `offset`.")),
    **dict.fromkeys(bands.RADAR, (-55.0, 15.0, "dB", "Check the source's `units`, and that it is calibrated.")),
    "elevation": (-1000.0, 9000.0, "m", "Check the source's `units`, `scale` and `nodata`."),
    "temperature_2m": (170.0, 340.0, "K", "Give its true `units` under `assets`."),
    "total_precipitation": (-0.001, 0.15, "m/day", "Give its true `units` under `assets`."),
}
# A few pixels can be anything: a refinery, a glasshouse.
FEWEST_PIXELS = 16


def mostly(condition: NDArray[np.bool_], values: NDArray[Any], fewest: int = FEWEST_PIXELS) -> bool:
    """Whether a condition holds for most of the known values, and there are enough of them to tell."""
    known = np.count_nonzero(np.isfinite(values))
    return bool(known >= fewest and np.count_nonzero(condition) > known / 2)


def sparse(values: NDArray[Any]) -> NDArray[Any]:
    """Enough of a large (y, x) image to judge it by."""
    return values[:: len(values) // 128 + 1, :: values.shape[1] // 128 + 1]


def implausible(kind: bands.Kind, scenes: Iterable[Scene], finding: str) -> SourceError:
    ids = list(dict.fromkeys(scene.id for scene in scenes))
    named = ", ".join(ids[:3]) + (f" and {len(ids) - 3} more" if len(ids) > 3 else "")
    return SourceError(f"sources.{kind}: {finding} The values came from {named}.")


def check_range(
    kind: bands.Kind, variable: str, values: NDArray[Any], scenes: Iterable[Scene], fewest: int = FEWEST_PIXELS
) -> None:
    low, high, unit, remedy = _LIMITS[variable]
    if mostly(outside := (values < low) | (values > high), values, fewest):
        finding = f"{variable} is about {np.median(values[outside]):.4g} {unit}, outside {low:g} to {high:g}. {remedy}"
        raise implausible(kind, scenes, finding)
