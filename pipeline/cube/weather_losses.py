"""Whether a month of weather that was read again has less than the stored one.

A Zarr store that has lost a chunk still reads without an error, so the two readings must be compared.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from prestomap.models import tensor_file
from prestomap.pipeline.job.origins import same_origin
from prestomap.stac.bands import WEATHER
from prestomap.stac.scene import Scene
from prestomap.stac.sources.weather import MonthlyWeather

# Less than an hour, and more than rounding.
_SAME_DAYS = 0.01


def details(scenes: Sequence[Scene], reduced: MonthlyWeather) -> dict[str, Any]:
    """What an entry must say for this module to judge it."""
    chunks = {scene_id: sorted(chunks.present) for scene_id, chunks in reduced.chunks.items()}
    return {"arrays": _arrays(scenes), "days": reduced.days, "chunks": chunks}


def is_read_alike(stored: Mapping[str, Any], scenes: Sequence[Scene], origins: Sequence[str]) -> bool:
    """False if the job has changed its source, its `exclude`, or a `variable` or `nodata`. Those may well give less."""
    has_every_scene = set(stored["scenes"]) <= {scene.id for scene in scenes}
    has_every_array = set(stored.get("arrays", ())) <= set(_arrays(scenes))
    return has_every_scene and has_every_array and same_origin(stored.get("origins", ()), list(origins))


def losses(stored: Mapping[str, Any], stored_areas: Sequence[tensor_file.Arrays], reduced: MonthlyWeather) -> list[str]:
    """For a message: the chunks that are gone, or else the variables that have lost days or cells."""
    lost_chunks = []
    for scene_id, keys in stored.get("chunks", {}).items():
        for key in sorted(reduced.chunks[scene_id].absent.intersection(keys)):
            lost_chunks.append(f"chunk {key} of {scene_id}")
    if lost_chunks:
        return lost_chunks

    lost_values = []
    for variable in WEATHER:
        has_lost_days = reduced.days[variable] < stored.get("days", {}).get(variable, 0) - _SAME_DAYS
        has_lost_cells = any(
            (np.isfinite(stored_area[variable]) & np.isnan(area[variable])).any()
            for stored_area, area in zip(stored_areas, reduced.areas, strict=True)
        )
        if has_lost_days or has_lost_cells:
            lost_values.append(f"values of {variable}")
    return lost_values


def _arrays(scenes: Sequence[Scene]) -> list[str]:
    return [
        f"{scene.id} {variable} {asset.variable} {asset.nodata}"
        for scene in scenes
        for variable, asset in scene.assets.items()
    ]
