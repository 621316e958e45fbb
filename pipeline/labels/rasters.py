"""A raster of labels, as points at its cells' centres. A cell is the raster's, and a pixel is the grid's."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import rasterio
import shapely
from rasterio.errors import RasterioError
from rasterio.transform import xy
from rasterio.windows import Window, subdivide

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import PIXEL, Grid, pixel_hash
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.labels.crs import crs_on_earth
from prestomap.stac import footprint
from prestomap.stac.raster import transformer

RASTER_SUFFIXES = (".tif", ".tiff", ".img", ".jp2")
RASTER_COLUMN = "value"
RASTER_CELLS = "cells"
_WINDOW_SIDE = 1024
_MOST_OF_A_CLASS = 10_000
_MOST_MEASUREMENTS = 100_000
_MOST_DISTINCT_VALUES = 2000


def is_raster(path: Path) -> bool:
    return path.suffix.lower() in RASTER_SUFFIXES


def read_raster_labels(path: Path, spec: Map, grid: Grid, anywhere: bool = False) -> gpd.GeoDataFrame:
    """A fixed sample of the first band's cells in the region. `RASTER_CELLS` says how many cells each stands for.

    A raster can cover the world, so even with `anywhere` it is read beyond the region only if it has nothing within.
    """
    sample = _sample(path, spec, grid, grid.region)
    if sample.empty and anywhere:
        sample = _sample(path, spec, grid, footprint.WORLD)
    if sample.empty:
        raise JobError(f"{path} has no values within the region. Mend the region, or the file's `crs`.")
    sample.index = pd.RangeIndex(1, len(sample) + 1, name="cell")
    centres = shapely.points(sample[["lon", "lat"]])
    return gpd.GeoDataFrame(sample[[RASTER_COLUMN, RASTER_CELLS]], geometry=centres, crs=4326)


def _sample(path: Path, spec: Map, grid: Grid, area: shapely.Geometry) -> pd.DataFrame:
    try:
        with warnings.catch_warnings(action="ignore"), rasterio.open(path) as file:
            if not spec.crs and not file.crs:
                raise JobError(f"{path} has no CRS. Give its `crs`.")
            crs = crs_on_earth(spec.crs or file.crs.to_wkt(), path)
            every_cell = _cells_by_window(file, crs.srs, area)
            windows = (_one_for_each_pixel(cells, grid) for cells in every_cell)
            return _sample_measurements(windows) if spec.task == "regression" else _sample_classes(windows, path)
    except RasterioError as error:
        raise JobError(f"{path} cannot be read as a raster ({error}). Save it as GeoTIFF.") from None


def _cells_by_window(file: rasterio.DatasetReader, crs: str, region: shapely.Geometry) -> Iterator[pd.DataFrame]:
    """Tables of the region's cells that have a value, with their `lon`, `lat` and a fixed random `draw`."""
    to_degrees = transformer(crs, 4326)
    for window in subdivide(Window(0, 0, file.width, file.height), _WINDOW_SIDE, _WINDOW_SIDE):
        west, south, east, north = to_degrees.transform_bounds(*file.window_bounds(window))
        # A window that crosses the antimeridian is always read.
        if west < east and not region.intersects(shapely.box(west, south, east, north)):
            continue
        numbers = np.ma.masked_invalid(file.read(1, window=window, masked=True))
        if not numbers.count():
            continue
        rows, columns = np.nonzero(~np.ma.getmaskarray(numbers))
        rows = rows + window.row_off
        columns = columns + window.col_off
        x, y = xy(file.transform, rows, columns)
        lon, lat = to_degrees.transform(x, y)
        values = numbers.compressed() * file.scales[0] + file.offsets[0]
        cells = pd.DataFrame({RASTER_COLUMN: values, "lon": lon, "lat": lat, "draw": pixel_hash(columns, rows)})
        yield cells[shapely.intersects_xy(region, lon, lat)]


def _one_for_each_pixel(cells: pd.DataFrame, grid: Grid) -> pd.DataFrame:
    """Of the cells that share a pixel, the one nearest to its centre.

    Rare classes are sampled more densely than common ones. So if any cell could label its pixel, they would take the
    pixels that they only touch, and classes would lose their shares of the land.
    """
    lon = cells["lon"].to_numpy()
    lat = cells["lat"].to_numpy()
    epsg, east, north = grid.locate(lon, lat)
    degrees_off_centre = np.zeros(len(cells))
    for code in np.unique(epsg):
        in_zone = epsg == code
        centre_lon, centre_lat = grid.zone(code).lonlat(east[in_zone], north[in_zone])
        degrees_off_centre[in_zone] = np.hypot(lon[in_zone] - centre_lon, lat[in_zone] - centre_lat)
    located = cells.assign(epsg=epsg, east=east, north=north)
    nearest_first = located.iloc[np.argsort(degrees_off_centre, kind="stable")]
    return nearest_first.drop_duplicates(PIXEL)[cells.columns]


def _sample_measurements(windows: Iterable[pd.DataFrame]) -> pd.DataFrame:
    sample = pd.DataFrame()
    for cells in windows:
        sample = pd.concat([sample, cells]).sort_values("draw").head(_MOST_MEASUREMENTS)
    sample[RASTER_CELLS] = 1.0
    return sample


def _sample_classes(windows: Iterable[pd.DataFrame], path: Path) -> pd.DataFrame:
    """So many cells of each class, so that none swamps the rest."""
    sample = pd.DataFrame()
    class_sizes: Counter[float] = Counter()
    for cells in windows:
        class_sizes.update(cells[RASTER_COLUMN].value_counts().to_dict())
        if len(class_sizes) > _MOST_DISTINCT_VALUES:
            raise JobError(
                f"{path} has thousands of different values. If they are measurements, use `task: regression`."
            )
        candidates = pd.concat([sample, cells]).sort_values("draw")
        sample = candidates.groupby(RASTER_COLUMN).head(_MOST_OF_A_CLASS)
    if sample.empty:
        return sample
    sample = sample.reset_index(drop=True)
    classes = sample[RASTER_COLUMN]
    sample[RASTER_CELLS] = classes.map(class_sizes) / classes.groupby(classes).transform("size")
    return sample
