"""Sentinel-1: the monthly median of one pass direction, in dB."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from types import MappingProxyType

import numpy as np
import shapely

from prestomap.stac import coarse
from prestomap.stac.bands import RADAR, RADAR_COUNT
from prestomap.stac.errors import SourceError, UnusableItemError
from prestomap.stac.item import Item
from prestomap.stac.parts import in_parts
from prestomap.stac.raster import Lookup, Mask, PixelGrid, Pixels, RawWindow, pick, read_native, read_sample
from prestomap.stac.scene import Scene
from prestomap.stac.sensor import CompositeRequest, Cost, Sensor, ValidRange, Variable
from prestomap.stac.settings import Network, RadarSource
from prestomap.stac.sources import guards
from prestomap.stac.sources.median import SortableWindow, median_of_passes
from prestomap.stac.sources.passes import group_passes, naming, readers

UNCALIBRATED = (
    "GRD holds uncalibrated amplitudes in radar geometry, and their logarithm is not backscatter. "
    "Use a calibrated, terrain-corrected collection, such as the Planetary Computer's `sentinel-1-rtc`."
)
_UNITS = {"db": "dB", "decibel": "dB", "linear": "linear", "power": "linear", "1": "linear", "m2/m2": "linear"}


_VALID_RANGE = ValidRange(-55.0, 15.0, "dB", "Check the source's `units`, and that it is calibrated.")
# In dB. The sensor's noise is near -25, and what is far below it is the border of a scene. Above is only fill.
_MEASURABLE = {"VV": (-40.0, 39.9), "VH": (-55.0, 39.9)}
# A small file can be mostly border, so nearly all of it must be out of range.
_NEARLY_ALL = 0.95


def _polarisation(name: str) -> Variable:
    attributes = {"long_name": f"Sentinel-1 {name} backscatter", "units": "dB"}
    return Variable(name, "int16", 0.01, attributes, valid_range=_VALID_RANGE)


_POLARISATIONS = {name: _polarisation(name) for name in RADAR}


class RadarSensor(Sensor):
    name = "s1"
    title = "Sentinel-1"
    credit = "Contains modified Copernicus Sentinel data."
    variables = (
        *_POLARISATIONS.values(),
        Variable(RADAR_COUNT, "uint8", None, {"long_name": "Sentinel-1 passes", "units": "1"}, is_count=True),
    )
    is_imagery = True
    has_directions = True
    cost = Cost(stored_bytes=2.8, read_bytes=6.7, seconds=0.16, typical_passes=2.5, scene_pixels=4.0e8)
    for_holes = "Heads learn without it there. For one model everywhere, set `s1: null`, or give your own `catalog`."
    refused_collections = MappingProxyType({"sentinel-1-grd": UNCALIBRATED})

    def harmonise(self, item: Item, source: RadarSource) -> Scene:
        # RTC items call their product type GRD too. Calibration tables that are yet to be applied tell the two apart.
        if any(key.startswith("schema-calibration") for key in item.assets):
            raise SourceError(f"{item.id}: {UNCALIBRATED}")
        mode = item.text("sar:instrument_mode") or "IW"
        if mode.upper() != "IW":
            raise UnusableItemError(f"its mode is {mode}, not IW")
        polarisations = re.findall("[HV]{2}", item.text("sar:polarizations").upper()) or RADAR
        if not set(RADAR) <= set(polarisations):
            raise UnusableItemError(f"its polarisation is {'+'.join(polarisations)}, not VV+VH")
        assets = item.mapped_assets(source)
        for name, asset in assets.items():
            units = _UNITS.get((asset.units or "linear").lower())
            if units is None:
                raise UnusableItemError(f"its units are `{asset.units}`; set the source's `units` to `linear` or `dB`")
            assets[name] = asset.model_copy(update={"units": units})
        return item.scene(assets, direction=item.text("sat:orbit_state").lower() or "unknown")

    def fixed_direction(self, source: RadarSource) -> str | None:
        return None if source.direction == "auto" else source.direction

    def better_direction(self, scenes: Sequence[Scene], area: shapely.Geometry) -> str | None:
        return better_direction(scenes, area)

    def composite(self, request: CompositeRequest) -> dict[str, Pixels]:
        return in_parts(request, lambda part: composite(part.scenes, part.grid, part.network, part.directions))


SENSOR = RadarSensor()


def better_direction(scenes: Sequence[Scene], area: shapely.Geometry) -> str | None:
    """The direction that covers more of the area in more months; at a draw the one with more passes; or None."""
    touching = [scene for scene in scenes if scene.footprint.intersection(area).area > 0]

    def times_covered(groups: list[list[Scene]]) -> float:
        footprints = [shapely.union_all([scene.footprint for scene in group]) for group in groups]
        covered = sum(footprint.intersection(area).area for footprint in footprints)
        return float(round(covered / area.area, 1))

    def coverage(direction: str) -> tuple[float, float]:
        in_direction = [scene for scene in touching if scene.direction == direction]
        in_direction.sort(key=lambda scene: scene.time)
        months = [list(group) for _, group in groupby(in_direction, lambda scene: scene.month)]
        return times_covered(months), times_covered(group_passes(in_direction, epsg=0))

    return max(sorted({scene.direction for scene in touching}), key=coverage, default=None)


def composite(
    scenes: Sequence[Scene], grid: PixelGrid, network: Network, directions: Mapping[str, Mask]
) -> dict[str, Pixels]:
    """VV, VH and the number of passes. `directions` says at which pixels each direction is the one to use."""
    usable = {
        scene.id: directions[scene.direction] & grid.within(scene.reach)
        for scene in scenes
        if scene.direction in directions
    }
    useful = [scene for scene in scenes if scene.id in usable and usable[scene.id].any()]

    inspection = guards.Inspection(SENSOR, partial(_judge, network))
    with readers(useful, grid, network) as pool:
        futures = {
            (scene.id, name): pool.submit(_read_decibels, scene, name, grid, network, inspection)
            for scene in useful
            for name in RADAR
        }
        windows = {key: future.result() for key, future in futures.items()}
        inspection.conclude(useful)
        for scene in useful:  # VH can be low of itself, so it is VV that shows a border.
            vv = windows[scene.id, "VV"]
            usable[scene.id] &= pick(np.isfinite(vv.values), vv.lookup.rows, vv.lookup.columns)
        passes = group_passes(useful, grid.epsg)
        medians, count = median_of_passes(
            passes, RADAR, lambda scene, name: windows[scene.id, name], usable, grid, pool
        )
    return medians | {RADAR_COUNT: count}


def _read_decibels(
    scene: Scene, polarisation: str, grid: PixelGrid, network: Network, inspection: guards.Inspection
) -> SortableWindow:
    """On a coarse grid the mean is of power. A mean of decibels is lower, so a file in dB has no useful overviews."""
    asset = scene.assets[polarisation]
    is_in_decibels = asset.units == "dB"
    with naming(scene):
        if grid.is_coarse and not is_in_decibels:
            raw, lookup = coarse.read_overview(asset, grid, network)
        else:
            raw, lookup = read_native(asset, grid.finest, network)
    inspection.check_ground(scene, polarisation, lookup.ground)
    if _finding(scene, polarisation, guards.evidence(raw)):
        inspection.suspect(scene)

    values = _measurements(raw, polarisation, is_in_decibels)
    if not grid.is_coarse:
        return SortableWindow.of(values if is_in_decibels else _decibels(values), lookup)
    power = np.power(10, values / 10, dtype=np.float32) if is_in_decibels else values
    mean_power = coarse.average(RawWindow(power, np.isfinite(power), scale=1, offset=0), lookup, grid.factor)
    return SortableWindow.of(_decibels(mean_power), Lookup.identity(grid))


def _measurements(raw: RawWindow, polarisation: str, is_in_decibels: bool) -> Pixels:
    """A window in its own units, and NaN for the border and for the patches of zeros that scenes do not flag."""
    limits = _MEASURABLE[polarisation]
    if is_in_decibels:
        return raw._replace(valid=raw.valid & (raw.stored != 0)).within(*limits).physical()
    return raw.within(*(10 ** (limit / 10) for limit in limits)).physical()


def _finding(scene: Scene, polarisation: str, values: Pixels) -> str | None:
    """What is wrong with some values in the asset's units."""
    if scene.assets[polarisation].units == "dB":
        if guards.mostly((values > 0) & (values < 1), values):
            return f"{polarisation} looks like power, not dB. Set `units: linear`."
        decibels = values
    else:
        if guards.mostly((values < -1) & (values > -100), values):
            return f"{polarisation} is negative, so it is in dB already. Set `units: dB`."
        decibels = _decibels(np.where(values > 0, values, np.nan))
    return guards.out_of_range(_POLARISATIONS[polarisation], decibels, share=_NEARLY_ALL)


def _judge(network: Network, scene: Scene) -> str | None:
    for polarisation in RADAR:
        with naming(scene):
            values = guards.evidence(read_sample(scene.assets[polarisation], network))
        finding = None if guards.is_sliver(values) else _finding(scene, polarisation, values)
        if finding:
            return finding
    return None


def _decibels(power: Pixels) -> Pixels:
    decibels: Pixels = 10 * np.log10(power)
    return decibels
