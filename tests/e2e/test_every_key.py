"""What an edit of each key of the job file, or of a file that it names, does to a finished output.

All data is synthetic. A new key must be added to `KEYS`.
"""

import hashlib
import json
import os
import shutil
import time
import typing
import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date
from functools import cache
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
import xarray as xr
from pydantic import BaseModel, ValidationError

from prestomap import pipeline
from prestomap.models import MeteorWeights
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.embed import PrestoEncoder
from prestomap.models.presto.weights import Weights
from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from prestomap.pipeline.job import period
from prestomap.stac.months import Month
from prestomap.stac.raster import transformer
from tests.support import scenes, servers
from tests.support.chips import write_chip
from tests.support.jobs import COLLECTIONS

LEFT, TOP = 499_200, 5_404_160
# The landscape's side, and that of the corner that most jobs map, in pixels.
WHOLE, CORNER = 96, 32
CATALOG = "scenes/catalog/catalog.json"
OTHER_CATALOG = "scenes/other/catalog.json"
SOURCES = {
    kind: {"catalog": CATALOG, "collection": name}
    for kind, name in (COLLECTIONS | {"landcover": "esa-worldcover"}).items()
}
LAST_YEAR = {"start": "2022-05", "months": 2}
TINY_ENCODER = EncoderConfig(16, 1, 1)

# The jobs that are edited. Each is some changes to `COMMON`.

COVER = {"task": "classification", "labels": "fields.shp", "column": "cover", "head": "linear", "features": "both"}
BIOMASS = {"task": "regression", "labels": "points.csv", "column": "biomass", "head": "linear", "features": "series"}
METEOR = {"method": "meteor", "weights": "meteor.safetensors", "chip": 16, "steps": 20}
CHIPS = METEOR | {"labels": "two.gpkg", "column": "cover", "month": "2023-05"}
CHANGE = METEOR | {
    "task": "change",
    "labels": "one.gpkg",
    "steps": 150,
    "before": {"start": "2023-05", "months": 1},
    "after": {"start": "2023-07", "months": 1},
}
COMMON = {
    "region": {"file": "region.gpkg", "layer": "corner"},
    "period": {"start": "2023-05", "months": 2},
    "sources": {"s2": SOURCES["s2"], "s1": None, "weather": None, "dem": None},
    "model": {"weights": "encoder.safetensors"},
    "maps": {"cover": COVER},
    "grid": {"tile": 128},
    "output": "out",
}
JOBS = {
    "plain": {"sources.dem": SOURCES["dem"], "maps.biomass": BIOMASS, "mask": {"raster": "mask.tif"}},
    "sources": {"sources": SOURCES},
    "borrowing": {"maps.cover": {"fitted": "head.safetensors"}, "sources.dem": SOURCES["dem"]},
    "served mask": {"mask": {"raster": "{server}/mask.tif"}},
    "masked by polygons": {"mask": {"file": "masks.gpkg", "layer": "halves", "column": "name", "classes": ["east"]}},
    "from beyond": {"maps.cover.labels": ["fields.shp", "astride.gpkg"]},
    "masked by a map": {"mask": {"map": "../sides/out/maps.zarr", "name": "cover", "classes": [1]}},
    "fast": {
        "region.layer": "whole",
        "maps": {"biomass": BIOMASS | {"features": "both"}},
        "inference": {"mode": "fast", "agreement": 0.9, "sample": 1000},
    },
    "pretraining": {
        "model.weights": "pretrain",
        "samples": {"pixels": 16, "site_size": 16},
        "pretrain": {"width": 16, "depth": 1, "decoder_depth": 1, "epochs": 1, "batch": 16},
    },
    "sites": {
        "maps": {},
        "samples": {"sites": 3, "site_size": 8, "pixels": 4, "zones": "zones.gpkg", "landcover": None},
    },
    "meteor": {"period.months": 4, "maps": {"cover": CHIPS, "change": CHANGE}},
    "metatraining": {
        "maps": {},
        "metatrain": {"chips": "chips", "width": 2, "tasks": 1, "iterations": 1, "shots": 1},
    },
}


@dataclass(frozen=True)
class Edit:
    """
    Attributes:
        job: Which of `JOBS` is edited.
        value: The key's new value.
        makes: Exactly the results that it makes stale, with spaces between. `cover` stands for that map's head and the
            map itself. `search` stands alone: the catalogue must be asked again, and its answer changes nothing.
            So does `score`: the head must be tested again.
        refused: What the error says, if the edit is refused.
        also: Other keys that must change with it.
        map: The map that a key of `maps.*` is edited in.
        write: Changes the files in the job's folder.
    """

    job: str
    value: object = None
    makes: str = ""
    refused: str = ""
    also: dict = field(default_factory=dict)
    map: str = "cover"
    write: Callable[[Path], object] | None = None

    @property
    def results(self):
        names = set(self.makes.split())
        maps = names & {"cover", "biomass", "change", "extra"}
        return names - maps | {f"{kind}:{name}" for name in maps for kind in ("head", "map")}


BOTH = "cover biomass"
REMAPPED = "mask map:cover map:biomass"
PRETRAINED = "pretrain cover"
LISTED = {"maps.cover.labels": {"file": "fields.shp"}}
IGNORING = {"maps.cover.outside_labels": "ignore"}
NOT_FOR_THE_WEATHER = "give units and scaling for each under `assets`"


def of_a_source(kind):
    """The keys that act alike in every source."""
    makes = f"{kind} cover"
    return {
        f"sources.{kind}": Edit("sources", None, "cover"),
        f"sources.{kind}.provider": Edit("sources", "planetary-computer", "search"),
        f"sources.{kind}.catalog": Edit("sources", OTHER_CATALOG, makes),
        f"sources.{kind}.collection": Edit("sources", SOURCES[kind]["collection"] + "-other", makes),
        f"sources.{kind}.exclude": Edit("sources", ["spare"], makes),
        f"sources.{kind}.nodata": Edit("sources", 7, makes),
    }


KEYS = {
    "title": Edit("plain", "Another title"),
    "output": Edit("plain", "moved", write=lambda folder: (folder / "out").rename(folder / "moved")),
    "region.bbox": Edit(
        "plain",
        [2.9895, 48.7885, 2.991, 48.79],
        refused="can only grow",
        also={"region.file": None, "region.layer": None},
    ),
    "region.file": Edit("plain", "wider.gpkg", f"s2 dem mask {BOTH}"),
    "region.layer": Edit("plain", "whole", f"s2 dem mask {BOTH}"),
    "region.crs": Edit("plain", "EPSG:32632", refused="can only grow"),
    "region.encoding": Edit("plain", "gbk"),  # A region's text plays no part.
    "period.start": Edit("plain", "2023-06", f"s2 {BOTH}"),
    "period.months": Edit("plain", 1, BOTH),
    # Today is in July 2023.
    "period.last": Edit("sources", 2, also={"period": {}, "label_period": COMMON["period"]}),
    "period.lag": Edit("served mask", 1, "s2 cover", also={"period": {"last": 2}, "label_period": COMMON["period"]}),
    "label_period": Edit("plain", LAST_YEAR, BOTH),
    "embeddings": Edit("plain", True, "map:embedding"),
    "model.weights": Edit("plain", "other-encoder.safetensors", "cover"),
    "model.encoder": Edit("plain", PrestoEncoder(Weights.untrained(2, TINY_ENCODER)), "cover"),
    "cube.keep": Edit("plain", "period"),
    "grid.tile": Edit("plain", 64, refused="holds tiles of 128 pixels"),
    "grid.crs": Edit("plain", 3035, refused="is in UTM"),
    "grid.resolution": Edit("plain", 20, refused="holds pixels of 10 m"),
    # Sources.
    **{key: edit for kind in SOURCES for key, edit in of_a_source(kind).items()},
    "sources.s2.scale": Edit("plain", 0.00011, f"s2 {BOTH}"),
    "sources.s2.offset": Edit("plain", -0.09, f"s2 {BOTH}"),
    "sources.s2.units": Edit("sources", "1", "s2 cover"),
    "sources.s2.cloud_buffer": Edit("plain", 20, f"s2 {BOTH}"),
    "sources.s2.max_cloud_cover": Edit("plain", 50, f"s2 {BOTH}"),
    "sources.s2.assets": Edit("sources", {"B05": None}, "s2 cover"),
    "sources.s2.assets.*.name": Edit("sources", "B03", "s2 cover", map="B02"),
    "sources.s2.assets.*.band": Edit("sources", 2, "s2 cover", map="B02"),
    "sources.s2.assets.*.variable": Edit(  # Only a Zarr store has variables.
        "sources", None, "weather cover", map="B02", also={"sources.weather.assets.temperature_2m.variable": "skin"}
    ),
    "sources.s2.assets.*.scale": Edit("sources", 0.00011, "s2 cover", map="B02"),
    "sources.s2.assets.*.offset": Edit("sources", -0.09, "s2 cover", map="B02"),
    "sources.s2.assets.*.nodata": Edit("sources", 7, "s2 cover", map="B02"),
    "sources.s2.assets.*.units": Edit("sources", "1", "s2 cover", map="B02"),
    "sources.s1.scale": Edit("sources", 1.1, "s1 cover"),
    "sources.s1.offset": Edit("sources", 0.01, "s1 cover"),
    "sources.s1.units": Edit("sources", "power", "search"),
    "sources.s1.assets": Edit("sources", {"VH": "vv"}, "s1 cover"),
    "sources.s1.direction": Edit("sources", "descending", "s1 cover"),
    "sources.weather.scale": Edit("sources", 2, refused=NOT_FOR_THE_WEATHER),
    "sources.weather.offset": Edit("sources", 2, refused=NOT_FOR_THE_WEATHER),
    "sources.weather.units": Edit("sources", "K", refused=NOT_FOR_THE_WEATHER),
    "sources.weather.assets": Edit("sources", {"temperature_2m": {"offset": 1}}, "weather cover"),
    "sources.weather.zarr": Edit(
        "sources", "scenes/other/weather/daily.zarr", "weather cover", also={"sources.weather": {}}
    ),
    "sources.weather.pattern": Edit(
        "sources", "scenes/monthly/{month}-{band}.tif", "weather cover", also={"sources.weather": {}}
    ),
    "sources.dem.scale": Edit("sources", 2, "dem cover"),
    "sources.dem.offset": Edit("sources", 10, "dem cover"),
    "sources.dem.units": Edit("plain", "ft", f"dem {BOTH}"),
    "sources.dem.assets": Edit("sources", {"elevation": {"offset": 10}}, "dem cover"),
    # Class codes are never scaled.
    "sources.landcover.scale": Edit("sources", 2, "search"),
    "sources.landcover.offset": Edit("sources", 2, "search"),
    "sources.landcover.units": Edit("sources", "1", "landcover cover"),
    "sources.landcover.assets": Edit("sources", {"landcover": {"nodata": 10}}, "landcover cover"),
    "sources.landcover.classes": Edit("sources", {10: 1, 40: 2}, "landcover cover"),
    # Maps.
    "maps": Edit("plain", {"cover": COVER, "biomass": BIOMASS, "extra": COVER | {"column": "side"}}, "extra"),
    "maps.*.task": Edit("plain", "multilabel", "cover"),
    "maps.*.method": Edit("sources", "meteor", "cover", also={"maps.cover": CHIPS}),
    "maps.*.labels": Edit("plain", "fewer.csv", "biomass", map="biomass"),
    "maps.*.layer": Edit("plain", "fewer", "cover", also={"maps.cover.labels": "fields.gpkg"}),
    "maps.*.crs": Edit("plain", "EPSG:32632", refused="outside the region", also=IGNORING),
    "maps.*.labels.file": Edit("plain", "relabelled.shp", "cover", also=LISTED),
    "maps.*.labels.layer": Edit("plain", "fewer", "cover", also={"maps.cover.labels": {"file": "fields.gpkg"}}),
    "maps.*.labels.crs": Edit("plain", "EPSG:32632", refused="outside the region", also=LISTED | IGNORING),
    "maps.*.labels.encoding": Edit("plain", "windows-1251", "cover", also=LISTED),
    "maps.*.labels.column": Edit("plain", "side", "cover", also=LISTED),
    "maps.*.labels.date_column": Edit("plain", "seen", "cover", also=LISTED),
    "maps.*.labels.group_column": Edit("plain", "side", "cover", also=LISTED),
    "maps.*.labels.label_period": Edit("plain", LAST_YEAR, "cover", also=LISTED),
    "maps.*.series": Edit("plain", "series.csv", "cover"),
    "maps.*.test": Edit("plain", "beyond.gpkg", "score"),
    "maps.*.outside_labels": Edit("from beyond", "ignore", "cover"),
    "maps.*.group_column": Edit("plain", "side", "cover"),
    "maps.*.seed": Edit("plain", 1, "cover"),
    "maps.*.encoding": Edit("plain", "windows-1251", "cover"),
    "maps.*.column": Edit("plain", "side", "cover"),
    "maps.*.classes": Edit("plain", {"low": "flat"}, "cover"),
    "maps.*.date_column": Edit("plain", "seen", "cover"),
    "maps.*.label_period": Edit("plain", LAST_YEAR, "cover"),
    "maps.*.head": Edit("plain", "knn", "cover"),
    "maps.*.features": Edit("plain", "embedding", "cover"),
    "maps.*.priors": Edit("plain", "equal", "cover"),
    "maps.*.smooth": Edit("plain", 20, "map:cover"),
    "maps.*.fitted": Edit("borrowing", "other-head.safetensors", "map:cover"),
    "maps.*.tolerance": Edit("fast", 5, "map:biomass", map="biomass"),
    "maps.*.weights": Edit("meteor", "other-meteor.safetensors", "cover"),
    "maps.*.month": Edit("meteor", "2023-06", "cover"),
    "maps.*.before": Edit("meteor", {"start": "2023-05", "months": 2}, "change", map="change"),
    "maps.*.after": Edit("meteor", {"start": "2023-08", "months": 1}, "change", map="change"),
    "maps.*.bands": Edit("meteor", ["B04"], "cover"),
    "maps.*.chip": Edit("meteor", 24, "cover"),
    "maps.*.steps": Edit("meteor", 25, "cover"),
    "maps.*.step_size": Edit("meteor", 0.3, "cover"),
    # A head learns from its labels wherever they are, so a mask leaves it alone.
    "mask": Edit("plain", None, "map:cover map:biomass"),
    "mask.raster": Edit("plain", "other-mask.tif", REMAPPED),
    "mask.file": Edit("plain", "zones.gpkg", REMAPPED, also={"mask": {}}),
    "mask.layer": Edit("masked by polygons", "swapped", "mask map:cover"),
    "mask.column": Edit("masked by polygons", "other", "mask map:cover"),
    "mask.crs": Edit("masked by polygons", "EPSG:23031", "mask map:cover"),
    "mask.encoding": Edit("masked by polygons", "utf-8"),
    "mask.classes": Edit("plain", [2], REMAPPED),
    "mask.landcover": Edit("plain", SOURCES["landcover"], REMAPPED, also={"mask": {"classes": ["crops"]}}),
    "mask.map": Edit("masked by a map", "../plain/out/maps.zarr", "mask map:cover"),
    "mask.name": Edit("masked by a map", "extra", "mask map:cover"),
    "inference.precision": Edit("plain", "float32", BOTH),
    "inference.mode": Edit("fast", "exact", "map:biomass"),
    # One that the student already reaches would be audited again, and leave the tiles as they are.
    "inference.agreement": Edit("fast", 0.999, "map:biomass"),
    "inference.sample": Edit("fast", 1100, "map:biomass"),
    # Training.
    "samples.pixels": Edit("pretraining", 9, f"samples {PRETRAINED}"),
    "samples.site_size": Edit("pretraining", 8, f"samples {PRETRAINED}"),
    "samples.validation": Edit("pretraining", 0.5, f"samples {PRETRAINED}"),
    "samples.seed": Edit("sites", 1, "samples"),
    "samples.sites": Edit("sites", 4, "samples"),
    "samples.zones": Edit("sites", None, "samples"),
    "samples.zone_column": Edit("sites", "name", "samples"),
    "samples.landcover": Edit("sites", SOURCES["landcover"], "samples"),
    "pretrain.start_from": Edit(
        "pretraining", "encoder.safetensors", PRETRAINED, also={"pretrain": {"decoder_depth": 1, "epochs": 1}}
    ),
    "pretrain.width": Edit("pretraining", 32, PRETRAINED),
    "pretrain.depth": Edit("pretraining", 2, PRETRAINED),
    "pretrain.decoder_depth": Edit("pretraining", 2, PRETRAINED),
    "pretrain.strategies": Edit("pretraining", ["tokens"], PRETRAINED),
    "pretrain.mask_ratio": Edit("pretraining", 0.4, PRETRAINED),
    "pretrain.epochs": Edit("pretraining", 2, PRETRAINED),
    "pretrain.batch": Edit("pretraining", 8, PRETRAINED),
    "pretrain.learning_rate": Edit("pretraining", 0.01, PRETRAINED),
    "pretrain.warmup": Edit("pretraining", 0.9, PRETRAINED),
    "pretrain.weight_decay": Edit("pretraining", 0.5, PRETRAINED),
    "pretrain.precision": Edit("pretraining", "bfloat16", PRETRAINED),
    "pretrain.seed": Edit("pretraining", 1, PRETRAINED),
    "pretrain.workers": Edit("pretraining", 2),
    "pretrain.checkpoint_seconds": Edit("pretraining", 1),
    "metatrain.chips": Edit("metatraining", "other-chips", "metatrain"),
    "metatrain.bands": Edit("metatraining", ["B03", "B08"], "metatrain"),
    "metatrain.classes": Edit("metatraining", ["0", "1"], "metatrain"),
    "metatrain.algorithm": Edit("metatraining", "first-order", "metatrain"),
    "metatrain.width": Edit("metatraining", 4, "metatrain"),
    "metatrain.chip": Edit("metatraining", 16, "metatrain"),
    "metatrain.ways": Edit("metatraining", 2, "metatrain"),
    "metatrain.shots": Edit("metatraining", 2, "metatrain"),
    "metatrain.tasks": Edit("metatraining", 2, "metatrain"),
    "metatrain.step_size": Edit("metatraining", 0.3, "metatrain"),
    "metatrain.learning_rate": Edit("metatraining", 0.01, "metatrain"),
    "metatrain.iterations": Edit("metatraining", 2, "metatrain"),
    "metatrain.cycle": Edit("metatraining", 1, "metatrain"),
    "metatrain.validation": Edit("metatraining", 0.5, "metatrain"),
    "metatrain.seed": Edit("metatraining", 1, "metatrain"),
    "metatrain.workers": Edit("metatraining", 2),
    "metatrain.checkpoint_seconds": Edit("metatraining", 1),
    # Where and how patiently the work is done.
    "compute.address": Edit("plain", "local"),
    "compute.workers": Edit("plain", 1),
    "compute.gpu": Edit("plain", False),
    "compute.price": Edit("plain", 1),
    "compute.storage_price": Edit("plain", 1),
    "compute.write_price": Edit("plain", 1),
    "compute.read_price": Edit("plain", 1),
    "compute.egress_price": Edit("plain", 1),
    "compute.transfer_price": Edit("plain", 1),
    "compute.megabits": Edit("plain", 1),
    "network.timeout": Edit("served mask", 9),
    "network.attempts": Edit("served mask", 2),
    "network.backoff": Edit("served mask", 0),
    "network.connections": Edit("served mask", 2),
    "network.mirrors": Edit("served mask", {"{server}/": "{server}/mirror/"}),
}


def replaced(job, name, other, makes):
    """The file keeps its time, so only its content tells."""

    def write(folder):
        before = (folder / name).stat()
        shutil.copyfile(folder / other, folder / name)
        os.utime(folder / name, ns=(before.st_atime_ns, before.st_mtime_ns))

    return Edit(job, makes=makes, write=write)


def touch_every_file(folder):
    for path in folder.glob("*.*"):
        path.touch()


CONTENTS = {
    "a shapefile's table alone": replaced("plain", "fields.dbf", "relabelled.dbf", "cover"),
    "a table of labels": replaced("plain", "points.csv", "fewer.csv", "biomass"),
    "labels beyond the region": replaced("from beyond", "astride.gpkg", "two.gpkg", "cover"),
    "a mask": replaced("plain", "mask.tif", "other-mask.tif", REMAPPED),
    "a served mask": replaced("served mask", "mask.tif", "other-mask.tif", "mask map:cover"),
    "an encoder": replaced("plain", "encoder.safetensors", "other-encoder.safetensors", "cover"),
    "a network": replaced("meteor", "meteor.safetensors", "other-meteor.safetensors", "cover change"),
    "a fitted head": replaced("borrowing", "head.safetensors", "other-head.safetensors", "map:cover"),
    "a region": replaced("plain", "region.gpkg", "wider.gpkg", f"s2 dem mask {BOTH}"),
    "only the files' times": Edit("plain", write=touch_every_file),
}
EDITS = KEYS | CONTENTS


def keys_of(section, met, prefix=""):
    """A kind of section that is used in several places is entered at the first, and is one key at the others."""
    for name, definition in section.model_fields.items():
        key = prefix + name
        inner = next(sections_in(definition.annotation), None)
        is_entered = inner is not None and inner not in met
        if not is_entered or definition.annotation is not inner:  # It can be added, or switched off.
            yield key
        if is_entered:
            met.add(inner)
            is_by_name = typing.get_origin(definition.annotation) is dict
            yield from keys_of(inner, met, f"{key}.*." if is_by_name else f"{key}.")


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def test_the_table_has_every_key_of_the_schema_and_no_other():
    assert set(KEYS) == set(keys_of(pipeline.Job, set()))


# The files.


def square(east, south):
    """From the landscape's corner, in pixels."""
    return shapely.box(LEFT, TOP - 10 * south, LEFT + 10 * east, TOP)


def write_scenes(folder):
    """Two landscapes in one place. The first catalogue has the second's collections too, and a spare item in each."""
    months = [*Month(2022, 5).onwards(2), *Month(2023, 4).onwards(5)]
    land = Landscape((WHOLE, WHOLE))
    catalog.write_catalog(folder / "catalog", land, months, 1, 1)
    catalog.write_catalog(folder / "other", Landscape((WHOLE, WHOLE), seed=1), months[3:5], 1, 1)
    for path in folder.glob("*/sentinel-2-l2a/*/SCL.tif"):
        scenes.write_raster(path, np.full((WHOLE, WHOLE), 4, "uint8"), left=LEFT, top=TOP)
    for path in folder.glob("catalog/sentinel-2-l2a/S2*.json"):
        change_json(path, lambda item: item["properties"].update({"eo:cloud_cover": 0}))
    for path in folder.glob("catalog/sentinel-2-l2a/*/B02.tif"):
        write_second_band(path)
    with xr.open_zarr(folder / "catalog/weather/daily.zarr") as weather, warnings.catch_warnings(action="ignore"):
        skin = (weather.t2m + 1).assign_attrs(units="K")
        skin.to_dataset(name="skin").to_zarr(folder / "catalog/weather/daily.zarr", mode="a")

    for source in SOURCES.values():
        name = source["collection"]
        other = shutil.copytree(folder / "other" / name, folder / "catalog" / f"{name}-other")
        for path in other.glob("*.json"):
            path.write_text(path.read_text().replace(f'"{name}"', f'"{name}-other"'))
        add_link(folder / "catalog/catalog.json", "child", f"./{name}-other/collection.json")
        items = [json.loads(path.read_text()) for path in sorted((folder / "catalog" / name).glob("*.json"))]
        spare = [item for item in items if item["type"] == "Feature"][-1]
        spare["properties"] |= {"datetime": "2023-05-25T10:00:00Z", "eo:cloud_cover": 60}
        (folder / "catalog" / name / "spare.json").write_text(json.dumps(spare | {"id": "spare"}))
        add_link(folder / "catalog" / name / "collection.json", "item", "./spare.json")
    # May then has a pass in each direction.
    descending = {"sat:orbit_state": "descending"}
    radar = folder / "catalog/sentinel-1-rtc"
    shutil.copy(radar / "spare.json", radar / "down.json")
    change_json(radar / "down.json", lambda item: item.update(id="down", properties=item["properties"] | descending))
    add_link(radar / "collection.json", "item", "./down.json")

    for month in months[3:5]:
        for band, number in (("temperature-mean", 29_000), ("precipitation-flux", 5000)):
            values = np.full((20, 20), number, "uint16")
            scenes.write_raster(folder / f"monthly/{month}-{band}.tif", values, 4326, 1.95, 50.05, 0.1)
    return land


def change_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def add_link(path, rel, href):
    change_json(path, lambda content: content["links"].append({"rel": rel, "href": href}))


def write_second_band(path):
    with rasterio.open(path) as file:
        values = file.read(1)
        place = {"crs": file.crs, "transform": file.transform}
    with rasterio.open(path, "w", "GTiff", WHOLE, WHOLE, 2, dtype="uint16", **place) as file:
        file.write(np.stack([values, values + 10]))


def write_inputs(folder, land):
    def write_shapes(file, shapes, layer=None, **columns):
        gpd.GeoDataFrame(columns, geometry=list(shapes), crs=32631).to_file(folder / file, layer=layer)

    folder.mkdir()
    write_shapes("region.gpkg", [square(CORNER, CORNER)], "corner")
    write_shapes("region.gpkg", [square(WHOLE, WHOLE)], "whole")
    write_shapes("wider.gpkg", [square(CORNER + 8, CORNER)], "corner")
    west = square(CORNER / 2, CORNER)
    write_shapes("zones.gpkg", [west, square(CORNER, CORNER) - west], name=["west", "east"])
    halves = [west, square(WHOLE, CORNER) - west]
    write_shapes("masks.gpkg", halves, "halves", name=["west", "east"], other=["east", "west"])
    write_shapes("masks.gpkg", halves, "swapped", name=["east", "west"])

    rows, columns = np.mgrid[1:CORNER:6, 1:CORNER:6].reshape(2, -1)
    x, y = LEFT + 5 + 10 * columns, TOP - 5 - 10 * rows
    heights = land.elevation[rows, columns]
    cover = np.where(heights > np.median(heights), "högt", "low")
    side = np.where(columns < CORNER / 2, "west", "east")
    points = shapely.points(x, y)
    write_shapes("fields.shp", points, cover=cover, side=side, seen=["2022-06-01"] * len(x))
    write_shapes("relabelled.shp", points, cover=np.roll(cover, 1), side=side, seen=["2022-06-01"] * len(x))
    write_shapes("fields.gpkg", points, "all", cover=cover)
    write_shapes("fields.gpkg", points[3:], "fewer", cover=cover[3:])
    write_shapes("astride.gpkg", shapely.points(x + 5 * CORNER, y), cover=cover)
    write_shapes("beyond.gpkg", shapely.points(x + 10 * CORNER, y), cover=cover)
    change = land.reflectance(date(2023, 7, 15), "B08") - land.reflectance(date(2023, 5, 15), "B08")
    # Few enough for an untrained network to learn by heart.
    write_shapes("two.gpkg", points[[7, 28]], cover=["high", "low"])
    write_shapes("one.gpkg", points[[np.argmax(abs(change[rows, columns]))]])
    lon, lat = transformer(32631, 4326).transform(x, y)
    table = pd.DataFrame({"lon": lon, "lat": lat, "biomass": land.biomass[rows, columns]})
    table.to_csv(folder / "points.csv", index=False)
    table[3:].to_csv(folder / "fewer.csv", index=False)
    bands = {"B04_2023-05": 0.1, "B04_2023-06": 0.2}
    table[:3].assign(lon=table.lon + 1, cover="low", **bands).to_csv(folder / "series.csv", index=False)

    stripes = np.tile(np.arange(WHOLE, dtype="uint8") % 3, (WHOLE, 1))
    for seed, prefix in enumerate(["", "other-"]):
        scenes.write_raster(folder / f"{prefix}mask.tif", stripes.T if seed else stripes, left=LEFT, top=TOP)
        Weights.untrained(seed, TINY_ENCODER).save(folder / f"{prefix}encoder.safetensors")
        network = MeteorWeights.untrained(seed, ["B04", "B08"], 8)
        (folder / f"{prefix}meteor.safetensors").write_bytes(network.to_bytes())


def write_chips(folder):
    for seed, name in enumerate(["chips", "other-chips"]):
        for number, pixels in enumerate(np.random.default_rng(seed).uniform(0, 3000, (24, 2, 20, 20))):
            write_chip(folder / f"{name}/{number % 3}/{number}.tif", pixels, ["B04", "B08"])


def with_changes(keys, changes):
    keys = deepcopy(keys)
    for key, value in changes.items():
        *sections, last = key.split(".")
        section = keys
        for name in sections:
            section = section.setdefault(name, {})
        section[last] = deepcopy(value)
    return keys


class Outputs:
    """Runs each of `JOBS` when it is first asked for. The server has the mask of the folder that was last made."""

    def __init__(self, root, server):
        self.root = root
        self.server = server
        server.respond = self._mask
        write_inputs(root / "inputs", write_scenes(root / "scenes"))
        (root / "inputs/scenes").symlink_to(root / "scenes")
        self.finished = cache(self._finished)

    def edited(self, key):
        """A copy of the edit's finished job, with the edit made."""
        edit = EDITS[key]
        folder = self._copy(self.finished(edit.job), "edited")
        if edit.write:
            edit.write(folder)
        changes = {key.replace("*", edit.map): edit.value} if key in KEYS else {}
        return self._job(folder, with_changes(with_changes(with_changes(COMMON, JOBS[edit.job]), edit.also), changes))

    def _finished(self, name):
        keys = with_changes(
            COMMON, JOBS.get(name) or JOBS["plain"] | {"maps.cover.column": "side", "maps.extra": COVER}
        )
        others = [self.finished("plain"), self.finished("sides")] if name in ("borrowing", "masked by a map") else []
        folder = self._copy(self.root / "inputs", name)
        for prefix, other in zip(["", "other-"], others, strict=False):
            shutil.copy(other / "out/heads/2023-05_2023-06/cover.safetensors", folder / f"{prefix}head.safetensors")
        if name == "metatraining":
            write_chips(folder)
        job = self._job(folder, keys)
        pipeline.run(job)
        assert pipeline.status(job).complete
        return folder

    def _copy(self, folder, name):
        shutil.rmtree(self.root / name, ignore_errors=True)
        self._served = shutil.copytree(folder, self.root / name, symlinks=True)
        return self._served

    def _job(self, folder, keys):
        def filled(value):
            if isinstance(value, dict):
                return {filled(key): filled(entry) for key, entry in value.items()}
            return value.replace("{server}", self.server.url) if isinstance(value, str) else value

        return pipeline.Job.model_validate(filled(keys)).at(folder)

    def _mask(self, request):
        path = self._served / Path(request.path).name
        reply = servers.file_reply(path, request)
        if path.is_file():
            reply.headers["ETag"] = f'"{hashlib.sha256(path.read_bytes()).hexdigest()}"'
        return reply


@pytest.fixture(scope="module")
def outputs(no_ray, tmp_path_factory):
    with servers.serve(None) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(period, "_this_month", lambda: Month(2023, 7))
        patch.setattr("prestomap.pipeline.runtime.run.SMALL_TILES", 0)  # So an edit must get past the summaries too.
        yield Outputs(tmp_path_factory.mktemp("keys"), server)


# The tests.


def check_before_running(job, edit):
    status = pipeline.status(job)
    is_stale = bool(edit.makes or edit.refused)
    assert (status.state, status.complete) == (("stale", False) if is_stale else ("complete", True)), status.stale
    assert edit.refused in (status.stale or "")
    # Of a period that moves with the date, the last maps that were finished are exported.
    if job.makes_maps and is_stale and not job.period.last:
        with pytest.raises(pipeline.JobError, match=r"The maps are out of date|There are no maps of"):
            pipeline.export(job)
    elif job.makes_maps:
        [file] = pipeline.export(job, layers=["cover"]).files
        assert Path(file).is_file()


def made_since(began, output, stages):
    """The results that have a file written since then, or that the run says it has fitted or trained."""
    files = {
        "s2": "cube.zarr/utm31n/0/B04/c/**/*",
        "s1": "cube.zarr/utm31n/0/VV/c/**/*",
        "dem": "cube.zarr/utm31n/0/elevation/c/**/*",
        "landcover": "cube.zarr/utm31n/0/landcover/c/**/*",
        "weather": "weather/utm31n/*",
        "mask": "mask/tiles/**/*",
        "samples": "samples/manifest.json",
    }
    for name in ("cover", "biomass", "change", "extra", "embedding"):
        files[f"map:{name}"] = f"maps.zarr/utm31n/0/{name}/c/**/*"
        files[f"head:{name}"] = f"heads/*/{name}.meteor.safetensors"
    made = {
        name
        for name, pattern in files.items()
        if any(path.is_file() and path.stat().st_mtime > began for path in output.glob(pattern))
    }
    made |= {f"head:{name}" for name, fit in stages.get("fit", {}).items() if fit.get("refitted")}
    return made | {stage for stage in ("pretrain", "metatrain") if stages.get(stage, {}).get("trained_now")}


@pytest.mark.parametrize("key", [key for key, edit in EDITS.items() if edit.job == "plain"])
def test_status_and_export_notice_just_the_edits_that_matter(outputs, key):
    check_before_running(outputs.edited(key), EDITS[key])


@pytest.mark.slow
@pytest.mark.parametrize("key", [key for key, edit in EDITS.items() if edit.refused])
def test_a_refused_edit_changes_no_result(outputs, key):
    outputs.finished(EDITS[key].job)
    began = time.time()
    with pytest.raises((pipeline.JobError, ValidationError), match=EDITS[key].refused):
        pipeline.run(outputs.edited(key))
    assert made_since(began, outputs.root / "edited/out", {}) == set()


@pytest.mark.slow
@pytest.mark.parametrize("key", [key for key, edit in EDITS.items() if not edit.refused])
def test_a_run_makes_again_exactly_what_an_edit_has_made_stale(outputs, key):
    edit = EDITS[key]
    job = outputs.edited(key)
    if edit.job != "plain":
        check_before_running(job, edit)
    began = time.time()
    stages = pipeline.run(job).stages

    expected = edit.results - {"search", "score"}
    assert made_since(began, Path(job.locate(job.output)), stages) == expected
    assert bool(stages.get("cube", {}).get("made")) == bool(expected & SOURCES.keys())
    if job.makes_maps and not expected:
        assert stages["map"]["made"] == 0
    status = pipeline.status(job)
    assert status.complete, status.stale
