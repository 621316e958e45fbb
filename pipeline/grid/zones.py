"""Zones: each is a CRS with square pixels that are counted from its origin."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyproj
import shapely
from numpy.typing import NDArray

from prestomap.stac import footprint
from prestomap.stac.raster import transformer

DEFAULT_METRES = 10
# The columns of a table that name a pixel.
PIXEL = ["epsg", "east", "north"]
_SQUARE_METRES_IN_A_HECTARE = 10_000

Index = NDArray[np.int64]
Coordinates = tuple[NDArray[np.float64], NDArray[np.float64]]


@dataclass(frozen=True, order=True)
class Zone:
    """A UTM zone in one hemisphere. It holds its western edge and the north holds the equator, so none overlap.

    A `sole` zone is instead a CRS of the user's choice, which holds the whole region. `metres` is a pixel's side.
    """

    epsg: int
    sole: bool = False
    metres: int = field(default=DEFAULT_METRES, repr=False)

    @staticmethod
    def epsg_at(lon: NDArray[Any], lat: NDArray[Any]) -> Index:
        first_of_hemisphere = np.where(lat >= 0, 32601, 32701)
        codes: Index = first_of_hemisphere + np.floor((lon + 180) / 6).astype(np.int64) % 60
        return codes

    @property
    def is_northern(self) -> bool:
        return self.epsg < 32700

    @property
    def name(self) -> str:
        if self.sole:
            return f"epsg{self.epsg}"
        return f"utm{self.epsg % 100:02d}{'n' if self.is_northern else 's'}"

    @property
    def area(self) -> shapely.Polygon:
        west = self.epsg % 100 * 6 - 186
        return shapely.box(west, 0, west + 6, 90 if self.is_northern else -90)

    def lonlat(self, east: Index, north: Index) -> Coordinates:
        """The centres of pixels."""
        return _transformed(self.epsg, 4326, (east + 0.5) * self.metres, (north + 0.5) * self.metres)

    def hectares(self, east: Index, north: Index) -> NDArray[np.float64]:
        """Each pixel's true area on the ellipsoid."""
        scale = pyproj.Proj(self.epsg).get_factors(*self.lonlat(east, north)).areal_scale
        return np.asarray(pixel_hectares(self.metres) / np.asarray(scale))

    def project(self, geometry: shapely.Geometry) -> shapely.Geometry:
        """A shape in longitude and latitude, in this zone's metres."""
        dense = shapely.segmentize(geometry, 0.01)
        return shapely.transform(dense, transformer(4326, self.epsg).transform, interleaved=False)

    def project_each(self, shapes: Any) -> Any:
        """The same for a GeoSeries."""
        return type(shapes)(self.project(shapes.to_numpy()), shapes.index)

    def degrees(self, left: float, bottom: float, right: float, top: float) -> shapely.Geometry:
        """A box of longitude and latitude that holds a box of this zone's metres."""
        return footprint.from_box(*transformer(self.epsg, 4326).transform_bounds(left, bottom, right, top))

    def belongs(self, region: shapely.Geometry, lon: NDArray[Any], lat: NDArray[Any]) -> NDArray[np.bool_]:
        """Which places are both in a region and in this zone."""
        shapely.prepare(region)
        inside: NDArray[np.bool_] = shapely.intersects_xy(region, lon, lat)
        if not self.sole:
            inside &= Zone.epsg_at(lon, lat) == self.epsg
        return inside


def pixel_hectares(metres: int) -> float:
    """A pixel's area on the map."""
    return metres**2 / _SQUARE_METRES_IN_A_HECTARE


def locate(lon: NDArray[Any], lat: NDArray[Any], sole: int | None, metres: int) -> tuple[Index, Index, Index]:
    """(epsg, east, north) of the pixel under each point: in its UTM zone, or in the `sole` CRS."""
    epsg = np.full(len(lon), sole) if sole else Zone.epsg_at(lon, lat)
    projected = np.zeros((2, len(lon)))
    for code in np.unique(epsg).tolist():
        in_zone = epsg == code
        projected[:, in_zone] = _transformed(4326, code, lon[in_zone], lat[in_zone])
    finite = np.nan_to_num(projected, posinf=-1e9, neginf=-1e9)
    east, north = np.floor(finite / metres).astype(np.int64)
    return epsg, east, north


def _transformed(source: int, target: int, x: NDArray[Any], y: NDArray[Any]) -> Coordinates:
    # pyproj takes an array of one element for a scalar.
    first, second = transformer(source, target).transform(np.append(x, [0, 0]), np.append(y, [0, 0]))
    return first[:-2], second[:-2]
