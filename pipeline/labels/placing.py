"""One file's labelled features, each with its pixels."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import PIXEL, Grid
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.labels import merging
from prestomap.pipeline.labels.blanks import are_blank
from prestomap.pipeline.labels.dates import label_dates
from prestomap.pipeline.labels.pixels import label_pixels
from prestomap.pipeline.labels.rasters import RASTER_CELLS, RASTER_COLUMN, is_raster, read_raster_labels
from prestomap.pipeline.labels.spelling import class_key
from prestomap.pipeline.labels.values import LabelValues, find_column, label_values
from prestomap.pipeline.labels.vectors import read_features

# Labels are taken to be swapped if that would bring them this near to the region, and so many times nearer.
_NEAR_DEGREES = 4
_TIMES_NEARER = 5
_MOST_MEASURED = 200


@dataclass(frozen=True)
class PlacedLabels:
    """
    Attributes:
        features: Every row of the file.
        shapes: Those of the rows that have a value, and a point or polygon.
        pixels: As in `Labels`, each with its `feature`. One pixel may have several rows.
    """

    features: gpd.GeoDataFrame
    parsed: LabelValues
    shapes: gpd.GeoSeries
    pixels: pd.DataFrame


def place_labels(path: Path, spec: Map, grid: Grid, anywhere: bool) -> PlacedLabels:
    features, column = _read_labelled_features(path, spec, grid, anywhere)
    return place_features(features, column, path, spec, grid, anywhere)


def place_features(
    features: gpd.GeoDataFrame, column: str | None, path: Path, spec: Map, grid: Grid, anywhere: bool
) -> PlacedLabels:
    parsed = label_values(features, column, spec, path)
    shapes = points_and_polygons(features.geometry[parsed.values.index], path)
    pixels = dated_pixels(features.loc[shapes.index], path, spec, grid, anywhere)
    pixels["value"] = parsed.values[pixels["feature"]].to_numpy()
    if is_raster(path):
        pixels["area"] = features[RASTER_CELLS][pixels["feature"]].to_numpy()
    return PlacedLabels(features, parsed, shapes, pixels)


def dated_pixels(features: gpd.GeoDataFrame, path: Path, spec: Map, grid: Grid, anywhere: bool) -> pd.DataFrame:
    """The features' pixels, each with its `date` and `group`."""
    pixels = label_pixels(features.geometry, grid, anywhere)
    is_inside = grid.holds(*pixels[PIXEL].to_numpy(np.int64).T)
    _check_places(features.geometry, pixels["feature"][is_inside].nunique(), len(pixels), grid, spec, path)
    pixels["date"] = label_dates(features, spec.date_column, path)[pixels["feature"]].to_numpy()
    return merging.with_groups(pixels, grid.metres, group_names(features, spec.group_column, path))


def group_names(features: gpd.GeoDataFrame, column: str | None, path: Path) -> pd.Series:
    """Of the features that have one, spelt alike."""
    if column is None:
        return pd.Series(dtype=str)
    names = features[find_column(features, column, path)].dropna().astype(str)
    return names[~are_blank(names)].map(class_key)


def _read_labelled_features(path: Path, spec: Map, grid: Grid, anywhere: bool) -> tuple[gpd.GeoDataFrame, str | None]:
    """The file's features, and the column that has their labels."""
    column = spec.column
    if is_raster(path):
        features = read_raster_labels(path, spec, grid, anywhere)
        column = RASTER_COLUMN
    else:
        features = read_features(path, spec)
    if spec.task != "change":
        return features, column
    # Every feature is a place that changed, but for a raster's zeros.
    if is_raster(path):
        features = features[features[RASTER_COLUMN] != 0]
    return features.assign(state="after"), "state"


def points_and_polygons(shapes: gpd.GeoSeries, path: Path) -> gpd.GeoSeries:
    is_unusable = shapes.isna() | shapes.is_empty | shapes.geom_type.str.contains("Line", na=False)
    if is_unusable.all():
        raise JobError(f"{path} has no labelled points or polygons. Give each row a location, and buffer any lines.")
    return shapes[~is_unusable]


def _check_places(shapes: gpd.GeoSeries, inside: int, pixels: int, grid: Grid, spec: Map, path: Path) -> None:
    if inside == len(shapes):
        return
    problem = f"{len(shapes) - inside} of {len(shapes)} labels fall outside the region"
    is_meant = spec.outside_labels == "use" and "outside_labels" in spec.model_fields_set
    swapped = shapely.transform(shapes.to_numpy(), np.fliplr)
    if not is_meant and shapely.intersects(grid.region, swapped).sum() > max(2 * inside, len(shapes) / 2):
        raise JobError(f"{path}: {problem}; they fit if lon and lat are swapped.{_way_out(spec)}")
    distance = _typical_distance(shapes.to_numpy(), grid)
    is_ready_made = spec.series is not None and spec.series == spec.labels
    # A ready-made series has the right bands wherever it lies, and tables from far away are usual.
    if not (is_meant or is_ready_made) and _typical_distance(swapped, grid) < min(
        _NEAR_DEGREES, distance / _TIMES_NEARER
    ):
        raise JobError(f"{path}: {problem}; they lie far nearer to it if lon and lat are swapped.{_way_out(spec)}")
    if not pixels:
        raise JobError(
            f"{path}: {problem}. They span {bounds_text(shapes.total_bounds)}, and it spans "
            f"{bounds_text(grid.region.bounds)}. Mend the region or the labels."
        )


def _way_out(spec: Map) -> str:
    return " If they are right as they are, set `outside_labels: use`." if spec.takes_outside_labels else ""


def _typical_distance(shapes: np.ndarray, grid: Grid) -> float:
    """From the region, in degrees."""
    some = shapes[:: len(shapes) // _MOST_MEASURED + 1]
    return float(np.median(shapely.distance(grid.region.convex_hull, some)))


def bounds_text(bounds: Iterable[float]) -> str:
    return "[" + ", ".join(f"{edge:.6g}" for edge in bounds) + "]"
