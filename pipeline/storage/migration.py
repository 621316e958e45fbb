"""Format 1, which release 0.1.0 wrote: reading it as it is, and bringing an output of it to format 2.

No shard is rewritten and no scene is read. Fingerprints keep their values, so what was current stays so. Every step
can be repeated, and what it replaces is deleted last, so a migration that is killed is finished by the next run.
"""

import hashlib
import json
import logging
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
import zarr
from pooch import file_hash

from prestomap.models import format1, tensor_file
from prestomap.models.card import read_card
from prestomap.models.errors import ModelError
from prestomap.pipeline.fingerprint import combined, fingerprint
from prestomap.pipeline.grid import PIXEL, Extent, Grid, Tile, Zone
from prestomap.pipeline.job.layer_names import COVERAGE, EMBEDDING, TRUE_COLOUR, MapRole, Role, layer_name
from prestomap.pipeline.job.origins import origin_keys
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.arrays import STATIC, WEATHER_GROUP, Shard
from prestomap.pipeline.storage.folder import ROOT
from prestomap.pipeline.storage.grid_file import stored_grid
from prestomap.pipeline.storage.layers import TIME, Layer, Product
from prestomap.pipeline.storage.layout import ArrayLayout, chunk_side
from prestomap.pipeline.storage.manifest import EncoderFile, LastRun, Manifest, MapEntry, ModelFile
from prestomap.pipeline.storage.metadata import FORMAT_ATTRIBUTE
from prestomap.pipeline.storage.output import FORMAT_VERSION, Output
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import SOLE, Entry, File, Record, Records
from prestomap.pipeline.storage.store import Store
from prestomap.stac.months import Month
from prestomap.stac.scene import Axes
from prestomap.stac.settings import BUILT_IN_SOURCES
from prestomap.stac.sources import weather_grid

log = logging.getLogger(__name__)

# Keys of a map that format 1 did not know.
_LATER_KEYS = {"series", "test", "group_column", "outside_labels", "seed"}

# Runs pieces of work that do not depend on each other, perhaps on a cluster.
RunAll = Callable[[Sequence[Callable[[], None]]], None]

_UNDER_WAY = "migrating"
_ASIDE = (names.MASK, names.SAMPLES, f"{names.SAMPLES}/strata")
_OLD_RECORDS = ("records/cube", "records/maps", "records/weather", "records/sites")
_WRITTEN_BY_THE_STORE = ("_FillValue", "scale_factor", "grid_mapping", "coordinates", "zarr_conventions")
_LONG_AGO = "1970-01-01T00:00:00+00:00"


def is_due(output: Output) -> bool:
    version = output.format_version()
    return version is not None and (version < FORMAT_VERSION or _UNDER_WAY in output.read_json(names.MARKER))


def migrate(output: Output, run_all: RunAll) -> None:
    """The output must be locked."""
    if not is_due(output):
        return
    log.info("Bringing %s to format %d.", output.root, FORMAT_VERSION)
    # From here on an earlier release refuses it.
    output.write_json(names.MARKER, {"format_version": FORMAT_VERSION, _UNDER_WAY: True})
    _finish_move(output)
    folders = [output, *map(output.below, _ASIDE)]
    origins = {folder: _adopt_scenes(folder) for folder in folders}
    for folder in folders:
        _convert_weather(folder, origins[folder].get("weather", ()))
    _convert_models(output)
    _convert_label_series(output)
    _convert_mask(output)
    _convert_sites(output.below(names.SAMPLES))
    _convert_chips(output)
    for name in output.children():
        if name.endswith(".zarr"):
            _convert_store(output, name, origins[output], run_all)

    old = [(folder, name) for folder in folders for name in _OLD_RECORDS] + [(output, "mask/index")]
    run_all([partial(folder.remove_folder, name) for folder, name in old if folder.children(name)])
    output.mark()


# Reading a store as it is.


def manifest_of_format_1(output: Output, name: str) -> Manifest | None:
    """None for a store in `retired/`, which stays a plain Zarr store."""
    if name.startswith(names.RETIRED):
        return None
    attributes = output.read_json(f"{name}/{ROOT}")["attributes"]
    converted = _converted_manifest(output, attributes)
    if converted:
        return converted
    groups = {zone: _attributes(output, f"{name}/{zone}/0") for zone in output.children(name) if zone != ROOT}
    groups = {zone: group for zone, group in groups.items() if "prestomap:frame" in group}
    if not groups:
        return None
    layouts = [_layout(output, name, zone, group["prestomap:frame"]) for zone, group in groups.items()]
    kind = attributes["prestomap:store"]
    manifest = Manifest(
        kind=kind,
        version=_version(attributes),
        layouts=tuple(layouts),
        products=(),
        complete=attributes["complete"],
        published=_LONG_AGO if attributes["complete"] or kind == "cube" else None,
    )
    if kind == "cube":
        return _with_sensors(manifest, output, name, attributes)
    zone, group = next(iter(groups.items()))
    return _with_maps(manifest, output, f"{name}/{zone}", attributes, group)


def _version(root: Mapping[str, Any]) -> str:
    return fingerprint(root["prestomap:store"], root.get("period"))[:12]


def _converted_manifest(output: Output, root: Mapping[str, Any]) -> Manifest | None:
    """It is saved once a store's records are converted, and before the metadata that it was read from is replaced."""
    return output.load(names.version_manifest(root["prestomap:store"], _version(root)), Manifest.model_validate_json)


def _attributes(output: Output, node: str) -> dict[str, Any]:
    return dict((output.read_json(f"{node}/{ROOT}") or {}).get("attributes", {}))


def _layout(output: Output, store: str, zone: str, frame: Mapping[str, Any]) -> ArrayLayout:
    intent = output.read_json(f"{_relayout_folder(store)}/intent.json")
    if intent and Zone(**intent["frame"]["extent"]["zone"]).name == zone:
        frame = intent["frame"]
    extent = Extent(**frame["extent"] | {"zone": Zone(**frame["extent"]["zone"])})
    cells = _attributes(output, f"{store}/{zone}/{WEATHER_GROUP}").get("prestomap:cells")
    return ArrayLayout(
        extent,
        shard_tiles=1,
        chunk=chunk_side(extent.size),
        index_first=False,
        first=Month.parse(frame["first"]) if frame["first"] else None,
        months=frame["months"],
        weather=Axes(**cells) if cells else None,
    )


def _layer(output: Output, group: str, name: str, product: str, role: Role) -> Layer | None:
    array = output.read_json(f"{group}/{name}/{ROOT}")
    if array is None or len(array["shape"]) < 2:
        return None
    stored = array["attributes"]
    attributes = {
        key: value
        for key, value in stored.items()
        if key not in _WRITTEN_BY_THE_STORE and not key.startswith(("proj:", "spatial:"))
    }
    extra_dim = array["dimension_names"][0] if len(array["shape"]) == 3 else None
    coords = []
    if extra_dim not in (None, TIME):
        coords = np.asarray(
            zarr.open_array(output.fs.get_mapper(output.url(f"{group}/{extra_dim}")), mode="r")[:]
        ).tolist()
    return Layer(
        name, product, role, array["data_type"], attributes, stored.get("scale_factor"), extra_dim, tuple(coords), None
    )


def _with_sensors(manifest: Manifest, output: Output, store: str, attributes: Mapping[str, Any]) -> Manifest:
    products = []
    weather = None
    for sensor in (source.sensor for source in BUILT_IN_SOURCES):
        for layout in manifest.layouts:
            group = f"{store}/{layout.zone.name}/{WEATHER_GROUP if sensor.has_own_grid else 0}"
            layers = [
                _layer(output, group, variable.name, sensor.name, "coverage" if variable.is_count else "value")
                for variable in sensor.variables
            ]
            if all(layers):
                product = Product(sensor.name, "", tuple(filter(None, layers)))
                if sensor.has_own_grid:
                    weather = product
                else:
                    products.append(product)
                break
    last_run = attributes.get("prestomap:last_run")
    return manifest.changed(
        products=tuple(products),
        weather=weather,
        last_run=LastRun.model_validate(last_run) if last_run else None,
        attributes={key: value for key, value in attributes.items() if key.endswith("_directions")},
    )


def _with_maps(
    manifest: Manifest, output: Output, zone: str, attributes: Mapping[str, Any], group: Mapping[str, Any]
) -> Manifest:
    products = []
    for name, described in group.get("prestomap:recipes", {}).items():
        owner = name.partition("~")[0]
        layers = [_layer(output, f"{zone}/0", array, owner, _role(owner, array)) for array in described["arrays"]]
        if "recipe" in described:
            with_overviews = [_with_overview(output, zone, layer) for layer in layers if layer]
            products.append(Product(name, described["recipe"], tuple(with_overviews)))

    period = attributes.get("period", "")
    encoder = attributes.get("model", {}).get("encoder")
    entries = {}
    for name in [*attributes.get("maps", ()), EMBEDDING, COVERAGE]:
        if name not in attributes.get("layers", ()):
            continue
        model = None
        is_network = output.exists(names.adapted_network(period, name))
        if name in attributes["heads"]:
            file = names.adapted_network(period, name) if is_network else names.head(period, name)
            model = ModelFile(fingerprint=attributes["heads"][name], file=file)
        uses_encoder = name != COVERAGE and not is_network
        entries[name] = MapEntry(version=attributes["content"], model=model, uses_encoder=uses_encoder)
    return manifest.changed(
        products=tuple(products),
        period=period,
        entries=entries,
        encoder=EncoderFile(fingerprint=encoder, name="Presto", width=0) if encoder else None,
        attributes={
            key: attributes[key] for key in ("period", "content", "maps", "layers", "model") if key in attributes
        },
        zone_attributes={key: value for key, value in group.items() if key.startswith(("geoemb:", "zarr_conventions"))},
    )


def _role(product: str, layer: str) -> Role:
    """Format 1 tells it only by the layer's name."""
    fixed: dict[str, Role] = {
        EMBEDDING: "embedding",
        "embedding_scale": "scale",
        COVERAGE: "coverage",
        TRUE_COLOUR: "colour",
    }
    by_suffix: dict[str, Role] = {layer_name(product, role): role for role in get_args(MapRole)}
    return (by_suffix | fixed).get(layer, "value")


def _with_overview(output: Output, zone: str, layer: Layer) -> Layer:
    if not output.exists(f"{zone}/1/{layer.name}/{ROOT}"):
        return layer
    return replace(layer, overview="mode" if layer.class_names else "mean")


def why_stale(job: Job, output: Output, store: Store | None) -> str | None:
    """For maps that are not migrated yet, as far as format 1 can tell: it records only some of a job's settings."""
    if store is None:
        return f"There are no maps of {job.period}"
    stored = _attributes(output, store.folder.name).get("settings", {})
    settings = {
        "`sources`": fingerprint(list(job.sources.active())),
        "`mask`": fingerprint(job.mask and (job.mask.name, job.mask.classes)),
        "`inference`": fingerprint(job.inference.model_dump()),
    }
    for name, spec in job.maps.items():
        labels = Path(job.locate(spec.labels if isinstance(spec.labels, str) else "."))
        unset_later_keys = _LATER_KEYS - spec.model_fields_set
        described = spec.model_dump(exclude={"labels", "fitted", "weights", "encoding", *unset_later_keys})
        if spec.priors == "labels":
            del described["priors"]
        settings[f"`maps.{name}`"] = fingerprint(described, labels.is_file() and file_hash(labels))
    changed = [key for key, now in settings.items() if stored.get(key) != now]
    if changed:
        return f"The maps: {changed[0]} changed"
    log.warning("These maps are of an earlier release, which did not record every edit. To be sure, run the job.")
    return None


# Converting records.


def _old_records(output: Output, folder: str) -> Iterator[tuple[str, str, str]]:
    """The key, fingerprint and file of each finished unit. A file's name ends in its fingerprint, or in `failed`."""
    endings = defaultdict(list)
    for file in output.files(folder):
        if file.endswith(".json") and file.count(".") == 2:
            key, ending, _ = file.split(".")
            endings[key].append(ending)
    for key, [ending, *others] in endings.items():
        if ending != "failed" and not others:
            yield key, ending, f"{folder}/{key}.{ending}.json"


def _add(record: Record, name: str, made_from: str, sizes: Mapping[str, int | None], **details: Any) -> Record:
    """A result with these files, of which those exist that have a size."""
    record.entries[name] = Entry(provenance=Provenance(made_from), files=list(sizes), details=details)
    record.files |= {file: File(size) for file, size in sizes.items() if size is not None}
    return record


def _convert_store(output: Output, name: str, origins: Mapping[str, Sequence[str]], run_all: RunAll) -> None:
    attributes = _attributes(output, name)
    manifest = manifest_of_format_1(output, name) if attributes.get(FORMAT_ATTRIBUTE) == 1 else None
    if manifest:
        store = Store(output, name, manifest)
        if _converted_manifest(output, attributes) is None:
            _finish_relayout(store)
            if manifest.kind == "cube":
                run_all(list(_cube_conversions(store, origins)))
            else:
                store = _converted_maps(store)
        store.save()
    output.remove_folder(_relayout_folder(name))


def _cube_conversions(store: Store, origins: Mapping[str, Sequence[str]]) -> Iterator[Callable[[], None]]:
    output = store.output
    for zone in store.zones:
        for product in store.manifest.products:
            for month in output.children(f"records/cube/{product.name}/{zone.name}"):
                yield partial(_convert_month, store, zone, product, month, origins.get(product.name, ()))
        # An empty record has the weather copied into the cube again, from its own files.
        for month in output.children(f"records/cube/weather/{zone.name}"):
            yield partial(store.records.write, f"{zone.name}/weather/{month}/all", Record())


def _convert_month(store: Store, zone: Zone, product: Product, month_name: str, origins: Sequence[str]) -> None:
    output = store.output
    arrays = store.zones[zone]
    month = None if month_name == STATIC else Month.parse(month_name)
    step = f"/{arrays.layout.month_index(month)}" if month else ""
    sizes = _sizes(store, [f"{arrays.path(layer)}/c{step}" for layer in product.layers])
    records: defaultdict[str, Record] = defaultdict(Record)
    for key, made_from, file in _old_records(output, f"records/cube/{product.name}/{zone.name}/{month_name}"):
        tile = Tile(zone, 0, 0, arrays.layout.extent.size).named(posixpath.basename(key))
        shard = Shard(tile.box, month)
        files = {name: sizes.get(name) for name in (arrays.file(layer, shard) for layer in product.layers)}
        details = output.read_json(file)
        # Format 1 does not list its files, but a composite with scenes and no file at all has lost them.
        if details and (any(files.values()) or not details["scenes"]):
            record = records[arrays.record_key(product.name, shard)]
            _add(record, tile.name, made_from, files, scenes=details["scenes"], origins=list(origins))
    for key, record in records.items():
        store.records.write(key, record)


def _sizes(store: Store, folders: Sequence[str]) -> dict[str, int]:
    listings = {folder: store.output.sizes(f"{store.folder.name}/{folder}") for folder in folders}
    return {f"{folder}/{file}": size for folder, sizes in listings.items() for file, size in sizes.items()}


def _converted_maps(store: Store) -> Store:
    output = store.output
    manifest = store.manifest
    fingerprints = defaultdict(list)
    for zone, arrays in store.zones.items():
        sizes = _sizes(store, [f"{zone.name}/0"])
        records: defaultdict[str, Record] = defaultdict(Record)
        for product in manifest.products:
            for key, made_from, _ in _old_records(output, f"records/maps/{manifest.period}/{product.name}/{zone.name}"):
                shard = Shard(Tile(zone, 0, 0, arrays.layout.extent.size).named(posixpath.basename(key)).box)
                files = {name: sizes.get(name) for name in (arrays.file(layer, shard) for layer in product.layers)}
                _add(records[arrays.record_key("", shard)], product.name, made_from, files)
                if product.layer("value") or product.name in (EMBEDDING, COVERAGE):
                    fingerprints[product.layers[0].product].append(made_from)
        output.each(lambda key: store.records.write(key, records[key]), records)  # noqa: B023

    entries = {}
    for name, entry in manifest.entries.items():
        model = entry.model
        if model and model.file and output.exists(model.file):
            output.duplicate(model.file, names.version_model(store.version, name))
            model = ModelFile(fingerprint=model.fingerprint, file=names.version_model(store.version, name))
        entries[name] = entry.model_copy(update={"version": combined(fingerprints[name]), "model": model})
        for file in (f"{names.ASSESSMENTS}/{manifest.period}/{name}{ending}" for ending in (".json", ".test.json")):
            result = output.read_json(file)
            if result and entry.version in (result.get("content"), result.get("version")):
                output.write_json(file, result | {"content": entry.version, "version": entries[name].version})
    return Store(output, store.folder.name, manifest.changed(entries=entries))


def _adopt_scenes(output: Output) -> dict[str, Sequence[str]]:
    """Scenes had no stamps, and a local one was fingerprinted by the job's spelling of its folder.

    It returns each source's `origin_keys`.
    """
    adopted = output.read_json(names.ADOPTED_SCENES)
    if adopted is None:
        adopted = {"spellings": {}, "origins": {}}
        accounts = [output.read_json(f"{names.RUNS}/{run}") for run in output.children(names.RUNS)]
        jobs = [account["job"] for account in (*accounts, output.read_json(names.PLAN)) if account and "job" in account]
        if not jobs or output.children(names.VERSIONS):
            return {}
        sources = {name: source for job in jobs for name, source in job["sources"].items() if source}
        for name, source in sources.items():
            written = source["catalog"] or source.get("zarr") or source.get("pattern")
            if written and "://" not in written:
                adopted["spellings"][name] = f"{written}/../"
            adopted["origins"][name] = origin_keys(source["provider"], source["collection"], written)
        output.remove_file(names.SEARCH)
        output.write_json(names.ADOPTED_SCENES, adopted)

    for name, origins in adopted["origins"].items():
        blocks = [file.removesuffix(".json") for file in output.files(f"plan/{name}")]
        for file in (names.saved_scenes(name, block) for block in (None, *blocks)):
            saved = output.read_json(file)
            if saved and "origins" not in saved:
                output.write_json(file, _relocatable(saved) | {"origins": origins})
    return dict(adopted["origins"])


def _relocatable(saved: dict[str, Any]) -> dict[str, Any]:
    location = saved["origin"].partition(" in ")[2] or saved["origin"]
    if "://" not in location:
        folder = posixpath.dirname(location).rstrip("/") + "/"
        for asset in (asset for scene in saved["scenes"] for asset in scene["assets"].values()):
            if asset["href"].startswith(folder):
                asset["href"] = names.SOURCE_FOLDER + asset["href"].removeprefix(folder)
    return saved


def _convert_weather(output: Output, origins: Sequence[str]) -> None:
    """Its files did not hold their cells, which were those that the last search and region called for."""
    grid = stored_grid(output)
    axes = (output.read_json(names.saved_scenes("weather", None)) or {}).get("axes")
    if grid is None or axes is None:
        return
    for month, made_from, record_file in _old_records(output, "records/weather"):
        sizes: dict[str, int | None] = {}
        for zone, part in grid.parts.items():
            file = names.weather(zone, month)
            fields = output.load(file, lambda content: tensor_file.unpack("weather", content, "")[0])
            cells = {axis: np.array(centres) for axis, centres in weather_grid.around(Axes(**axes), part.bounds)}
            shape = tuple(map(len, cells.values()))
            if fields and all(field.shape == shape for name, field in fields.items() if name not in cells):
                content = tensor_file.pack("weather", fields | cells, {})
                output.write(file, content)
                sizes[file] = len(content)
        old = output.read_json(record_file)
        if old and sizes:
            record = _add(Record(), SOLE, made_from, sizes, scenes=old["scenes"], notes=old["notes"], origins=origins)
            Records(output, names.WEATHER_RECORDS).write(month, record)


def _convert_models(output: Output) -> None:
    """Their labels' places move out of their files. Heads and students get no record, as they are fitted anew."""
    for file in output.files(names.HEADS):
        name = f"{names.HEADS}/{file}"
        content = output.read(name) or b""
        try:
            card = read_card(content, name)
        except ModelError:
            continue
        places = format1.label_places(content, name)
        places_file = names.label_places(card.fingerprint)
        if places:
            output.write(places_file, tensor_file.pack("places", places, {}))
            content = format1.without_label_places(content, name)
            output.write(name, content)
        if card.adaptation:
            period, _, map_name = file.removesuffix(".meteor.safetensors").partition("/")
            record = _add(Record(), SOLE, card.fingerprint, {name: len(content), places_file: output.size(places_file)})
            Records(output, names.MODEL_RECORDS).write(f"{period}/networks/{map_name}", record)


def _convert_label_series(output: Output) -> None:
    """A file held only a hash of its pixels. They are found among the places of each period's heads."""
    grid = stored_grid(output)
    if grid is None:
        return
    for period in output.children(names.HEADS):
        tables = list(_label_places(output, period))
        if not tables:
            continue
        for candidates in [pd.concat(tables), *tables]:
            _give_series_their_pixels(output, grid, candidates.drop_duplicates().sort_values(PIXEL))


def _label_places(output: Output, period: str) -> Iterator[pd.DataFrame]:
    for file in output.files(f"{names.HEADS}/{period}"):
        card = output.load(f"{names.HEADS}/{period}/{file}", partial(read_card, name=file))
        if card and not card.adaptation:
            places = output.load(
                names.label_places(card.fingerprint), lambda content: tensor_file.unpack("places", content, "")[0]
            )
            if places:
                yield pd.DataFrame(places["pixels"], columns=PIXEL)


def _give_series_their_pixels(output: Output, grid: Grid, pixels: pd.DataFrame) -> None:
    for tile, tile_pixels in grid.by_tile(pixels):
        east, north = tile_pixels[["east", "north"]].to_numpy(np.int64).T
        saved = output.load(names.label_series(tile), partial(tensor_file.unpack, "series", name=""))
        if saved and saved[1].get("pixels") == hashlib.sha256(east.tobytes() + north.tobytes()).hexdigest():
            layers = {name: numbers for name, numbers in saved[0].items() if not name.endswith("_count")}
            known = {f"{name.partition('.')[0]}.known": np.ones(len(east), bool) for name in layers}
            arrays = layers | known | {"east": east, "north": north}
            output.write(names.label_series(tile), tensor_file.pack("series", arrays, {"latest": {}}))


def _convert_mask(output: Output) -> None:
    grid = stored_grid(output)
    if grid is None:
        return
    sizes = output.sizes(names.MASK)
    records: defaultdict[str, Record] = defaultdict(Record)
    for zone in grid.parts:
        for file in output.files(f"mask/index/{zone.name}"):
            for name, (made_from, pixels, content) in (
                output.read_json(f"mask/index/{zone.name}/{file}") or {}
            ).items():
                tile = Tile(zone, 0, 0, grid.size).named(name)
                size = sizes.get(names.mask_tile(tile).removeprefix(f"{names.MASK}/"))
                if size:
                    _add(
                        records[str(tile.sheet())],
                        name,
                        made_from,
                        {names.mask_tile(tile): size},
                        pixels=pixels,
                        content=content,
                    )
    for key, record in records.items():
        Records(output, names.MASK_RECORDS).write(key, record)


def _convert_sites(samples: Output) -> None:
    sizes = samples.sizes("shards")

    def convert(old: tuple[str, str, str]) -> None:
        key, made_from, file = old
        details = samples.read_json(file)
        size = sizes.get(f"{key}.parquet")
        if details and (size or not details["rows"]):
            kept = {name: details[name] for name in ("file", "rows", "gaps", "latlon") if name in details}
            record = _add(Record(), SOLE, made_from, {f"shards/{key}.parquet": size}, **kept)
            Records(samples, names.SITE_RECORDS).write(key, record)

    samples.each(convert, list(_old_records(samples, "records/sites")))


def _convert_chips(output: Output) -> None:
    for recipe in output.children(names.CHIPS):
        folder = f"{names.CHIPS}/{recipe}"
        sizes = output.sizes(folder)
        for index in output.files(f"{folder}/index"):
            rows = output.read_json(f"{folder}/index/{index}")
            if rows is not None and all(file in sizes for file, _, _ in rows):
                files = {f"{folder}/{file}": sizes[file] for file, _, _ in rows}
                record = _add(Record(), SOLE, fingerprint(recipe), files, rows=rows)
                Records(output, names.CHIP_RECORDS).write(f"{recipe}/{index.removesuffix('.json')}", record)


# Finishing what a run of format 1 was killed in the middle of. These are the only moves in an object store.


def _move(output: Output, source: str, target: str) -> None:
    output.duplicate(source, target)
    output.remove_file(source)


def _finish_move(output: Output) -> None:
    """Of a period's maps to another name."""
    move = output.read_json("move.json")
    if move is None:
        return
    source, target = move
    for file in output.files(source):
        _move(output, f"{source}/{file}", f"{target}/{'zarr.moving' if file == ROOT else file}")
    if output.exists(f"{target}/zarr.moving"):
        _move(output, f"{target}/zarr.moving", f"{target}/{ROOT}")
    output.remove_folder(source)
    output.remove_file("move.json")


def _relayout_folder(store: str) -> str:
    return f"relayout-{store.removesuffix('.zarr')}"


def _finish_relayout(store: Store) -> None:
    """Growth north, west or into the past parked shards outside the store, then put them back under new numbers."""
    output = store.output
    parking = _relayout_folder(store.folder.name)
    intent = json.loads(output.read(f"{parking}/intent.json") or "null")
    if intent is None:
        return
    zone = Zone(**intent["frame"]["extent"]["zone"]).name
    shifts = {}
    for group in output.children(f"{store.folder.name}/{zone}"):
        for array in output.children(f"{store.folder.name}/{zone}/{group}"):
            described = output.read_json(f"{store.folder.name}/{zone}/{group}/{array}/{ROOT}") or {}
            shift = [intent["shift"].get(name, 0) for name in described.get("dimension_names") or ()]
            if len(shift) > 1 and any(shift):
                shifts[f"{zone}/{group}/{array}"] = shift
    if not output.exists(f"{parking}/parked"):
        for path in shifts:
            for key in output.files(f"{store.folder.name}/{path}/c"):
                _move(output, f"{store.folder.name}/{path}/c/{key}", f"{parking}/{path}/{key}")
        output.write(f"{parking}/parked", b"")
    for path, shift in shifts.items():
        for key in output.files(f"{parking}/{path}"):
            renumbered = "/".join(map(str, np.array(key.split("/"), int) + shift))
            _move(output, f"{parking}/{path}/{key}", f"{store.folder.name}/{path}/c/{renumbered}")
