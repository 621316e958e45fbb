"""What a mask is made from: polygons, land cover, another job's map or a raster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from pooch import file_hash

from prestomap.pipeline.cube.composite import Composite
from prestomap.pipeline.cube.recipes import Deal, Dealer
from prestomap.pipeline.cube.scene_index import SceneIndex
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.fingerprint import digest, fingerprint
from prestomap.pipeline.grid import Block, ClippedTile, Tile
from prestomap.pipeline.job.schema import Mask as MaskSettings
from prestomap.pipeline.job.schema import Sources
from prestomap.pipeline.labels.region import read_mask_polygons
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.arrays import ZoneArrays
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.versions import open_published
from prestomap.stac.item import asset_at
from prestomap.stac.opening import with_dataset
from prestomap.stac.raster import Pixels, read_nearest
from prestomap.stac.scene import Asset
from prestomap.stac.settings import LandcoverSource, Network
from prestomap.stac.stamps import asset_stamp

# A local raster up to this size is known by its content, and any other by its stamp.
_MOST_BYTES_HASHED = 256 * 2**20
_MARGIN_DEGREES = 0.001
_BLOCK_MARGIN_DEGREES = 0.01


class TileValues(NamedTuple):
    """The fingerprint of the values that a tile's mask is made from, and the function that reads them as (y, x)."""

    fingerprint: str
    read: Callable[[], Pixels]


@dataclass(frozen=True)
class BlockValues(ABC):
    """What a worker needs of the origin for one block, and the `fingerprint` of that."""

    fingerprint: str

    @abstractmethod
    def of(self, tiles: Sequence[ClippedTile]) -> list[TileValues]: ...

    def near(self, part: Block) -> "BlockValues":
        """Without what some of the block's tiles do not need."""
        return self


class Origin(NamedTuple):
    """`codes` are the values to keep. Without any, all but 0 are."""

    in_block: Callable[[Block], BlockValues]
    codes: list[float]


def origin_of(run: Run, settings: MaskSettings) -> Origin:
    if settings.landcover:
        return _of_landcover(run, settings, settings.landcover)
    if settings.file:
        return _of_polygons(run, settings)
    return _of_map(run, settings) if settings.map else _of_raster(run, settings)


@dataclass(frozen=True)
class _Polygons(BlockValues):
    """A tile's fingerprint is that of the polygons that touch it, so editing one makes only its own tiles again."""

    polygons: NDArray[Any]

    def of(self, tiles: Sequence[ClippedTile]) -> list[TileValues]:
        tree = shapely.STRtree(self.polygons)
        values = []
        for tile in (clipped.tile for clipped in tiles):
            around = tile.zone.degrees(*tile.bounds).buffer(_MARGIN_DEGREES, join_style="mitre")
            parts = shapely.intersection(self.polygons[tree.query(around, "intersects")], around)
            parts = parts[shapely.area(parts) > 0]
            outlines = sorted(shapely.to_wkt(shapely.normalize(parts), rounding_precision=8))
            values.append(TileValues(fingerprint(outlines), partial(_read_polygons, parts, tile)))
        return values

    def near(self, part: Block) -> BlockValues:
        is_near = shapely.intersects(_around(part), shapely.envelope(self.polygons))
        return _Polygons(self.fingerprint, self.polygons[is_near])


def _around(block: Block) -> shapely.Geometry:
    return block.extent.zone.degrees(*block.tight_extent.bounds).buffer(_BLOCK_MARGIN_DEGREES, join_style="mitre")


def _of_polygons(run: Run, settings: MaskSettings) -> Origin:
    polygons = read_mask_polygons(Path(run.job.locate(str(settings.file))), settings)
    tree = shapely.STRtree(polygons)

    def in_block(block: Block) -> BlockValues:
        around = _around(block)
        parts = polygons[np.sort(tree.query(around, "intersects"))]
        reaches_out = ~shapely.contains(around, parts)
        parts[reaches_out] = shapely.intersection(parts[reaches_out], around)
        return _Polygons(digest(b"".join(shapely.to_wkb(parts))), parts)

    return Origin(in_block, [])


def _read_polygons(polygons: NDArray[Any], tile: Tile) -> Pixels:
    """1 where a polygon holds the pixel's centre."""
    from rasterio.features import rasterize
    from rasterio.transform import from_bounds

    if not len(polygons):
        return np.zeros(tile.box.shape, np.float32)
    transform = from_bounds(*tile.bounds, tile.size, tile.size)
    return np.asarray(rasterize(list(tile.zone.project(polygons)), tile.box.shape, transform=transform), np.float32)


@dataclass(frozen=True)
class _Landcover(BlockValues):
    dealer: Dealer
    network: Network

    def of(self, tiles: Sequence[ClippedTile]) -> list[TileValues]:
        return [
            TileValues(composite.fingerprint, partial(read_landcover, composite, self.network))
            for [composite] in Deal(self.dealer, tiles).composites()
        ]


def _of_landcover(run: Run, settings: MaskSettings, source: LandcoverSource) -> Origin:
    job = run.job
    [variable] = source.sensor.variables
    codes = _codes(settings.classes, dict(enumerate(variable.classes)))
    middle = job.period.model_copy(update={"start": job.period.start + job.period.months // 2, "months": 1})
    aside = run.aside(job.only(Sources.of_landcover(source), middle), run.output.below(names.MASK), run.grid)
    scenes = SceneIndex(aside, "never")
    return Origin(lambda block: _Landcover(scenes.fingerprint(block), scenes.dealer, job.network), codes)


def read_landcover(composite: Composite, network: Network) -> Pixels:
    [classes] = composite.read(composite.tile.box, network).values.values()
    return classes


@dataclass(frozen=True)
class _Whole(BlockValues):
    """A map or a raster, which has one fingerprint for all tiles."""

    read: Callable[[Tile], Pixels]

    def of(self, tiles: Sequence[ClippedTile]) -> list[TileValues]:
        return [TileValues(self.fingerprint, partial(self.read, clipped.tile)) for clipped in tiles]


def _of_map(run: Run, settings: MaskSettings) -> Origin:
    store = open_published(run.job.locate(str(settings.map)))
    layer = store.named(str(settings.name))
    if layer.extra_dim or any(zone not in store.zones for zone in run.grid.extents):
        raise JobError(
            f"The mask needs a map of one class a pixel, in this job's zones and resolution, and `{settings.name}` of "
            f"{settings.map} is not one. Export it, and use it as a `raster`."
        )
    made_from = fingerprint(store.manifest.entries[layer.product].version, layer.name)
    codes = _codes(settings.classes, layer.class_names)
    return Origin(lambda block: _Whole(made_from, partial(_read_map, store.zones[block.extent.zone], layer)), codes)


def _read_map(arrays: ZoneArrays, layer: Layer, tile: Tile) -> Pixels:
    from prestomap.pipeline.storage import datasets  # dask is slow to import, and no other stage of the cube needs it.

    return datasets.read(arrays, layer, tile.box)


def _of_raster(run: Run, settings: MaskSettings) -> Origin:
    network = run.job.network
    asset = asset_at(run.job.locate(str(settings.raster)))
    shape = with_dataset(asset, network, lambda dataset: dataset.shape)
    path = Path(asset.href)
    if path.is_file() and path.stat().st_size <= _MOST_BYTES_HASHED:
        made_from = fingerprint(file_hash(path))
    else:
        made_from = fingerprint(asset.href, asset_stamp(asset, network), shape)
    return Origin(lambda block: _Whole(made_from, partial(_read_raster, asset, network)), _codes(settings.classes, {}))


def _read_raster(asset: Asset, network: Network, tile: Tile) -> Pixels:
    return read_nearest(asset, tile.pixel_grid(), network)


def _codes(wanted: tuple[str, ...], legend: dict[int, str]) -> list[float]:
    known = {name.casefold(): code for code, name in legend.items()} | {str(code): code for code in legend}
    try:
        return [known[name.casefold()] if legend else float(name) for name in wanted]
    except (KeyError, ValueError):
        raise JobError(
            f"`mask.classes` is {', '.join(wanted)}. Use {', '.join(legend.values()) or 'numbers'}."
        ) from None
