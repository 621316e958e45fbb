"""Whatever a job file or a label file holds, it is read or refused with a message. A seed names each input."""

import io
import json
import random
import time
import zipfile
from collections import Counter
from importlib.resources import files

import geopandas as gpd
import numpy as np
import openpyxl
import pandas as pd
import pytest
import shapely
import yaml

from prestomap.pipeline import Job, JobError, load_job
from prestomap.pipeline.grid import Grid
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.labels.read import read_labels
from tests.support import scenes

ODD_TEXT = [
    *("", " ", "-", "NA", "null", "None", "true", "nan", "inf", "#REF!", "=1+1", "'", '"', "a,b", "a;b", "a\nb", "\0"),
    *("0", "-1", "01", "1,5", "1.234,5", "1.2.3", "-9999", "1e39", "1e999", "9" * 400, "²", "٣", "200", "50%", "0x10"),
    *("blé", "水田", "\u202e", "🌽", "~nobody", "a" * 300, "lon", "geometry", "EPSG:0", "EPSG:4978", "gbk", "rot13"),
    *("2021-03", "0000-00", "9999-12-31", "19-06-03", "31/02/2020", "43831", "12:61", "1/1/1", "2020-06-01T25:00+99"),
    *("POINT EMPTY", "POINT (nan 1)", "POINT (1e308 1)", "POLYGON ((0 0, 1 1))", "LINESTRING (3 50.5, 3.1 50.6)"),
    *("GEOMETRYCOLLECTION (POINT (3.001 50.551))", "CIRCULARSTRING (0 0, 1 1, 2 0)", "{}", '{"type": "Point"}', "0101"),
    "POLYGON ((3 50.55, 3.001 50.551, inf 50.55, 3 50.55))",
]  # fmt: skip
ODD_VALUES = [*ODD_TEXT, None, True, 7, -0.5, 1e300, [], {}, [None], [[1]], ["a", "b"], {"a": None}, {"start": []}]
YAML_SYNTAX = [
    *"{}[],:#&*!|>'\"%@`?-\t\n\\",
    *(": ", "\n- ", "&a ", "*a", "&a [*a]", "<<: ", "---\n", "!!int ", "!!set ", "!!timestamp ", "!!binary ", "!!map "),
    *("!!str ", "!!omap ", '"\\0"', '"\\ud800"', '"\\UFFFFFFFF"', "[\n" * 1500),
]  # fmt: skip
ENCODINGS = ["utf-8"] * 6 + ["utf-8-sig", "utf-16", "cp1252", "gbk"]


def damaged(content, draw):
    """With a few bytes changed, cut out or repeated, or the end lost."""
    start = draw.randrange(len(content) + 1)
    end = start + draw.randint(1, 12)
    return draw.choice(
        [
            content[:start] + draw.randbytes(1) + content[start + 1 :],
            content[:start] + draw.randbytes(end - start) + content[end:],
            content[:start] + content[end:],
            content[:end] + content[start:],
            content[:start],
        ]
    )


def outcomes(count, read, folder):
    """`read` makes one input from a random generator, and reads it."""
    began = time.monotonic()
    counts = Counter()
    crashes = {}
    for seed in range(count):
        try:
            read(random.Random(seed), folder)
            counts["read"] += 1
        except JobError as error:
            str(error).encode()  # It can be printed.
            counts["refused"] += 1
        except Exception as error:
            crashes[seed] = repr(error)[:200]
    print(f"{dict(counts)} and {len(crashes)} crashes in {time.monotonic() - began:.0f} s")
    assert not crashes
    return counts


# Job files.

TEMPLATE = files("prestomap.pipeline.job").joinpath("template.yaml").read_text()
METEOR = {"task": "change", "before": {"start": "2021-03", "months": 1}, "after": {"start": "2021-06", "months": 1}}
JOB = {
    "region": {"bbox": [4, 50, 4.1, 50.1]},
    "period": {"start": "2021-03"},
    "sources": {"s2": {"catalog": "catalog.json", "collection": "s2", "assets": {"B02": {"name": "blue"}}}},
    "maps": {"crop": {"task": "classification", "labels": "a.csv", "classes": {"a": "b"}}, "change": METEOR},
    "mask": {"raster": "mask.tif"},
    "output": "out",
}
EVERY_KEY = Job.model_validate(JOB).model_dump(mode="json")


def with_odd_value(section, every_key, draw):
    """One key at some depth, which the job may not have had, gets an odd value."""
    key = draw.choice([*every_key, *section, *section])
    if isinstance(every_key.get(key), dict) and every_key[key] and draw.random() < 0.85:
        inner = section.get(key)
        return section | {key: with_odd_value(inner if isinstance(inner, dict) else {}, every_key[key], draw)}
    if draw.random() < 0.1:
        return section | {draw.choice(ODD_TEXT): section.get(key)}
    return section | {key: draw.choice(ODD_VALUES)}


def read_odd_job(draw, folder):
    keys = JOB
    for _ in range(draw.randint(0, 2)):
        keys = with_odd_value(keys, EVERY_KEY, draw)
    text = yaml.safe_dump(keys, default_flow_style=draw.choice([False, None]), allow_unicode=True)
    text = TEMPLATE if draw.random() < 0.1 else text
    if draw.random() < 0.4:
        after_a_space = [place + 1 for place, character in enumerate(text) if character == " "]
        place = draw.choice(after_a_space)
        text = text[:place] + draw.choice(YAML_SYNTAX) + text[place + draw.choice([0, 0, 3]) :]
    content = text.encode(draw.choice(ENCODINGS), "replace")
    (folder / "job.yaml").write_bytes(damaged(content, draw) if draw.random() < 0.2 else content)
    job = load_job(folder / "job.yaml")
    job.locate(job.output)
    job.located_sources()


@pytest.mark.parametrize("count", [100, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_job_file_is_read_or_refused(tmp_path, count):
    counts = outcomes(count, read_odd_job, tmp_path)
    assert min(counts["read"], counts["refused"]) > count / 20


# Label files.

GRID = Grid(scenes.HERE, 512)
PLACES = [(3.001 + 0.002 * step, 50.551) for step in range(4)]


def odd_table(draw):
    """Rows of cells, the first of them headings."""
    location = draw.choice(
        [
            {"lon": [x for x, _ in PLACES], "lat": [y for _, y in PLACES]},
            {"_plot_longitude": [x for x, _ in PLACES], "_plot_latitude": [y for _, y in PLACES]},
            {"geometry": [shapely.box(x, y, x + 0.0003, y + 0.0003).wkt for x, y in PLACES]},
            {".geo": [shapely.to_geojson(shapely.Point(place)) for place in PLACES]},
        ]
    )
    columns = location | {"value": [1, 2, 1.5, 2], "seen": ["2020-06-01", "25/06/2020", "2020", "43983"]}
    rows = [list(columns), *map(list, zip(*columns.values(), strict=True))]
    for _ in range(draw.randint(0, 3)):
        draw.choice(rows)[draw.randrange(len(columns))] = draw.choice(ODD_TEXT)
    return [[str(cell) for cell in row] for row in rows]


def odd_features(draw):
    values = [draw.choice(ODD_TEXT) if draw.random() < 0.2 else str(step % 2) for step in range(4)]
    shapes = [draw.choice([shapely.Point(place)] * 5 + [None]) for place in PLACES]
    return gpd.GeoDataFrame({"value": values, "seen": "2020-06-01"}, geometry=shapes, crs=4326)


def write_text(path, draw):
    table = pd.DataFrame(odd_table(draw))
    text = table.to_csv(sep=draw.choice(",;\t"), index=False, header=False, escapechar="\\")
    path.write_bytes(text.encode(draw.choice(ENCODINGS), "replace"))


def write_workbook(path, draw):
    book = openpyxl.Workbook()
    for row in odd_table(draw):
        book.active.append([cell.replace("\0", "") for cell in row])
    book.save(path)


def write_parquet(path, draw):
    headings, *rows = odd_table(draw)
    plain_table = pd.DataFrame(dict(zip(headings, zip(*rows, strict=True), strict=True)))
    draw.choice([plain_table, odd_features(draw)]).to_parquet(path)


def write_geojson(path, draw):
    collection = json.loads(odd_features(draw).to_json())
    feature = draw.choice(collection["features"])
    part = draw.choice([collection, feature, feature["properties"], feature["geometry"] or feature])
    part[draw.choice(list(part))] = draw.choice(ODD_VALUES)
    path.write_text(json.dumps(collection))


def write_with_gdal(path, draw):
    odd_features(draw).to_file(path)
    if draw.random() < 0.5:
        path.with_suffix(".cpg").unlink(missing_ok=True)


def write_archive(path, draw):
    """Its member is damaged at times, which the archive's own checksum would not show."""
    member = io.BytesIO()
    odd_features(draw).to_file(member, driver="KML")
    content = member.getvalue()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("doc.kml"), damaged(content, draw) if draw.random() < 0.5 else content)


def write_raster(path, draw):
    cells = [1, 2, draw.choice([0, 1.1, -9999, np.nan, np.inf, 3e38])]
    scenes.write_raster(path, np.array([cells], "float32"), nodata=draw.choice([None, 0, np.nan]))


WRITERS = {
    ".csv": write_text,
    ".tsv": write_text,
    ".txt": write_text,
    ".xlsx": write_workbook,
    ".parquet": write_parquet,
    ".geojson": write_geojson,
    ".shp": write_with_gdal,
    ".gpkg": write_with_gdal,
    ".kmz": write_archive,
    ".tif": write_raster,
}


def read_odd_labels(draw, folder):
    for file in folder.iterdir():
        file.unlink()
    suffix = draw.choice(list(WRITERS))
    path = folder / f"labels{suffix}"
    WRITERS[suffix](path, draw)
    if draw.random() < 0.35:
        file = draw.choice(sorted(folder.iterdir()))
        file.write_bytes(damaged(file.read_bytes(), draw))
    spec = Map(
        task=draw.choice(["classification", "regression", "multilabel"]),
        labels=str(path),
        column="value",
        date_column=draw.choice([None, None if suffix == ".tif" else "seen"]),
        crs=draw.choice([None] * 20 + ["EPSG:32631", "EPSG:4978", "EPSG:5703", "nowhere"]),
        encoding=draw.choice([None] * 12 + ["gbk", "utf-8", "utf-16"]),
    )
    read_labels(path, spec, GRID)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [50, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_label_file_is_read_or_refused(tmp_path, count):
    counts = outcomes(count, read_odd_labels, tmp_path)
    assert min(counts["read"], counts["refused"]) > count / 20
