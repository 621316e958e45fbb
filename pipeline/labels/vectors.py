"""Any vector file, or a table of locations, as features in longitude and latitude."""

import zipfile
import zlib
from pathlib import Path
from xml.etree.ElementTree import ParseError

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import shapely

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.fields import VectorFile
from prestomap.pipeline.labels import tables
from prestomap.pipeline.labels.crs import crs_on_earth
from prestomap.pipeline.labels.layers import read_layers
from prestomap.pipeline.labels.locations import features_of_table

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_EXCEL_SUFFIXES = (".xlsx", ".xlsm")
_PARQUET_SUFFIXES = (".parquet", ".geoparquet")
# What the libraries raise for a file that is damaged, or is not what its name says.
_UNREADABLE = (
    OSError, EOFError, ValueError, TypeError, LookupError, RuntimeError, ParseError,
    zipfile.BadZipFile, zlib.error, pyarrow.ArrowException, shapely.errors.ShapelyError,
)  # fmt: skip
# An edge this short stays within a centimetre of its course in any CRS.
_EDGE_METRES = 500


def read_features(path: Path, settings: VectorFile) -> gpd.GeoDataFrame:
    """The file's features in EPSG:4326. The index names each for messages.

    `attrs["mended"]` counts the shapes that were invalid, and `attrs["decimal"]` is a table's decimal mark.
    """
    return to_degrees(read_as_stored(path, settings), path)


def read_as_stored(path: Path, settings: VectorFile, with_identifiers: bool = False) -> gpd.GeoDataFrame:
    """With their own shapes and CRS; and `with_identifiers`, with any feature ids and every digit of whole numbers."""
    try:
        if not path.exists():
            raise JobError(f"There is no file at {path}. Relative paths start at the job file.")
        features = _read_any_format(path, settings, with_identifiers)
    except _UNREADABLE as error:
        raise JobError(f"{path} cannot be read as a vector file ({error}). Save it as GeoPackage or CSV.") from None
    if features.empty:
        raise JobError(f"{path} has no rows. Add some, or name another file.")
    return _with_crs(features, path, settings.crs)


def features_in_memory(table: pd.DataFrame, path: Path, settings: VectorFile) -> gpd.GeoDataFrame:
    """A user's table as `read_features` would give it. `path` is what messages call it."""
    if table.empty:
        raise JobError(f"{path} has no rows. Add some.")
    table = _numbered(table.rename(columns=str))
    if isinstance(table, gpd.GeoDataFrame):
        features = table if table.geometry.name == "geometry" else table.rename_geometry("geometry")
    else:
        features = features_of_table(table, path)
    return to_degrees(_with_crs(features, path, settings.crs), path)


def _with_crs(features: gpd.GeoDataFrame, path: Path, stated_crs: str | None) -> gpd.GeoDataFrame:
    return features.set_crs(crs_on_earth(stated_crs or features.crs or "EPSG:4326", path), allow_override=True)


def _read_any_format(path: Path, settings: VectorFile, with_identifiers: bool) -> gpd.GeoDataFrame:
    suffix = path.suffix.lower()
    if suffix in _TEXT_SUFFIXES:
        return features_of_table(tables.read_delimited(path, settings.encoding), path)
    if suffix in _EXCEL_SUFFIXES:
        return features_of_table(tables.read_excel(path, settings.layer), path)
    features = _read_parquet(path) if suffix in _PARQUET_SUFFIXES else read_layers(path, settings, with_identifiers)
    if features.geometry.name != "geometry":
        features = features.rename_geometry("geometry")
    return _numbered(features)


def _read_parquet(path: Path) -> gpd.GeoDataFrame:
    """One without GeoParquet's metadata, as WorldCereal writes some, is a plain table."""
    metadata = pyarrow.parquet.ParquetDataset(path).schema.metadata or {}
    if b"geo" in metadata:
        return gpd.read_parquet(path)
    table = pyarrow.parquet.read_table(path).to_pandas(ignore_metadata=True)
    return features_of_table(_numbered(table), path)


def _numbered(table: pd.DataFrame) -> pd.DataFrame:
    return table.set_index(pd.RangeIndex(1, len(table) + 1, name="feature"))


def to_degrees(features: gpd.GeoDataFrame, path: Path) -> gpd.GeoDataFrame:
    crs = features.crs
    shapes = features.geometry.force_2d()
    features.attrs["mended"] = int((shapes.notna() & ~shapes.is_valid).sum())
    if crs.is_projected:
        shapes = _mended(shapes).segmentize(_EDGE_METRES)
    else:
        _check_degrees(shapes, path)
    shapes = shapes.to_crs(4326)
    if np.isinf(shapes.total_bounds).any():
        raise JobError(f"{path} has coordinates that are impossible in `{crs.name}`. Give its true `crs`.")
    return features.set_geometry(_mended(shapes))


def _mended(shapes: gpd.GeoSeries) -> gpd.GeoSeries:
    return shapes.make_valid(method="structure", keep_collapsed=False)


def _check_degrees(shapes: gpd.GeoSeries, path: Path) -> None:
    bounds = shapes.bounds
    is_impossible = (bounds.abs() > [360, 90, 360, 90]).any(axis=1)
    if not is_impossible.any():
        return
    row = is_impossible.idxmax()
    x, y = bounds.loc[row, ["minx", "miny"]]
    if abs(x) <= 90 and abs(y) <= 180:
        remedy = "Its lon and lat look swapped; swap them back"
    else:
        remedy = "Mend it, or give the file's `crs`"
    raise JobError(f"{path}, {shapes.index.name} {row}: ({x}, {y}) is not (lon, lat) in degrees. {remedy}.")
