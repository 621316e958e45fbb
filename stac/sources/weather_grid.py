"""The weather's coarse grid: the cells that an area needs, and the cell that a pixel takes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.stac.footprint import Box
from prestomap.stac.scene import Axes

# How far a pixel looks for a valid cell when its own has no value, as on a coast in a product that covers only land.
_REACH_KM = 100
_EARTH_RADIUS_KM = 6371
_REACH_DEGREES = math.degrees(_REACH_KM / _EARTH_RADIUS_KM)


def around(axes: Axes, box: Box) -> Axes:
    """The cells that pixels in a box could take, north to south and west to east, in the box's own longitudes."""
    west, south, east, north = box
    latitude = np.array(axes.latitude)
    longitude = np.array(axes.longitude)
    latitude_margin = _REACH_DEGREES + _spacing(latitude)
    most_polar = min(max(-south, north) + latitude_margin, 88)
    longitude_margin = _REACH_DEGREES / math.cos(math.radians(most_polar)) + _spacing(longitude)
    longitude = near(longitude, (west + east) / 2)
    rows = latitude[(latitude >= south - latitude_margin) & (latitude <= north + latitude_margin)]
    columns = longitude[(longitude >= west - longitude_margin) & (longitude <= east + longitude_margin)]
    return Axes(latitude=tuple(np.unique(rows.round(5))[::-1]), longitude=tuple(np.unique(columns.round(5))))


def near(longitude: NDArray[Any], centre: float) -> NDArray[np.float64]:
    """The same longitudes, within half a turn of a centre."""
    turned: NDArray[np.float64] = longitude - 360 * np.round((longitude - centre) / 360)
    return turned


def nearest_index(axis: NDArray[Any], positions: NDArray[Any]) -> NDArray[np.intp]:
    """The index of the value nearest to each position, on an axis in any order."""
    order = np.argsort(axis)
    ascending = axis[order]
    midpoints = (ascending[1:] + ascending[:-1]) / 2
    return order[np.searchsorted(midpoints, positions)]


def at_pixels(fields: NDArray[np.float32], axes: Axes, latlon: NDArray[np.float64]) -> NDArray[np.float32]:
    """(pixel, field) from (field, latitude, longitude): each pixel's own cell, or else the nearest valid one."""
    from scipy.spatial import KDTree

    latitude = np.array(axes.latitude)
    longitude = np.array(axes.longitude)
    pixel_latitude = latlon[:, 0]
    pixel_longitude = near(latlon[:, 1], longitude.mean())
    rows = nearest_index(latitude, pixel_latitude)
    columns = nearest_index(longitude, pixel_longitude)
    has_row = abs(latitude[rows] - pixel_latitude) <= _spacing(latitude)
    has_column = abs(longitude[columns] - pixel_longitude) <= _spacing(longitude)
    values = np.where(has_row & has_column, fields[:, rows, columns], np.nan).astype(np.float32)

    # The sea is the same in every month, so fields with the same valid cells share one search.
    nearest_valid: dict[bytes, tuple[NDArray[np.float64], NDArray[np.intp]]] = {}
    for field, pixel_values in zip(fields, values, strict=True):
        valid = np.isfinite(field)
        lacking = np.isnan(pixel_values)
        if not (valid.any() and lacking.any()):
            continue
        key = valid.tobytes()
        if key not in nearest_valid:
            valid_rows, valid_columns = valid.nonzero()
            tree = KDTree(_on_sphere(latitude[valid_rows], longitude[valid_columns]))
            nearest_valid[key] = tree.query(_on_sphere(pixel_latitude[lacking], pixel_longitude[lacking]))
        distance, cell = nearest_valid[key]
        pixel_values[lacking] = np.where(distance <= _REACH_KM, field[valid][cell], np.nan)
    return values.T


def _spacing(axis: NDArray[Any]) -> float:
    return float(np.median(np.diff(np.sort(axis)))) if len(axis) > 1 else 0.0


def _on_sphere(latitude: NDArray[Any], longitude: NDArray[Any]) -> NDArray[np.float64]:
    lat = np.radians(latitude)
    lon = np.radians(longitude)
    unit: NDArray[np.float64] = np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    return unit * _EARTH_RADIUS_KM
