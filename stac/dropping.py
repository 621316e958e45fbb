"""Making a composite without the scenes that are gone for good or unusable."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from prestomap.stac.errors import ReadError
from prestomap.stac.raster import Mask, Pixels
from prestomap.stac.sensor import CompositeRequest

# Of the month's scenes over a pixel.
MOST_DROPPED = 0.5


class Composited(NamedTuple):
    """
    Attributes:
        dropped: Why each scene was left out that was, by its id.
        starved: The (y, x) pixels that have lost too many of their scenes for their values to be used.
    """

    values: dict[str, Pixels]
    dropped: Mapping[str, ReadError]
    starved: Mask


def composite(request: CompositeRequest) -> Composited:
    """Only imagery has several scenes over a pixel, and can do without one. Any failure that may pass is raised."""
    sensor = request.source.sensor
    dropped: dict[str, ReadError] = {}
    while True:
        scenes = [scene for scene in request.scenes if scene.id not in dropped]
        try:
            values = sensor.composite(replace(request, scenes=scenes))
        except ReadError as error:
            if not (sensor.is_imagery and error.is_for_good and error.scene in (scene.id for scene in scenes)):
                raise
            dropped[error.scene] = error
        else:
            return Composited(values, dropped, _starved(request, dropped))


def _starved(request: CompositeRequest, dropped: Collection[str]) -> Mask:
    grid = request.grid
    if not dropped:
        return np.zeros(grid.shape, bool)
    listed = np.zeros(grid.shape, np.uint16)
    lost = np.zeros(grid.shape, np.uint16)
    for scene in request.scenes:
        counts = grid.within(scene.reach)
        if request.source.sensor.has_directions:
            counts &= request.directions.get(scene.direction, False)
        listed += counts
        if scene.id in dropped:
            lost += counts
    return np.asarray(lost > MOST_DROPPED * listed)
