"""Sentinel-2 L2A: the monthly median of clear passes, as reflectance."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple, cast

import numpy as np

from prestomap.stac import coarse
from prestomap.stac.bands import OPTICAL, OPTICAL_COUNT, SCL
from prestomap.stac.errors import SourceError, UnusableItemError
from prestomap.stac.item import Item
from prestomap.stac.parts import in_parts
from prestomap.stac.providers import processing_baseline, reflectance_offset
from prestomap.stac.raster import (
    Ground,
    Lookup,
    Mask,
    PixelGrid,
    Pixels,
    RawWindow,
    Squares,
    pick,
    read_native,
    read_sample,
)
from prestomap.stac.scene import Asset, Scene
from prestomap.stac.search import TOO_CLOUDY
from prestomap.stac.sensor import CompositeRequest, Cost, Sensor, ValidRange, Variable
from prestomap.stac.settings import AssetMap, Network, OpticalSource
from prestomap.stac.sources import guards
from prestomap.stac.sources.median import SortableWindow, median_of_passes
from prestomap.stac.sources.passes import group_passes, naming, readers

CLOUD_AND_SHADOW = (3, 8, 9, 10)
# Dark areas, vegetation, bare land, water, unclassified and snow. A code that is not known is not clear.
CLEAR = (2, 4, 5, 6, 7, 11)
# The classes in which a band's reflectance can come out as zero. Under a low sun, blue does so over plants too.
_DARK = (2, 6)
_DARK_IN_BLUE = (2, 4, 6)
_SCALE = 1e-4
# With the offset, the number 1 along a swath's edge is -0.0999. The highest that is no fill is 3.2767.
_MEASURABLE = (-0.099, 3.3)
# Without the offset, 1 also stands for every reflectance of zero or less, which is usual over water.
_EDGE_OR_DARKEST = 1
# A scale this small is meant for numbers in the thousands.
_FINE_SCALE = 1e-3
_FEWEST_BAD_BANDS = 2

LEVEL_1C = "Level-1C has no scene classification to mask clouds with. Use an L2A collection, such as `sentinel-2-l2a`."


_VALID_RANGE = ValidRange(-0.05, 3.0, "reflectance", "Check the source's `scale` and `offset`.")


def _band(name: str) -> Variable:
    attributes = {"long_name": f"Sentinel-2 {name} surface reflectance", "units": "1"}
    return Variable(name, "uint16", _SCALE, attributes, valid_range=_VALID_RANGE)


_BANDS = {name: _band(name) for name in OPTICAL}


class OpticalSensor(Sensor):
    name = "s2"
    title = "Sentinel-2"
    credit = "Contains modified Copernicus Sentinel data."
    variables = (
        *_BANDS.values(),
        Variable(OPTICAL_COUNT, "uint8", None, {"long_name": "clear Sentinel-2 passes", "units": "1"}, is_count=True),
    )
    is_imagery = True
    window_pixels = 2048
    cost = Cost(stored_bytes=8.3, read_bytes=7.4, seconds=0.16, typical_passes=6.0, scene_pixels=1.0e8)
    for_holes = "Heads learn without it. `provider: earth-search` or `copernicus-data-space` may have more."
    refused_collections = MappingProxyType({"sentinel-2-l1c": LEVEL_1C})

    def harmonise(self, item: Item, source: OpticalSource) -> Scene:
        if source.max_cloud_cover < 100 and (item.number("eo:cloud_cover") or 0) > source.max_cloud_cover:
            raise UnusableItemError(TOO_CLOUDY)
        if item.text("s2:product_type", "product:type") == "S2MSI1C":
            raise SourceError(f"{item.id}: {LEVEL_1C}")
        assets = item.mapped_assets(source)
        for band, asset in assets.items():
            if band == SCL:
                scaling = {"scale": 1.0, "offset": 0.0}
            else:
                offset = _offset(item, source.mapping(band), asset)
                # Fill is 0 also where neither item nor file says so.
                scaling = {"scale": asset.scale or _SCALE, "offset": offset, "nodata": asset.nodata or 0}
            assets[band] = asset.model_copy(update=scaling)
        return item.scene(assets)

    def superseded(self, items: Sequence[Item]) -> dict[str, str]:
        oldest_first = sorted(items, key=_processing_order)
        newest = {_acquisition(item): item.id for item in oldest_first}
        successors = {item.id: newest[_acquisition(item)] for item in items}
        return {item_id: successor for item_id, successor in successors.items() if successor != item_id}

    def settings(self, source: OpticalSource) -> object:
        return source.cloud_buffer

    def composite(self, request: CompositeRequest) -> dict[str, Pixels]:
        cloud_buffer = cast(OpticalSource, request.source).cloud_buffer
        return in_parts(request, lambda part: composite(part.scenes, part.grid, part.network, cloud_buffer))


SENSOR = OpticalSensor()


def _offset(item: Item, mapping: AssetMap | None, asset: Asset) -> float:
    if mapping and mapping.offset is not None:
        return mapping.offset
    offset = reflectance_offset(item.properties, asset.offset)
    if offset is None:
        raise UnusableItemError(
            "its metadata is ambiguous about whether its pixels hold the offset of 1000; use another collection, "
            "such as `sentinel-2-c1-l2a`, or give the source's `offset` (0 or -0.1)"
        )
    return offset


def _acquisition(item: Item) -> tuple[str, ...]:
    """What every processing of the same pixels shares. Two datastrips of one tile and day are different pixels."""
    tile = item.text("s2:mgrs_tile", "grid:code").removeprefix("MGRS-")
    datastrip = item.text("s2:datastrip_id", "eopf:datastrip_id")
    sensing_start = re.search(r"_S(\d{8}T\d{6})", datastrip)
    if not (tile and sensing_start):
        return (item.id,)
    return item.text("platform").lower(), tile.zfill(5), sensing_start[1]


def _processing_order(item: Item) -> tuple[float, str, str]:
    processed = item.text("s2:generation_time", "processing:datetime")
    return processing_baseline(item.properties) or 0, processed, item.id


def composite(scenes: Sequence[Scene], grid: PixelGrid, network: Network, cloud_buffer: float = 0) -> dict[str, Pixels]:
    """The ten bands, NaN where no pass was clear, and the number of clear passes. `cloud_buffer` is in metres."""
    inspection = guards.Inspection(SENSOR, partial(_judge, network))
    with readers(scenes, grid, network) as pool:
        futures = {scene.id: pool.submit(_read_sky, scene, grid, network, cloud_buffer) for scene in scenes}
        skies = {scene_id: future.result() for scene_id, future in futures.items()}
        usable = {scene.id: skies[scene.id].clear & grid.within(scene.reach) for scene in scenes}
        useful = [scene for scene in scenes if usable[scene.id].any()]
        for scene in scenes:
            inspection.check_ground(scene, SCL, skies[scene.id].ground)

        def read(scene: Scene, band: str) -> SortableWindow | None:
            if band not in scene.assets:
                return None
            with naming(scene):
                return _read_band(scene, band, grid, network, skies[scene.id], inspection)

        # A mask that misses a grid which its item covers may be in the wrong place. A band tells.
        misplaced = [
            scene for scene in scenes if skies[scene.id].misses_the_grid and grid.within(scene.footprint).any()
        ]
        for scene in misplaced:
            read(scene, min(scene.assets))
        medians, count = median_of_passes(group_passes(useful, grid.epsg), OPTICAL, read, usable, grid, pool)
    inspection.conclude([*useful, *misplaced])
    # Dark surfaces can come out a little below zero, which would put NDVI beyond 1.
    return {band: np.maximum(values, 0, out=values) for band, values in medians.items()} | {OPTICAL_COUNT: count}


class _Sky(NamedTuple):
    """What one scene's classes say of a grid.

    Attributes:
        clear: The pixels that are wholly clear.
        is_dark: For a band, the pixels in which a reflectance of zero is to be expected.
        sparse_clear: The clear ones among a `guards.sparse` few of its 10 m pixels.
        squares: Those that have a clear pixel. No other part of a band is read.
        cell_metres: The size of the cells that this was judged by.
    """

    clear: Mask
    is_dark: Callable[[str], Mask]
    sparse_clear: Mask
    squares: Squares | None = None
    cell_metres: float = math.inf
    ground: Ground | None = None
    misses_the_grid: bool = False


def _has_class(classes: RawWindow, codes: tuple[int, ...]) -> Mask:
    return np.asarray(np.logical_or.reduce([classes.stored == code for code in codes]) & classes.valid)


def _read_sky(scene: Scene, grid: PixelGrid, network: Network, cloud_buffer: float) -> _Sky:
    """Clouds are found and widened at 10 m on any grid, and never from an overview, which drops small ones."""
    fine = grid.finest
    if SCL not in scene.assets:
        everywhere = np.ones(grid.shape, bool)
        return _Sky(everywhere, lambda band: everywhere, guards.sparse(np.ones(fine.shape, bool)))
    halo = math.ceil(cloud_buffer / fine.resolution)
    inner = slice(halo, -halo or None)
    with naming(scene):
        classes, lookup = read_native(scene.assets[SCL], fine.padded(halo) if halo else fine, network)

    def with_class(codes: tuple[int, ...]) -> Mask:
        return pick(np.pad(_has_class(classes, codes), 1), lookup.rows, lookup.columns)

    def on_grid(fine_mask: Mask) -> Mask:
        mask = fine_mask[inner, inner]
        return coarse.block_all(mask, grid.factor) if grid.is_coarse else mask

    clear = with_class(CLEAR)
    if halo:
        cloud = with_class(CLOUD_AND_SHADOW)
        if cloud.any():
            from scipy.ndimage import distance_transform_edt

            clear &= distance_transform_edt(~cloud, sampling=fine.resolution) > cloud_buffer
    return _Sky(
        clear=on_grid(clear),
        is_dark=lambda band: on_grid(with_class(_DARK_IN_BLUE if band == "B02" else _DARK)),
        sparse_clear=guards.sparse(clear[inner, inner]),
        squares=Squares.holding(clear[inner, inner]),
        cell_metres=lookup.pixel_metres,
        ground=lookup.ground,
        misses_the_grid=not classes.stored.size,
    )


def _read_band(
    scene: Scene, band: str, grid: PixelGrid, network: Network, sky: _Sky, inspection: guards.Inspection
) -> SortableWindow:
    asset = scene.assets[band]
    if grid.is_coarse:
        # An overview's pixel that is larger than the mask's cells could bring in a cloud from beyond the grid's pixel.
        raw, lookup = coarse.read_overview(asset, grid, network, min(coarse.STRADDLING_METRES, sky.cell_metres))
    else:
        raw, lookup = read_native(asset, grid, network, sky.squares)
    _inspect(scene, band, raw, lookup, sky, inspection)

    raw = raw.within(*_MEASURABLE)
    may_be_darkest = raw.scale <= _FINE_SCALE and raw.scale * _EDGE_OR_DARKEST + raw.offset >= _MEASURABLE[0]
    is_doubtful = raw.valid & (raw.stored == _EDGE_OR_DARKEST) if may_be_darkest else np.False_
    if not (grid.is_coarse or is_doubtful.any()):
        return SortableWindow.of_reflectance(raw, lookup)
    if not grid.is_coarse:
        on_grid = raw.at(lookup)
        is_edge = (on_grid.stored == _EDGE_OR_DARKEST) & ~sky.is_dark(band)
        return SortableWindow.of_reflectance(on_grid._replace(valid=on_grid.valid & ~is_edge), Lookup.identity(grid))
    means = coarse.average(raw, lookup, grid.factor)
    if is_doubtful.any():
        without_edge = coarse.average(raw._replace(valid=raw.valid & ~is_doubtful), lookup, grid.factor)
        means = np.where(sky.is_dark(band), means, without_edge)
    return SortableWindow.of(means, Lookup.identity(grid))


def _inspect(scene: Scene, band: str, raw: RawWindow, lookup: Lookup, sky: _Sky, inspection: guards.Inspection) -> None:
    inspection.check_ground(scene, band, lookup.ground)
    if raw.scale <= _FINE_SCALE and raw.stored.dtype.itemsize == 1:
        inspection.reject(scene, f"{band} has 8 bits, too few for a `scale` of {raw.scale:g}. Give its own.")
    elif raw.scale <= _FINE_SCALE and _holds_reflectance(raw):
        inspection.reject(scene, f"{band} holds reflectance, not numbers of {raw.scale:g}. Set its `scale: 1`.")
    elif raw.stored.size:
        clear = guards.evidence(raw.at(guards.sparse_lookup(lookup)))[sky.sparse_clear]
        if guards.out_of_range(_BANDS[band], clear):
            inspection.suspect(scene)


def _holds_reflectance(raw: RawWindow) -> bool:
    if raw.stored.dtype.kind != "f":
        return False
    numbers = guards.evidence(raw._replace(scale=1, offset=0))
    return guards.mostly((numbers != np.round(numbers)) & (abs(numbers) < _MEASURABLE[1]), numbers, fewest=1, share=0.9)


def _judge(network: Network, scene: Scene) -> str | None:
    """Several bands must be out of range, over most of the scene's clear pixels."""
    with naming(scene):
        samples = {name: read_sample(asset, network) for name, asset in scene.assets.items()}
    classes = samples.pop(SCL, None)
    findings = []
    for band, raw in samples.items():
        clear = raw._replace(valid=raw.valid & _has_class(classes, CLEAR)) if classes else raw
        values = guards.evidence(clear)
        finding = None if guards.is_sliver(values) else guards.out_of_range(_BANDS[band], values)
        if finding:
            findings.append(finding)
    return findings[0] if findings and len(findings) >= min(_FEWEST_BAD_BANDS, len(samples)) else None
