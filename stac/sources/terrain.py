"""Elevation in metres and slope in degrees, without a seam between files or between tiles."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from prestomap.stac import coarse
from prestomap.stac.errors import UnusableItemError
from prestomap.stac.item import Item
from prestomap.stac.parts import in_parts
from prestomap.stac.raster import FINEST_RESOLUTION, PixelGrid, Pixels, RawWindow, read_bilinear, read_sample
from prestomap.stac.scene import Scene
from prestomap.stac.sensor import CompositeRequest, Cost, Sensor, ValidRange, Variable
from prestomap.stac.settings import Network, TerrainSource
from prestomap.stac.sources import guards
from prestomap.stac.sources.passes import naming

# Presto was trained on the slope between a 30 m cell's four neighbours.
_STEP_METRES = 30
_STEP_PIXELS = _STEP_METRES // FINEST_RESOLUTION
# How far beyond a tile a file can still matter: the step, and a source cell for the interpolation.
HALO_METRES = 150

_METRES = dict.fromkeys(("m", "meter", "meters", "metre", "metres"), 1.0) | {"cm": 0.01, "ft": 0.3048, "feet": 0.3048}
_VOID = -32768  # NASADEM's, which it does not declare.
# The Dead Sea is at -430 m, and the deepest mines reach a little further.
_HEIGHTS = ValidRange(-900.0, 9000.0, "m", "Check the source's `units`, `scale` and `nodata`.")
_ELEVATION = Variable(
    "elevation", "float32", attributes={"standard_name": "surface_altitude", "units": "m"}, valid_range=_HEIGHTS
)


class TerrainSensor(Sensor):
    name = "dem"
    title = "elevation"
    credit = "Copernicus DEM is by DLR and Airbus, provided by the EU and ESA. NASADEM is by NASA JPL."
    variables = (_ELEVATION, Variable("slope", "float32", attributes={"long_name": "slope", "units": "degrees"}))
    is_monthly = False
    is_timeless = True
    halo_metres = HALO_METRES
    halo_degrees = 0.015
    cost = Cost(stored_bytes=5.0, read_bytes=0.6, seconds=0.5)
    for_holes = "The sea has none. For land, try `collection: nasadem` (56 S to 60 N) or `cop-dem-glo-30`."

    @property
    def alternatives(self) -> str:
        return "The alternatives are `dem: {collection: nasadem}` (56 S to 60 N), and `dem: null` to do without."

    def harmonise(self, item: Item, source: TerrainSource) -> Scene:
        asset = item.mapped_assets(source)["elevation"]
        metres = _METRES.get((asset.units or "m").lower())
        if metres is None:
            raise UnusableItemError(f"its units are `{asset.units}`; set the source's `units` to m, cm or ft")
        update = {"units": "m", "nodata": _VOID if asset.nodata is None else asset.nodata}
        if metres != 1:
            update |= {"scale": (asset.scale or 1) * metres, "offset": (asset.offset or 0) * metres}
        return item.scene({"elevation": asset.model_copy(update=update)})

    def composite(self, request: CompositeRequest) -> dict[str, Pixels]:
        return in_parts(request, lambda part: composite(part.scenes, part.grid, part.network))


SENSOR = TerrainSensor()


def composite(scenes: Sequence[Scene], grid: PixelGrid, network: Network) -> dict[str, Pixels]:
    """`elevation` and `slope`. Both are found at 10 m, since slope between coarser pixels would come out gentler."""
    surface = _read_surface(scenes, grid.finest.padded(_STEP_PIXELS), network)

    inner = slice(_STEP_PIXELS, -_STEP_PIXELS)
    southward = _gradient(surface[:, inner])
    eastward = _gradient(surface[inner].T).T
    slope = np.degrees(np.arctan(np.hypot(southward, eastward)))
    images = {"elevation": surface[inner, inner].astype(np.float32), "slope": slope.astype(np.float32)}
    if grid.is_coarse:
        return {name: coarse.block_mean(values, grid.factor) for name, values in images.items()}
    return images


def _read_surface(scenes: Sequence[Scene], grid: PixelGrid, network: Network) -> NDArray[np.float64]:
    """Heights, interpolated bilinearly. Where files overlap, the newest counts."""
    surface = np.full(grid.shape, np.nan)
    total = np.zeros(grid.shape)
    weight = np.zeros(grid.shape)
    has_centre = np.zeros(grid.shape, bool)
    inspection = guards.Inspection(SENSOR, partial(_judge, network))
    for scene in sorted(scenes, key=lambda scene: (scene.time, scene.id)):
        with naming(scene):
            sums = read_bilinear(scene.assets["elevation"], grid, network, partial(_heights, scene, inspection))
        is_surrounded = sums.weight > 1 - 1e-6
        np.divide(sums.total, sums.weight, out=surface, where=is_surrounded)
        total += sums.total
        weight += sums.weight
        has_centre |= sums.has_centre
    inspection.conclude(scenes)
    # Where no one file surrounds a centre, the files on either side of the edge share it.
    np.divide(total, weight, out=surface, where=np.isnan(surface) & has_centre)
    return surface


def _heights(scene: Scene, inspection: guards.Inspection, raw: RawWindow) -> RawWindow:
    if guards.out_of_range(_ELEVATION, guards.evidence(raw)):
        inspection.suspect(scene)
    return raw.within(_HEIGHTS.lowest, _HEIGHTS.highest)


def _judge(network: Network, scene: Scene) -> str | None:
    with naming(scene):
        heights = guards.evidence(read_sample(scene.assets["elevation"], network))
    return None if guards.is_sliver(heights) else guards.out_of_range(_ELEVATION, heights)


def _gradient(surface: NDArray[np.float64]) -> NDArray[np.float64]:
    """Rise over run down the rows, less the halo: central, or one-sided where the data ends."""
    rises = (surface[_STEP_PIXELS:] - surface[:-_STEP_PIXELS]) / _STEP_METRES
    behind = rises[:-_STEP_PIXELS]
    ahead = rises[_STEP_PIXELS:]
    return np.where(np.isnan(behind), ahead, np.where(np.isnan(ahead), behind, (behind + ahead) / 2))
