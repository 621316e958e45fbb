"""The files that GDAL reads: their layers, in archives too, and the text of a shapefile."""

import re
import warnings
import zipfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import geopandas as gpd
import pandas as pd
import pyogrio
import pyogrio.util

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.fields import VectorFile
from prestomap.pipeline.labels.text import decode

_ARCHIVE_SUFFIXES = (".zip", ".kmz")
_SUFFIXES_IN_ARCHIVES = (".shp", ".gpkg", ".geojson", ".kml")
# It has one character for each byte, so it loses nothing.
_BYTE_FOR_BYTE = "ISO-8859-1"
_FOLDER_COLUMN = "folder"
# Where a .dbf states its code page, and the code for "ANSI", which GDAL and QGIS write whatever the text is in.
_CODE_PAGE_BYTE = 29
_ANSI = bytes([87])
_OTHER_WORKBOOK_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")


class _Layer(NamedTuple):
    """`source` is what GDAL opens, and `member` the file within an archive or folder, or else nothing."""

    source: str
    member: str
    name: str

    @property
    def is_kml(self) -> bool:
        return self.source.lower().endswith(".kml")


def read_layers(path: Path, settings: VectorFile, with_identifiers: bool = False) -> gpd.GeoDataFrame:
    if path.suffix.lower() in _OTHER_WORKBOOK_SUFFIXES:
        raise JobError(f"{path} is a kind of workbook that cannot be read. Save it as .xlsx or CSV.")
    with warnings.catch_warnings(action="ignore"):  # GDAL's remarks on what it has mended by itself.
        chosen = _choose(_layers_of(path), settings.layer, path)
        try:
            tables = [_read_layer(layer, settings.encoding, path) for layer in chosen]
            return pd.concat(map(_with_identifiers, tables, chosen) if with_identifiers else tables)
        except UnicodeDecodeError:
            raise _not_as_declared(path) from None
        except UnboundLocalError:  # How pyogrio fails on a CRS whose text is not UTF-8.
            raise JobError(f"{path} has a CRS that cannot be read. Remove any .prj file, and give its `crs`.") from None


def _not_as_declared(path: Path) -> JobError:
    return JobError(
        f"{path} has text that is not in the encoding that its .cpg or its format states. Save it as UTF-8, or for "
        "a shapefile name the true one, as in `encoding: windows-1252`."
    )


def _layers_of(path: Path) -> list[_Layer]:
    layers = []
    for member, source in _sources(path).items():
        for name, geometry_type in pyogrio.list_layers(source):
            if geometry_type:
                layers.append(_Layer(source, member, name))
    return layers


def _sources(path: Path) -> dict[str, str]:
    """By member. GDAL looks only at the top of a zip file, and loses the columns of the folders in a KMZ file."""
    if path.is_dir():
        shapefiles = sorted(file for file in path.iterdir() if file.suffix.lower() == ".shp")
        if shapefiles:
            return {file.name: _undistorted(file) for file in shapefiles}
    if path.suffix.lower() not in _ARCHIVE_SUFFIXES:
        return {"": _undistorted(path)}
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    return {name: f"/vsizip/{path}/{name}" for name in members if name.lower().endswith(_SUFFIXES_IN_ARCHIVES)}


def _undistorted(path: Path) -> str:
    """pyogrio takes a path with `!` or `;` for a URL, and loses a part of it. It leaves GDAL's own paths alone."""
    is_distorted = pyogrio.util.vsi_path(str(path)) != str(path)
    return f"/vsisubfile/0,{path}" if is_distorted else str(path)


def _choose(layers: list[_Layer], wanted: str | None, path: Path) -> list[_Layer]:
    """The one that is wanted; or the only one; or all of a KML file, whose folders are layers to GDAL."""
    uses = Counter(layer.name for layer in layers)
    by_name = {layer.name if uses[layer.name] == 1 else f"{layer.member}:{layer.name}": layer for layer in layers}
    if wanted in by_name:
        return [by_name[wanted]]
    is_one_kml = len({layer.source for layer in layers}) == 1 and layers[0].is_kml
    if not wanted and (len(layers) == 1 or is_one_kml):
        return layers
    raise JobError(f"{path} has these layers with geometry: {', '.join(by_name) or 'none'}. Choose with `layer`.")


def _read_layer(layer: _Layer, encoding: str | None, path: Path) -> gpd.GeoDataFrame:
    is_shapefile = layer.source.lower().endswith(".shp")
    if is_shapefile and (encoding or not _states_encoding(layer, path)):
        undecoded = gpd.read_file(layer.source, encoding=_BYTE_FOR_BYTE, on_invalid="fix")
        return _with_decoded_text(undecoded, encoding, path)
    # Times with several offsets would otherwise be moved to UTC, and some into another month.
    features = gpd.read_file(layer.source, layer=layer.name, on_invalid="fix", datetime_as_string=True)
    if layer.is_kml and _FOLDER_COLUMN not in features.columns.str.lower():
        features[_FOLDER_COLUMN] = re.sub(r" \(#\d+\)$", "", layer.name)  # GDAL numbers folders that share a name.
    return features


def _with_identifiers(features: gpd.GeoDataFrame, layer: _Layer) -> gpd.GeoDataFrame:
    """A plain read drops the ids of a GeoPackage or GeoJSON, and makes floats of whole numbers if one is missing."""
    info = pyogrio.read_info(layer.source, layer=layer.name)
    whole = [name for name, dtype in zip(info["fields"], info["dtypes"], strict=True) if dtype.startswith("int")]
    rounded = [name for name in whole if name in features and features[name].dtype.kind == "f"]
    _, table = pyogrio.read_arrow(layer.source, layer.name, columns=rounded, read_geometry=False, return_fids=True)
    for name in rounded:
        features[name] = pd.array(table[name].to_pylist(), "Int64")
    ids = table.column(0).to_numpy()
    id_column = info["fid_column"] or "id"
    has_own_ids = info["fid_column"] or (info["driver"] == "GeoJSON" and list(ids) != list(range(len(ids))))
    if has_own_ids and id_column not in features:
        features.insert(0, id_column, ids)
    return features


def _states_encoding(shapefile: _Layer, path: Path) -> bool:
    """In a .cpg, or as a code page in its .dbf."""
    if pyogrio.read_info(shapefile.source)["encoding"] == _BYTE_FOR_BYTE:  # What pyogrio reports for none.
        return False
    has_cpg = bool(_start_of_part(shapefile, ".cpg", path).strip())
    return has_cpg or _start_of_part(shapefile, ".dbf", path)[_CODE_PAGE_BYTE:] != _ANSI


def _start_of_part(shapefile: _Layer, suffix: str, path: Path) -> bytes:
    """One of a shapefile's other files, up to and with the byte of the code page. Nothing if it is absent."""
    stem = (shapefile.member or path.name)[: -len(".shp")]
    with ExitStack() as stack:
        folder: Path | zipfile.Path = path if path.is_dir() else path.parent
        if shapefile.member and not path.is_dir():
            folder = zipfile.Path(stack.enter_context(zipfile.ZipFile(path)))
        for name in (stem + suffix, stem + suffix.upper()):
            if (folder / name).is_file():
                with (folder / name).open("rb") as file:
                    return file.read(_CODE_PAGE_BYTE + 1)
    return b""


def _with_decoded_text(features: gpd.GeoDataFrame, encoding: str | None, path: Path) -> gpd.GeoDataFrame:
    """Only the text of a .dbf is judged, as its header and its padding are like no writing."""
    text_columns = features.select_dtypes(["object", "string"]).columns
    undecoded = list(features.columns)
    for column in text_columns:
        undecoded.extend(features[column].dropna().unique())
    cells = {cell: cell.encode(_BYTE_FOR_BYTE) for cell in undecoded if isinstance(cell, str)}
    encoding = decode(b"\n".join(cells.values()), encoding, path).encoding
    decoded = {cell: content.decode(encoding) for cell, content in cells.items()}
    for column in text_columns:
        features[column] = features[column].map(lambda cell: decoded.get(cell, cell))
    return features.rename(columns=decoded)
