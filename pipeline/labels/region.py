"""The job's region as one shape in longitude and latitude."""

from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import shapely
from numpy.typing import NDArray

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Grid
from prestomap.pipeline.job.schema import UTM_LATITUDES, Job, Mask
from prestomap.pipeline.labels.spelling import class_key
from prestomap.pipeline.labels.values import find_column
from prestomap.pipeline.labels.vectors import read_features
from prestomap.pipeline.wording import some
from prestomap.stac import footprint


def grid_of(job: Job) -> Grid:
    return Grid(read_region(job), job.grid.tile, job.grid.crs, job.grid.resolution)


def read_region(job: Job) -> shapely.Geometry:
    if job.region.bbox:
        region = footprint.from_box(*job.region.bbox)
    else:
        path = Path(job.locate(str(job.region.file)))
        region = polygons_of(read_features(path, job.region).geometry)
        if region.is_empty:
            raise JobError(f"{path} has no polygons, so it outlines no region. Name a file that has, or give a `bbox`.")
    _, south, _, north = region.bounds
    if south < UTM_LATITUDES[0] or north > UTM_LATITUDES[1]:
        raise JobError(
            f"The region spans latitudes {south:g} to {north:g}, and UTM only 80 S to 84 N. Cut it to those."
        )
    shapely.prepare(region)
    return region


def read_mask_polygons(path: Path, mask: Mask) -> NDArray[Any]:
    features = read_features(path, mask)
    if mask.column:
        names = features[find_column(features, mask.column, path)].astype(str).fillna("")
        unknown = [name for name in mask.classes if class_key(name) not in set(names.map(class_key))]
        if unknown:
            known = some(sorted(set(names)))
            raise JobError(f"{path}: no polygon has `{unknown[0]}` as its `{mask.column}`. It has {known}.")
        features = features[names.map(class_key).isin(list(map(class_key, mask.classes)))]
    parts = features.geometry.explode().explode()
    polygons = parts[parts.geom_type == "Polygon"]
    if polygons.empty:
        raise JobError(f"{path} has no polygons, so it masks nothing. Name a file that has.")
    return np.asarray(on_the_globe(polygons).to_numpy())


def polygons_of(shapes: gpd.GeoSeries) -> shapely.Geometry:
    # Twice, as a collection can hold multi-part shapes.
    parts = shapely.get_parts(shapely.get_parts(shapes.dropna().to_numpy()))
    return shapely.union_all([split_at_antimeridian(part) for part in parts[shapely.area(parts) > 0]])


def on_the_globe(polygons: gpd.GeoSeries) -> gpd.GeoSeries:
    """Each one that crosses the antimeridian, or lies beyond it, is split or moved."""
    shapes = np.array(polygons.to_numpy(), object)
    west, _, east, _ = shapely.bounds(shapes).T
    for position in np.flatnonzero((west < -180) | (east > 180) | (east - west > 180)):
        shapes[position] = shapely.union_all(
            [split_at_antimeridian(part) for part in shapely.get_parts(shapes[position])]
        )
    return gpd.GeoSeries(shapes, polygons.index)


def split_at_antimeridian(polygon: shapely.Polygon) -> shapely.Geometry:
    """A polygon whose edges jump from 180 east to 180 west, or run on past it, as parts on either side."""
    west, _, east, _ = polygon.bounds
    if east - west <= 180:
        return footprint.wrap(polygon)
    rings = [footprint.from_ring(np.array(ring.coords)) for ring in shapely.get_rings(polygon)]
    outer, *holes = rings
    return outer.difference(shapely.union_all(holes))
