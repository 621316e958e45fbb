"""Tables and features that a command writes for its user. No file is replaced that somebody may have worked on."""

import hashlib
import json
import tempfile
import warnings
from collections.abc import Collection
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.labels.tables import csv_text
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output

SUFFIXES = (".gpkg", ".geojson", ".parquet", ".geoparquet", ".csv")
# A path, or the URL of an object.
Location = str | Path
_DRIVERS = {".gpkg": "GPKG", ".geojson": "GeoJSON"}


def check_writable(path: Location, output: Output, option: str) -> None:
    """Before any work. A file may be replaced only if a command wrote it, and nobody has changed it since."""
    if Path(path).suffix.lower() not in SUFFIXES:
        raise JobError(f"{option} is {path}. Name a file that ends in one of {', '.join(SUFFIXES)}.")
    folder, name = _holding(path)
    if folder.exists(name) and (Path(path).is_dir() or not output.exists(_mark(folder.read(name) or b""))):
        raise JobError(f"{path} exists already. Move it, or name another file with {option}.")


def write_table(table: pd.DataFrame, path: Location, output: Output, replaceable: bool = False) -> None:
    """As CSV. One that is not `replaceable` is kept even if nobody has changed it, as it may have been handed out."""
    content = csv_text(table).encode("utf-8-sig")
    folder, name = _holding(path)
    if not Path(path).is_dir() and folder.read(name) == content:
        return
    if folder.exists(name) and not replaceable:
        raise JobError(f"{path} exists already. Move it, or name another file with --out.")
    _write(content, path, output, "--out")


def write_features(features: gpd.GeoDataFrame, path: Location, output: Output, option: str) -> None:
    """In the format that the name says. CSV and GeoJSON are in longitude and latitude."""
    suffix = Path(path).suffix.lower()
    if "parquet" not in suffix:
        features = features.assign(
            **{name: cells.map(_as_json) for name, cells in features.items() if cells.dtype == object}
        )
    if suffix == ".csv":
        content = csv_text(pd.DataFrame(features.to_crs(4326).to_wkt(rounding_precision=8))).encode("utf-8-sig")
    else:
        with tempfile.TemporaryDirectory(prefix="prestomap-") as folder:
            staged = Path(folder, Path(path).name)
            _save(features.to_crs(4326) if suffix == ".geojson" else features, staged)
            content = staged.read_bytes()
    _write(content, path, output, option)


def _as_json(cell: object) -> object:
    """A list or a mapping in a cell."""
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else cell


def _save(features: gpd.GeoDataFrame, path: Path) -> None:
    features = features.reset_index(drop=True)
    features.attrs = {}
    driver = _DRIVERS.get(path.suffix.lower())
    if driver is None:
        features.to_parquet(path)
        return
    # A GeoPackage's columns must differ in more than case, also from its own two.
    columns: list[str] = []
    for column in features.columns:
        columns.append(free_name(str(column), columns))
    features = features.set_axis(columns, axis="columns")
    own_columns = {"FID": free_name("fid", columns), "GEOMETRY_NAME": free_name("geom", columns)}
    with warnings.catch_warnings(action="ignore"):
        features.to_file(path, driver=driver, layer_options=own_columns if driver == "GPKG" else None)


def free_name(name: str, taken: Collection[str]) -> str:
    lower_case = {other.lower() for other in taken}
    while name.lower() in lower_case:
        name += "_"
    return name


def with_columns(features: gpd.GeoDataFrame, ours: pd.DataFrame) -> gpd.GeoDataFrame:
    """A column of the user's that has the name of one of ours gets `_original` after it."""
    taken = [*map(str, features.columns), *ours.columns]
    clashing = [column for column in features.columns if str(column).lower() in ours.columns.str.lower()]
    return features.rename(columns={name: free_name(f"{name}_original", taken) for name in clashing}).join(ours)


def _mark(content: bytes) -> str:
    return f"{names.ASSESSMENTS}/written/{hashlib.sha256(content).hexdigest()}"


def _holding(path: Location) -> tuple[Output, str]:
    return Output.holding(str(path) if "://" in str(path) else Path(path).absolute().as_posix())


def _write(content: bytes, path: Location, output: Output, option: str) -> None:
    check_writable(path, output, option)
    output.write(_mark(content), b"")
    folder, name = _holding(path)
    folder.write(name, content)
