"""A plain table as features, located by a pair of its columns or by a column of shapes."""

import re
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.labels import tables
from prestomap.pipeline.labels.blanks import are_blank, is_blank
from prestomap.pipeline.labels.decimals import parse_numbers

# In WKT or GeoJSON.
_START_OF_A_POLYGON = re.compile(r'polygon[ zm]*\(|polygon"', re.IGNORECASE)


def features_of_table(table: pd.DataFrame, path: Path) -> gpd.GeoDataFrame:
    """Columns that share a heading are left out, and named in `attrs["repeated"]`. Forms have many such."""
    is_repeated = table.columns.duplicated(keep=False)
    repeated = set(table.columns[is_repeated])
    columns = _location_columns(table, repeated, path)
    if len(columns) == 1:
        geometry = _shapes(table[columns[0]], path)
        has_decimal_commas = False
    else:
        x_cells = _as_text(table[columns[0]])
        y_cells = _as_text(table[columns[1]])
        geometry = _with_polygons(_points(x_cells, y_cells, path), table.loc[:, ~is_repeated], path)
        has_decimal_commas = x_cells.str.fullmatch(r"[^.]*,[^.]*").any()
    attributes = table.loc[:, ~is_repeated].drop(columns="geometry", errors="ignore")
    features = gpd.GeoDataFrame(attributes, geometry=geometry)
    features.attrs["decimal"] = "," if has_decimal_commas else "."
    features.attrs["repeated"] = sorted(repeated)
    return features


def _location_columns(table: pd.DataFrame, repeated: set[str], path: Path) -> tuple[str, ...]:
    choices = tables.location_columns(list(table.columns))
    if not choices:
        raise JobError(f"{path} has no columns `lon` and `lat`, or `geometry`. It has: {', '.join(table.columns)}.")
    ambiguous = [column for columns in choices for column in columns if column in repeated]
    if ambiguous:
        raise JobError(f"{path} has two columns called `{ambiguous[0]}`. Rename one.")
    if len(choices) == 1:
        return choices[0]
    filled = [columns for columns in choices if not are_blank(_as_text(table[columns[0]])).all()]
    if len(filled) > 1:
        listed = ", ".join(f"`{columns[0]}`" for columns in filled)
        raise JobError(f"{path} has several locations: {listed}. Rename the right one's columns to `lon` and `lat`.")
    return filled[0] if filled else choices[0]


def _as_text(cells: pd.Series) -> pd.Series:
    return cells.astype(str).where(cells.notna(), "")


def _points(x_cells: pd.Series, y_cells: pd.Series, path: Path) -> NDArray[np.object_]:
    """None where either cell is blank."""
    x = parse_numbers(x_cells, path)
    y = parse_numbers(y_cells, path)
    points: NDArray[np.object_] = shapely.points(x.fillna(0).to_numpy(), y.fillna(0).to_numpy())
    points[x.isna() | y.isna()] = None
    return points


def _with_polygons(points: NDArray[np.object_], table: pd.DataFrame, path: Path) -> NDArray[np.object_]:
    """Beside a polygon, `lon` and `lat` are only its centre. A row without one keeps its point."""
    for column in tables.shape_columns(table.columns):
        if any(_is_polygon(cell) for cell in table[column]):
            shapes = _shapes(table[column], path)
            has_area = (shapely.get_dimensions(shapes) == 2) & ~shapely.is_empty(shapes)
            return np.where(has_area, shapes, points)
    return points


def _is_polygon(cell: object) -> bool:
    """Also one that is cut short, as Excel cuts a long cell."""
    if isinstance(cell, str) and _START_OF_A_POLYGON.search(cell):
        return True
    return bool(shapely.get_dimensions(_shape(cell)) == 2)


def _shapes(cells: pd.Series, path: Path) -> NDArray[np.object_]:
    """None where the cell is blank."""
    shapes = np.full(len(cells), None, object)
    for position, (row, cell) in enumerate(cells.items()):
        if pd.isna(cell) is True or is_blank(str(cell)):
            continue
        shapes[position] = _shape(cell)
        if shapes[position] is None:
            raise JobError(
                f"{path}, {cells.index.name} {row}: `{cells.name}` is not WKT, WKB or GeoJSON. "
                "Mend it, or remove the column and give `lon` and `lat`."
            )
    return shapes


def _shape(cell: object) -> shapely.Geometry | None:
    text = str(cell)
    if isinstance(cell, bytes) or re.fullmatch(r"[0-9A-Fa-f]+", text):
        return shapely.from_wkb(cell if isinstance(cell, bytes) else text, on_invalid="ignore")
    if text.startswith("{"):
        return shapely.from_geojson(text, on_invalid="ignore")
    return shapely.from_wkt(text, on_invalid="ignore")
