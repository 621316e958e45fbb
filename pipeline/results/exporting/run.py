"""`export`: every layer of every file's square, then the collection."""

import logging
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from prestomap.pipeline.errors import JobError, StaleError
from prestomap.pipeline.job.schema import check_output_url
from prestomap.pipeline.results.exporting import cog
from prestomap.pipeline.results.exporting.catalog import COLLECTION, model_items, write_collection
from prestomap.pipeline.results.exporting.confidence import exportable_layers
from prestomap.pipeline.results.exporting.tiles import ExportTile, export_tiles
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.runtime.progress import counted
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.output import FORMAT_VERSION, Output
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import Records
from prestomap.pipeline.storage.store import Store

log = logging.getLogger(__name__)

_MARKER = "prestomap-export.json"


@dataclass(frozen=True)
class Export:
    collection: str
    files: list[str]
    written: int

    def __str__(self) -> str:
        return f"{counted(len(self.files), 'GeoTIFF')}, listed in {self.collection}"


class _Marker(BaseModel):
    """What a folder holds: by CRS ("" for each zone's own) its `layers`, and the version of each map among them."""

    format_version: int = FORMAT_VERSION
    content: str
    versions: dict[str, str] = {}
    layers: dict[str, list[str]] = {}

    def is_of(self, maps: PublishedMaps) -> bool:
        """Other maps may have been added to the job since."""
        entries = maps.store.manifest.entries
        are_same = [name in entries and entries[name].version == version for name, version in self.versions.items()]
        return all(are_same) if are_same else self.content == maps.store.manifest.attributes["content"]


@dataclass(frozen=True)
class _CogTask(Task[Store, None]):
    export_tile: ExportTile
    layer: Layer

    def describe(self, result: str) -> str:
        return f"Writing {self.export_tile.file(self.layer)}"

    @property
    def scratch_bytes(self) -> int:
        """The file is made twice, and may not compress."""
        bands = len(self.layer.extra_coords) or 1
        return 2 * math.prod(self.export_tile.box.shape) * bands * np.dtype(self.layer.dtype).itemsize

    def run(self, shared: Store) -> None:
        with self.recorded.writing() as writer:
            cog.write_cog(self.export_tile, self.layer, shared, writer)


def export_maps(maps: PublishedMaps, to: str | Path | None, layers: Sequence[str], crs: str | None) -> Export:
    """It adds to an earlier export of the same maps, and writes no file of that again."""
    store = maps.store
    exportable = exportable_layers(store)
    wanted = _wanted_layers(exportable, layers)
    asked = export_tiles(maps, crs)
    folder, marker = _claim(maps, to)
    before = folder.read(_MARKER)
    key = f"EPSG:{asked[0].epsg}" if crs else ""
    marker.layers[key] = list(dict.fromkeys([*marker.layers.get(key, ()), *(layer.name for layer in wanted)]))
    files = {
        tile: [exportable.get(name) or store.named(name) for name in layer_names]
        for key, layer_names in marker.layers.items()
        for tile in export_tiles(maps, key or None)
    }
    products = {layer.product for tile_layers in files.values() for layer in tile_layers}
    models = model_items(maps, products)  # Before anything is written, as a model may turn out to be lost.
    marker.versions = {product: maps.version(product) for product in products}
    folder.write(_MARKER, marker.model_dump_json(indent=1).encode())

    tasks = _due_tasks(maps, folder, files)
    step = Step("export", len(tasks), "files", quiet=True, advice="Try again.", work=Work.MAPS)
    run_tasks(maps.run, step, tasks, store)
    try:
        maps.check_unchanged()
    except StaleError:
        _take_back(folder, tasks, before)
        raise
    write_collection(maps, files, models, folder)
    if not to:
        folder = _give_usual_name(maps, folder)
    paths = [folder.url(tile.file(layer)) for tile in asked for layer in wanted]
    return Export(folder.url(COLLECTION), paths, len(tasks))


def _wanted_layers(exportable: Mapping[str, Layer], asked: Sequence[str]) -> list[Layer]:
    unknown = [name for name in asked if name not in exportable]
    if unknown:
        raise JobError(f"--layers has {unknown[0]}. Use {', '.join(exportable)}.")
    if not asked:
        return [layer for layer in exportable.values() if layer.role != "unsmoothed"]
    layers = {name: exportable[name] for name in asked}
    if any(layer.role == "embedding" for layer in layers.values()):
        layers |= {name: layer for name, layer in exportable.items() if layer.role == "scale"}
    return list(layers.values())


def _due_tasks(maps: PublishedMaps, folder: Output, files: Mapping[ExportTile, Sequence[Layer]]) -> list[_CogTask]:
    records = Records(folder, names.EXPORT_RECORDS)
    sizes = folder.sizes("")
    tasks = []
    for tile, layers in files.items():
        for layer in layers:
            provenance = Provenance.of({"the map": maps.version(layer.product), "`region`": tile.box})
            results = records.expect(f"{tile.name}/{layer.name}", provenance)
            for file, written in results.record.files.copy().items():
                fault = written.fault(sizes.get(file))
                if fault:
                    log.warning("%s %s, and is written again.", folder.url(file), fault)
                    results.record.lose(file, fault)
            if results.stale():
                tasks.append(_CogTask(tile, layer, results=results))
    return tasks


def _take_back(folder: Output, tasks: Sequence[_CogTask], marker: bytes | None) -> None:
    """Leave the folder as it was before, as these tasks' files may mix two versions."""
    for task in tasks:
        task.recorded.records.remove(task.recorded.key)
    if marker:
        folder.write(_MARKER, marker)
    else:
        folder.remove_file(_MARKER)


def _claim(maps: PublishedMaps, to: str | Path | None) -> tuple[Output, _Marker]:
    """A folder never mixes two versions of a map. Beside an export of another, a new one is made under its own name."""
    content = maps.store.manifest.attributes["content"]
    if to:
        try:
            check_output_url(str(to))
        except ValueError as error:
            raise JobError(f"--to: {error}.") from None
        candidates = [Output(str(to) if "://" in str(to) else str(Path(to).resolve()))]
    else:
        usual = names.export(maps.period)
        candidates = [maps.output.below(usual), maps.output.below(f"{usual}-{content[:8]}")]
    for folder in candidates:
        marker = folder.load(_MARKER, _Marker.model_validate_json)
        if marker and marker.is_of(maps):
            return folder, marker
        if not folder.children():
            return folder, _Marker(content=content)
    raise JobError(f"{folder.root} already holds something else, or other maps. Name a new or empty folder with --to.")


def _give_usual_name(maps: PublishedMaps, folder: Output) -> Output:
    """Once it is whole, and only on a disk: in an object store nothing is moved."""
    output = maps.output
    usual = names.export(maps.period)
    if folder.root == output.url(usual) or not output.is_local:
        return folder
    retired = f"{names.RETIRED}/export-{maps.period}-{secrets.token_hex(4)}"
    output.rename(usual, retired)
    output.rename(folder.root.removeprefix(f"{output.root}/"), usual)
    log.info("The export of the earlier maps has moved to %s.", output.url(retired))
    return output.below(usual)
