"""Footprints and search areas in longitude and latitude, right at the antimeridian too."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import shapely
from shapely.affinity import translate

Box = tuple[float, float, float, float]

WORLD = shapely.box(-180, -90, 180, 90)
_SEARCH_DEGREES = 4
_SCENE_DEGREES = 3


def wrap(geometry: shapely.Geometry) -> shapely.Geometry:
    """Move whatever lies beyond 180 degrees east or west to where it belongs."""
    if WORLD.covers(geometry):
        return geometry
    parts = [translate(geometry, turn).intersection(WORLD) for turn in (-360, 0, 360)]
    return polygonal(shapely.union_all(parts))


def polygonal(geometry: shapely.Geometry) -> shapely.Geometry:
    """The geometry without its stray points and lines."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return shapely.union_all(parts[shapely.area(parts) > 0])


def from_box(west: float, south: float, east: float, north: float) -> shapely.Geometry:
    """A box that crosses the antimeridian if west is greater than east."""
    if west <= east:
        return wrap(shapely.box(west, south, east, north))
    return polygonal(
        shapely.GeometryCollection([shapely.box(west, south, 180, north), shapely.box(-180, south, east, north)])
    )


def from_geojson(geometry: Mapping[str, Any]) -> shapely.Geometry:
    """A footprint from an item's geometry, which may have empty parts, or run across the antimeridian unsplit."""
    parts = geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]
    return shapely.union_all(
        [from_ring(np.asarray_chkfinite(rings[0], float)[:, :2]) for rings in parts if rings and rings[0]]
    )


def from_ring(ring: np.ndarray[Any, Any]) -> shapely.Geometry:
    """The area inside a closed ring of (longitude, latitude), whose edges take the short way round the globe."""
    polygon = shapely.Polygon(ring)
    longest_step = np.abs(np.diff(ring[:, 0])).max(initial=0)
    # A box that spans the globe has edges of a full turn or so, and encloses nothing much once they are shortened.
    spans_globe = longest_step > 355 and polygon.equals(polygon.envelope)
    if longest_step > 180 and not spans_globe:
        unwrapped = np.unwrap(ring[:, 0], period=360)
        if math.isclose(unwrapped[0], unwrapped[-1], abs_tol=1e-6):
            polygon = shapely.Polygon(np.column_stack([unwrapped, ring[:, 1]]))
    return wrap(polygonal(shapely.make_valid(polygon)))


def search_boxes(region: shapely.Geometry) -> Iterator[Box]:
    """Boxes that cover the region, each small enough for one search."""
    west, south, east, north = region.bounds
    if max(east - west, north - south) <= _SEARCH_DEGREES:
        yield west, south, east, north
        return
    for x in np.arange(west, east, _SEARCH_DEGREES):
        column = region.intersection(shapely.box(x, south, x + _SEARCH_DEGREES, north))
        if not column.area:
            continue
        for y in np.arange(south, north, _SEARCH_DEGREES):
            square = polygonal(column.intersection(shapely.box(-180, y, 180, y + _SEARCH_DEGREES)))
            if square.area:
                yield square.bounds


def boxes_across_the_antimeridian(region: shapely.Geometry) -> Iterator[Box]:
    """Some footprints run on beyond 180 degrees. A server finds those only from the side on which they begin."""
    for side in (-180, 180):
        near = region.intersection(shapely.box(side - _SCENE_DEGREES, -90, side + _SCENE_DEGREES, 90))
        if near.area:
            _, south, _, north = near.bounds
            west, east = sorted((-side, -side * 0.9999))
            yield west, max(south - 1, -90), east, min(north + 1, 90)
