"""The weather's coarse grid: the cells that an area needs, and the cell that a pixel takes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from prestomap.stac.footprint import Box
from prestomap.stac.scene import Axes

# How far a pixel looks for a valid cell when its own has no value, as on a coast in a product that covers only land.
_REACH_KM = 100
_EARTH_RADIUS_KM = 6371
_REACH_DEGREES = math.degrees(_REACH_KM / _EARTH_RADIUS_KM)


def around(axes: Axes, box: Box) -> Axes:
    """The cells that pixels in a box could take, north to south and west to east, in the box's own longitudes."""
    west, south, east, north = box
    latitude, longitude = np.array(axes.latitude), np.array(axes.longitude)
    margin = _REACH_DEGREES + _spacing(latitude)
    across = _REACH_DEGREES / math.cos(math.radians(min(max(-south, north) + margin, 88))) + _spacing(longitude)
    longitude = near(longitude, (west + east) / 2)
    rows = latitude[(latitude >= south - margin) & (latitude <= north + margin)]
    columns = longitude[(longitude >= west - across) & (longitude <= east + across)]
    return Axes(latitude=tuple(np.unique(rows.round(5))[::-1]), longitude=tuple(np.unique(columns.round(5))))


def near(longitude: NDArray[Any], centre: float) -> NDArray[np.float64]:
    """The same longitudes, within half a turn of a centre."""
    turned: NDArray[np.float64] = longitude - 360 * np.round((longitude - centre) / 360)
    return turned


def nearest_index(axis: NDArray[Any], positions: NDArray[Any]) -> NDArray[np.intp]:
    order = np.argsort(axis)
    return order[np.searchsorted((axis[order][1:] + axis[order][:-1]) / 2, positions)]


def at_pixels(fields: NDArray[np.float32], axes: Axes, latlon: NDArray[np.float64]) -> NDArray[np.float32]:
    """(pixel, field) from (field, latitude, longitude): each pixel's own cell, or else the nearest valid one."""
    latitude, longitude = np.array(axes.latitude), np.array(axes.longitude)
    lat, lon = latlon[:, 0], near(latlon[:, 1], longitude.mean())
    rows, columns = nearest_index(latitude, lat), nearest_index(longitude, lon)
    own = (abs(latitude[rows] - lat) <= _spacing(latitude)) & (abs(longitude[columns] - lon) <= _spacing(longitude))
    values = np.where(own, fields[:, rows, columns], np.nan).astype(np.float32)

    searched: dict[bytes, tuple[NDArray[np.float64], NDArray[np.intp]]] = {}
    for field, at in zip(fields, values, strict=True):
        valid, lacking = np.isfinite(field), np.isnan(at)
        if valid.any() and lacking.any():
            if (pattern := valid.tobytes()) not in searched:  # The sea is the same in every month.
                row, column = valid.nonzero()
                tree = KDTree(_on_sphere(latitude[row], longitude[column]))
                searched[pattern] = tree.query(_on_sphere(lat[lacking], lon[lacking]))
            distance, cell = searched[pattern]
            at[lacking] = np.where(distance <= _REACH_KM, field[valid][cell], np.nan)
    return values.T


def _spacing(axis: NDArray[Any]) -> float:
    return float(np.median(np.diff(np.sort(axis)))) if len(axis) > 1 else 0.0


def _on_sphere(latitude: NDArray[Any], longitude: NDArray[Any]) -> NDArray[np.float64]:
    lat, lon = np.radians(latitude), np.radians(longitude)
    unit: NDArray[np.float64] = np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    return unit * _EARTH_RADIUS_KM
