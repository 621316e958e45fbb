"""The pixels of the fixed grid that points and polygons label. Tiles play no part in choosing them."""

from collections.abc import Iterator
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from prestomap.pipeline.grid import PIXEL, Grid, Index, Zone, locate, pixel_hash
from prestomap.pipeline.grid.polygons import pixels_in
from prestomap.pipeline.job.schema import UTM_LATITUDES
from prestomap.pipeline.labels.region import on_the_globe
from prestomap.stac import footprint

PIXELS_PER_POLYGON = 100
# Those are chosen from a lattice that has at least this many in the polygon, and at most that many in its bounds.
_ENOUGH_CANDIDATES = 10 * PIXELS_PER_POLYGON
_MOST_CANDIDATES = 250_000
_UTM_WORLD = shapely.box(-180, UTM_LATITUDES[0], 180, UTM_LATITUDES[1])


class _Pieces(NamedTuple):
    """What features' polygons have in one zone, in its metres and indexed by feature.

    They are `of_region` if they were cut to the region, whose pixels alone they may then have.
    """

    zone: Zone
    shapes: gpd.GeoSeries
    of_region: bool


def label_pixels(shapes: gpd.GeoSeries, grid: Grid, anywhere: bool = False) -> pd.DataFrame:
    """A row for each labelled pixel of the region: `feature`, `polygon`, and the pixel's zone and place in it.

    `area` is the land that it stands for, in pixels. With `anywhere`, pixels outside the region count too, in UTM.
    """
    # Twice, as a collection can hold multi-part shapes.
    parts = shapes.explode().explode()
    tables = [_pixels_under(parts[parts.geom_type == "Point"], grid, anywhere)]
    areas = [pd.Series(dtype=float)]
    for pieces in _pieces(on_the_globe(parts[parts.geom_type == "Polygon"]), grid, anywhere):
        pixels = _pixels_within(pieces)
        tables.append(pixels[grid.holds(*pixels[PIXEL].to_numpy(np.int64).T)] if pieces.of_region else pixels)
        areas.append(pieces.shapes.area / grid.metres**2)

    pixels = _limit_polygons(pd.concat(tables, ignore_index=True))
    return pixels.assign(area=_areas(pixels, pd.concat(areas).groupby(level=0).sum()))


def pixel_centres(pixels: pd.DataFrame, metres: int) -> pd.DataFrame:
    """`lat` and `lon`, with the index of the pixels."""
    places = np.zeros((2, len(pixels)))
    east, north = pixels[["east", "north"]].to_numpy(np.int64).T
    for epsg, rows in pixels.groupby("epsg").indices.items():
        places[:, rows] = Zone(int(epsg), metres=metres).lonlat(east[rows], north[rows])
    return pd.DataFrame({"lat": places[1], "lon": places[0]}, pixels.index)


def _pixels_under(points: gpd.GeoSeries, grid: Grid, anywhere: bool) -> pd.DataFrame:
    lon = points.x.to_numpy()
    lat = points.y.to_numpy()
    located = np.array(grid.locate(lon, lat))
    is_kept = grid.holds(*located)
    if anywhere:
        is_beyond = ~is_kept & (UTM_LATITUDES[0] <= lat) & (lat <= UTM_LATITUDES[1])
        located[:, is_beyond] = locate((lon[is_beyond] + 180) % 360 - 180, lat[is_beyond], None, grid.metres)
        is_kept |= is_beyond
    epsg, east, north = located
    return _table(points.index.to_numpy(), epsg, east, north, is_polygon=False)[is_kept]


def _table(features: Index, epsg: Index | int, east: Index, north: Index, is_polygon: bool) -> pd.DataFrame:
    return pd.DataFrame({"feature": features, "epsg": epsg, "east": east, "north": north, "polygon": is_polygon})


def _pieces(polygons: gpd.GeoSeries, grid: Grid, anywhere: bool) -> Iterator[_Pieces]:
    if grid.epsg or not anywhere:
        for zone in grid.extents:
            yield _Pieces(zone, zone.project_each(_within(polygons, grid.parts[zone])), of_region=True)
    if not anywhere or polygons.empty:
        return
    land = _UTM_WORLD.difference(grid.region) if grid.epsg else _UTM_WORLD
    polygons = _within(polygons, land)
    for number in range(1, 61):
        for zone in (Zone(32600 + number, metres=grid.metres), Zone(32700 + number, metres=grid.metres)):
            nearby = polygons.iloc[np.sort(polygons.sindex.query(zone.area))]
            if len(nearby):
                yield _Pieces(zone, zone.project_each(_within(nearby, zone.area)), of_region=False)


def _within(polygons: gpd.GeoSeries, area: shapely.Geometry) -> gpd.GeoSeries:
    """Without those that have nothing there."""
    shapely.prepare(area)
    shapes = np.array(polygons.to_numpy(), object)
    is_touching = shapely.intersects(area, shapes)
    for position in np.flatnonzero(is_touching & ~shapely.covers(area, shapes)):
        shapes[position] = footprint.polygonal(shapes[position].intersection(area))
    return gpd.GeoSeries(shapes, polygons.index)[is_touching & (shapely.area(shapes) > 0)]


def _pixels_within(pieces: _Pieces) -> pd.DataFrame:
    """Pixels whose centres a polygon holds, thinned to a lattice if it is large; or the one under it, if it is tiny."""
    metres = pieces.zone.metres
    shapes = pieces.shapes.to_numpy()
    features = pieces.shapes.index.to_numpy()
    has_pixel = np.zeros(len(shapes), bool)
    tables = []
    for pixels in pixels_in(shapes, metres, _strides(pieces.shapes, metres)):
        has_pixel[pixels.polygon] = True
        table = _table(features[pixels.polygon], pieces.zone.epsg, pixels.east, pixels.north, is_polygon=True)
        tables.append(table if pieces.of_region else _limit_polygons(table))
    middles = shapely.get_coordinates(shapely.point_on_surface(shapes[~has_pixel]))
    east, north = (middles.T // metres).astype(np.int64)
    return pd.concat([*tables, _table(features[~has_pixel], pieces.zone.epsg, east, north, is_polygon=True)])


def _strides(polygons: gpd.GeoSeries, metres: int) -> Index:
    west, south, east, north = shapely.bounds(polygons.to_numpy()).T / metres
    with_enough = np.floor(np.sqrt(polygons.area.to_numpy() / metres**2 / _ENOUGH_CANDIDATES))
    with_few_enough = np.ceil(np.sqrt((east - west) * (north - south) / _MOST_CANDIDATES))
    return np.asarray(np.maximum(with_enough, with_few_enough).clip(1), np.int64)


def _limit_polygons(pixels: pd.DataFrame) -> pd.DataFrame:
    """Every point, and a fixed random choice of each polygon's pixels."""
    draws = pixel_hash(pixels["east"].to_numpy(), pixels["north"].to_numpy())
    shuffled = pixels.iloc[np.argsort(draws, kind="stable")]
    is_chosen = shuffled.groupby("feature").cumcount() < PIXELS_PER_POLYGON
    return shuffled[is_chosen | ~shuffled["polygon"]]


def _areas(pixels: pd.DataFrame, polygon_areas: pd.Series) -> pd.Series:
    """A polygon's pixels share its area, however few are taken.

    A point is one pixel; or beside polygons a typical polygon, so that a class with only points does not vanish from
    the map.
    """
    pixels_taken = pixels.groupby("feature")["polygon"].transform("sum")
    shares = pixels["feature"].map(polygon_areas) / pixels_taken
    point_area = float(polygon_areas.median()) if len(polygon_areas) else 1.0
    return shares.where(pixels["polygon"], point_area).astype(float)
