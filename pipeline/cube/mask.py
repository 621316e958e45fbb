"""Mask: which pixels of each tile the job is limited to. A tile with none is neither read nor mapped."""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from pooch import file_hash

from prestomap.pipeline.cube.composite import Composite
from prestomap.pipeline.cube.scene_index import SceneIndex
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Block, Box, ClippedTile, Tile, TileFingerprints, Zone
from prestomap.pipeline.job.schema import Mask as MaskSettings
from prestomap.pipeline.job.schema import Sources
from prestomap.pipeline.labels.region import read_mask_polygons
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.arrays import ZoneArrays
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import Records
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


def _record_key(tile: Tile) -> str:
    return str(tile.sheet())


@dataclass(frozen=True)
class MaskFiles:
    """What a worker needs in order to read a tile's mask. Without a mask `output` is None."""

    output: Output | None

    def pixels(self, clipped: ClippedTile) -> NDArray[np.bool_]:
        """(y, x): the pixels to work on."""
        if self.output is None:
            return clipped.mask()
        tile = clipped.tile
        records = Records(self.output, names.MASK_RECORDS)
        bits = np.frombuffer(records.load(_record_key(tile), names.mask_tile(tile), zlib.decompress), np.uint8)
        return np.unpackbits(bits, count=tile.size**2).reshape(tile.size, -1).astype(bool)


@dataclass(frozen=True)
class Mask:
    """The driver's view: a fingerprint for each tile that has a pixel to work on, and about what `share` of all do."""

    files: MaskFiles
    fingerprints: TileFingerprints | None = None
    share: float = 1

    def keeps(self, tile: Tile) -> bool:
        return self.fingerprint(tile.zone, tile.box) != ""

    def fingerprint(self, zone: Zone, box: Box) -> str | None:
        return self.fingerprints.of_box(zone, box) if self.fingerprints else None

    def of_region(self) -> str | None:
        return self.fingerprints.of_region() if self.fingerprints else None


NO_MASK = Mask(MaskFiles(None))


class _TileValues(NamedTuple):
    """The fingerprint of the values that a tile's mask is made from, and the function that reads them as (y, x)."""

    clipped: ClippedTile
    fingerprint: str
    read: Callable[[], Pixels]


class _Origin(NamedTuple):
    """`codes` are the values to keep. Without any, all but 0 are."""

    tiles: Callable[[Block], Iterator[_TileValues]]
    codes: list[float]


@dataclass(frozen=True)
class _MaskTask(Task[Sequence[float], None]):
    """Its results are a sheet's tiles, by name."""

    tiles: Mapping[str, _TileValues]

    def describe(self, result: str) -> str:
        return f"The mask of {self.tiles[result].clipped.tile}"

    def units(self, results: Sequence[str]) -> int:
        return len(results)

    def run(self, shared: Sequence[float]) -> None:
        stale = self.recorded.stale()
        with self.recorded.writing(stale.keys()) as writer:
            for name in stale:
                clipped, _, read = self.tiles[name]
                values = read()
                kept = (np.isin(values, shared) if shared else np.nan_to_num(values) != 0) & clipped.mask()
                bits = np.packbits(kept).tobytes()
                writer.write(names.mask_tile(clipped.tile), zlib.compress(bits), [name])
                writer.details(name).update(pixels=int(kept.sum()), content=hashlib.sha256(bits).hexdigest()[:16])


def make_mask(run: Run) -> Mask:
    settings = run.job.mask
    if settings is None:
        return NO_MASK
    origin = _origin(run, settings)
    records = Records(run.output, names.MASK_RECORDS)
    run_tasks(run, Step("mask", len(run.grid), "tiles"), _tasks(run, origin, records), origin.codes)
    run.stop_if_stale("mask")

    fingerprints = TileFingerprints(run.grid)
    total = 0
    for key, tiles in groupby(run.grid.each_tile(), _record_key):
        record = records.read(key)
        for tile in tiles:
            details = record.entries[tile.name].details
            total += details["pixels"]
            if details["pixels"]:
                fingerprints[tile] = details["content"]
    if not total:
        classes = ", ".join(settings.classes) or ("all" if settings.file else "all but 0")
        raise JobError(f"The mask keeps no pixel of the region. Check where it lies, and its `classes` ({classes}).")
    return Mask(MaskFiles(run.output), fingerprints, min(1, total / run.grid.pixels))


def _tasks(run: Run, origin: _Origin, records: Records) -> Iterator[_MaskTask]:
    for block in run.grid.blocks:
        for key, sheet in groupby(origin.tiles(block), lambda values: _record_key(values.clipped.tile)):
            tiles = {values.clipped.tile.name: values for values in sheet}
            wanted = {}
            for name, values in tiles.items():
                inputs = {
                    "what it is made from": values.fingerprint,
                    "`mask.classes`": origin.codes,
                    "`region`": values.clipped.outline_text,
                }
                wanted[name] = Provenance.of(inputs, redone=run.redo.mark("mask"))
            yield _MaskTask(tiles, results=records.expect(key, wanted))


def _origin(run: Run, settings: MaskSettings) -> _Origin:
    if settings.landcover:
        return _of_landcover(run, settings, settings.landcover)
    if settings.file:
        return _of_polygons(run, settings)
    return _of_map(run, settings) if settings.map else _of_raster(run, settings)


def _of_polygons(run: Run, settings: MaskSettings) -> _Origin:
    """A tile's fingerprint is that of the polygons that touch it, so editing one makes only its own tiles again."""
    polygons = read_mask_polygons(Path(run.job.locate(str(settings.file))), settings)
    tree = shapely.STRtree(polygons)

    def tiles(block: Block) -> Iterator[_TileValues]:
        for clipped in block.clipped_tiles():
            tile = clipped.tile
            around = tile.zone.degrees(*tile.bounds).buffer(_MARGIN_DEGREES, join_style="mitre")
            parts = shapely.intersection(polygons[tree.query(around, "intersects")], around)
            parts = parts[shapely.area(parts) > 0]
            outlines = sorted(shapely.to_wkt(shapely.normalize(parts), rounding_precision=8))
            yield _TileValues(clipped, fingerprint(outlines), partial(_read_polygons, parts, tile))

    return _Origin(tiles, [])


def _read_polygons(polygons: NDArray[Any], tile: Tile) -> Pixels:
    """1 where a polygon holds the pixel's centre."""
    from rasterio.features import rasterize
    from rasterio.transform import from_bounds

    if not len(polygons):
        return np.zeros(tile.box.shape, np.float32)
    transform = from_bounds(*tile.bounds, tile.size, tile.size)
    return np.asarray(rasterize(list(tile.zone.project(polygons)), tile.box.shape, transform=transform), np.float32)


def _of_landcover(run: Run, settings: MaskSettings, source: LandcoverSource) -> _Origin:
    job = run.job
    [variable] = source.sensor.variables
    codes = _codes(settings.classes, dict(enumerate(variable.classes)))
    middle = job.period.model_copy(update={"start": job.period.start + job.period.months // 2, "months": 1})
    aside = run.aside(job.only(Sources.of_landcover(source), middle), run.output.below(names.MASK), run.grid)
    scenes = SceneIndex(aside, "never")

    def tiles(block: Block) -> Iterator[_TileValues]:
        for clipped, [composite] in scenes.composites(block):
            yield _TileValues(clipped, composite.fingerprint, partial(read_landcover, composite, job.network))

    return _Origin(tiles, codes)


def read_landcover(composite: Composite, network: Network) -> Pixels:
    [classes] = composite.read(composite.tile.box, network).values.values()
    return classes


def _of_map(run: Run, settings: MaskSettings) -> _Origin:
    store = open_published(run.job.locate(str(settings.map)))
    layer = store.named(str(settings.name))
    if layer.extra_dim or any(zone not in store.zones for zone in run.grid.extents):
        raise JobError(
            f"The mask needs a map of one class a pixel, in this job's zones and resolution, and `{settings.name}` of "
            f"{settings.map} is not one. Export it, and use it as a `raster`."
        )
    made_from = fingerprint(store.manifest.entries[layer.product].version, layer.name)

    def tiles(block: Block) -> Iterator[_TileValues]:
        arrays = store.zones[block.extent.zone]
        for clipped in block.clipped_tiles():
            yield _TileValues(clipped, made_from, partial(_read_map, arrays, layer, clipped.tile))

    return _Origin(tiles, _codes(settings.classes, layer.class_names))


def _read_map(arrays: ZoneArrays, layer: Layer, tile: Tile) -> Pixels:
    from prestomap.pipeline.storage import datasets  # dask is slow to import, and no other stage of the cube needs it.

    return datasets.read(arrays, layer, tile.box)


def _of_raster(run: Run, settings: MaskSettings) -> _Origin:
    network = run.job.network
    asset = asset_at(run.job.locate(str(settings.raster)))
    shape = with_dataset(asset, network, lambda dataset: dataset.shape)
    path = Path(asset.href)
    if path.is_file() and path.stat().st_size <= _MOST_BYTES_HASHED:
        made_from = fingerprint(file_hash(path))
    else:
        made_from = fingerprint(asset.href, asset_stamp(asset, network), shape)

    def tiles(block: Block) -> Iterator[_TileValues]:
        for clipped in block.clipped_tiles():
            yield _TileValues(clipped, made_from, partial(_read_raster, asset, network, clipped.tile))

    return _Origin(tiles, _codes(settings.classes, {}))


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
