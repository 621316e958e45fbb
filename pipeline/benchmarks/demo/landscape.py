"""A synthetic landscape whose truth is known: fields with crop calendars, forest, water, villages and relief."""

from datetime import date
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rasterio.transform import Affine
from scipy.ndimage import correlate1d
from scipy.spatial import KDTree

from prestomap.pipeline.grid import DEFAULT_METRES
from prestomap.stac.bands import OPTICAL
from prestomap.stac.raster import Pixels


class Cover(NamedTuple):
    """Greenness rises from `rest` to `peak` around the day of the year `rises`, and goes back around `falls`.

    `tonnes` is the biomass of a healthy hectare, and `decibels` is what its structure adds to radar backscatter.
    """

    rises: int
    falls: int
    rest: float
    peak: float
    tonnes: float
    decibels: float
    colour: str


COVERS = {
    "wheat": Cover(85, 192, 0.12, 0.92, 16, -3.0, "#e8c547"),
    "barley": Cover(76, 178, 0.15, 0.88, 13, -1.5, "#c98b2c"),
    "maize": Cover(168, 280, 0.0, 0.95, 20, 3.0, "#e4572e"),
    "potato": Cover(152, 252, 0.0, 0.9, 11, 4.0, "#8d5a97"),
    "grass": Cover(70, 315, 0.5, 0.8, 8, -1.0, "#9bcf53"),
    "forest": Cover(115, 298, 0.35, 0.95, 12, 4.5, "#1e6b3a"),
    "water": Cover(100, 280, 0.0, 0.03, 0, -11.0, "#3a86c8"),
    "village": Cover(100, 290, 0.08, 0.25, 1, 7.0, "#777777"),
}
NAMES = tuple(COVERS)
_MAIZE = NAMES.index("maize")
_POTATO = NAMES.index("potato")
_GRASS = NAMES.index("grass")
_FOREST = NAMES.index("forest")
_WATER = NAMES.index("water")
_VILLAGE = NAMES.index("village")
_SHARE_OF_FIELDS = {
    "wheat": 0.24,
    "barley": 0.16,
    "maize": 0.2,
    "potato": 0.13,
    "grass": 0.19,
    "forest": 0.04,
    "village": 0.04,
}

# Reflectance in each of the `OPTICAL` bands.
_SOIL = np.array([0.075, 0.105, 0.135, 0.16, 0.185, 0.205, 0.22, 0.235, 0.31, 0.26])
_LEAF = np.array([0.022, 0.055, 0.025, 0.085, 0.33, 0.45, 0.48, 0.5, 0.18, 0.08])
_LAKE = np.array([0.035, 0.05, 0.032, 0.028, 0.018, 0.017, 0.014, 0.013, 0.008, 0.006])
_ROOF = np.array([0.12, 0.135, 0.155, 0.17, 0.18, 0.19, 0.2, 0.2, 0.23, 0.21])

_DISTRICT_PIXELS = 70
_STRIPS_IN_A_DISTRICT = 16
_FIELDS_IN_A_STRIP = 8
_MOWING_DAYS = 45
_TURNING_DAYS = 9

# A number for each parcel: a field, or all the woods, or all the lakes.
_ByParcel = NDArray[np.float64]


def smooth_noise(rng: np.random.Generator, shape: tuple[int, int], pixels: float) -> Pixels:
    """A field of unit variance whose features are about `pixels` across."""
    down = _spreading(shape[0], pixels)
    across = _spreading(shape[1], pixels)
    coarse = rng.standard_normal((down.shape[1], across.shape[1]), np.float32)
    field: Pixels = down @ coarse @ across.T
    return field


def _spreading(size: int, spacing: float) -> Pixels:
    """(pixel, knot): Gaussian weights that spread the values of evenly spaced knots over a line of pixels."""
    knots = np.arange(-2, size / spacing + 2)
    distances = np.arange(size)[:, None] / spacing - knots
    weights = np.exp(-(distances**2))
    weights[weights <= 1e-6] = 0
    return np.asarray(weights / np.linalg.norm(weights, axis=1, keepdims=True), np.float32)


class Landscape:
    """`cover` (an index into `names`), `biomass` in t/ha and `elevation` in m, on the 10 m grid of a UTM zone."""

    def __init__(
        self, shape: tuple[int, int], epsg: int = 32631, left: int = 499_200, top: int = 5_404_160, seed: int = 0
    ) -> None:
        self.shape = shape
        self.epsg = epsg
        self.seed = seed
        self.names = NAMES
        self.transform = Affine(DEFAULT_METRES, 0, left, 0, -DEFAULT_METRES, top)
        rng = np.random.default_rng(seed)
        scale = min(1.0, min(shape) / 200)  # A small landscape is to have some of everything too.

        relief = smooth_noise(rng, shape, 70 * scale) + 0.2 * smooth_noise(rng, shape, 18 * scale)
        shore, tree_line = np.quantile(relief[::4, ::4], [0.06, 0.84])
        self.elevation: Pixels = 120 + 14 * scale * (np.maximum(relief, shore) - shore)

        field_of_pixel, fields = lay_out_fields(rng, shape, max(scale, 0.4))
        field_covers = [NAMES.index(name) for name in _SHARE_OF_FIELDS]
        cover_of_field = rng.choice(field_covers, fields, p=list(_SHARE_OF_FIELDS.values()))
        # Woods on the hills and lakes in the hollows are two more parcels.
        self._parcel_of_pixel = np.select([relief > tree_line, relief < shore], [fields, fields + 1], field_of_pixel)
        self._cover_of_parcel = np.append(cover_of_field, [_FOREST, _WATER]).astype(np.uint8)
        self.cover: NDArray[np.uint8] = self._cover_of_parcel[self._parcel_of_pixel]

        parcels = len(self._cover_of_parcel)
        self._days_late_to_rise = rng.normal(0, 7, parcels)
        self._days_late_to_fall = rng.normal(0, 7, parcels)
        is_spring_crop = np.isin(self._cover_of_parcel, (_MAIZE, _POTATO))
        self._has_winter_crop = is_spring_crop & (rng.random(parcels) < 0.3)
        self._brightness = rng.uniform(0.75, 1.2, parcels)
        health = self._paint(rng.uniform(0.75, 1, parcels))
        self._vigour: Pixels = (health + 0.06 * smooth_noise(rng, shape, 6)).clip(0.4, 1.05)
        self.biomass: Pixels = self._paint(self._trait("tonnes")) * self._vigour

    def reflectance(self, day: date, band: str) -> Pixels:
        """A band on a clear day. As through a real sensor, pixels at a boundary mix both sides."""
        index = OPTICAL.index(band)
        cover = self._cover_of_parcel
        ground = np.select([cover == _WATER, cover == _VILLAGE], [_LAKE[index], _ROOF[index]], _SOIL[index])
        ground = ground * self._brightness
        leaf = _LEAF[index] * np.where(cover == _FOREST, 0.65, 1)
        added_by_leaves = self._paint(self._greenness(day) * (leaf - ground)) * self._vigour
        return blur(self._paint(ground) + added_by_leaves)

    def backscatter(self, day: date, polarisation: str) -> Pixels:
        """Linear power, before speckle."""
        greenness = self._greenness(day)
        is_permanent = np.isin(self._cover_of_parcel, (_FOREST, _WATER, _VILLAGE))
        structure = self._trait("decibels") * np.where(is_permanent, 1, greenness)
        background = -11.5 if polarisation == "VV" else -19.5 + 3 * greenness
        decibels = structure + background
        return blur(self._paint(10 ** (decibels / 10)))

    def _trait(self, name: str) -> _ByParcel:
        """A field of each parcel's `Cover`."""
        by_cover = np.array([getattr(cover, name) for cover in COVERS.values()], float)
        return by_cover[self._cover_of_parcel]

    def _paint(self, by_parcel: _ByParcel) -> Pixels:
        return np.asarray(by_parcel.astype(np.float32)[self._parcel_of_pixel])

    def _greenness(self, day: date) -> _ByParcel:
        day_of_year = day.timetuple().tm_yday
        risen = _share_turned(day_of_year, self._trait("rises") + self._days_late_to_rise)
        fallen = _share_turned(day_of_year, self._trait("falls") + self._days_late_to_fall)
        rest = self._trait("rest")
        greenness = rest + (self._trait("peak") - rest) * (risen - fallen)

        is_winter = not 75 < day_of_year < 300
        if is_winter:
            greenness[self._has_winter_crop] += 0.45
        is_mowing_season = 120 < day_of_year < 280
        if is_mowing_season:
            is_grass = self._cover_of_parcel == _GRASS
            days_since_mown = (day_of_year + 5 * self._days_late_to_rise[is_grass]) % _MOWING_DAYS
            greenness[is_grass] *= 0.6 + 0.4 * (days_since_mown / _MOWING_DAYS) ** 0.5
        return greenness


def _share_turned(day_of_year: int, turning_day: _ByParcel) -> _ByParcel:
    """From 0 long before the turning day, to 1 long after it."""
    return np.asarray(1 / (1 + np.exp((turning_day - day_of_year) / _TURNING_DAYS)))


def lay_out_fields(rng: np.random.Generator, shape: tuple[int, int], scale: float) -> tuple[NDArray[np.int32], int]:
    """Each pixel's field, and how many there can be. A district has its own bearing and size of field."""
    rows, columns = shape
    districts = max(2, round(rows * columns / (_DISTRICT_PIXELS * scale) ** 2))
    centres = rng.random((districts, 2)) * shape
    bearings = rng.uniform(0, np.pi, districts)
    widths, lengths = rng.uniform((9, 18), (18, 36), (districts, 2)).T * scale
    nearest_centre = KDTree(centres)
    field_of_pixel = np.empty(shape, np.int32)
    for row in range(rows):
        places = np.column_stack([np.full(columns, row), np.arange(columns)])
        _, district = nearest_centre.query(places)
        down, across = (places - centres[district]).T
        cos = np.cos(bearings[district])
        sin = np.sin(bearings[district])
        strip = (across * cos + down * sin) // widths[district]
        stagger = strip * 0.37
        field_in_strip = np.floor((down * cos - across * sin) / lengths[district] + stagger)
        strip_number = district * _STRIPS_IN_A_DISTRICT + strip % _STRIPS_IN_A_DISTRICT
        field_of_pixel[row] = strip_number * _FIELDS_IN_A_STRIP + field_in_strip % _FIELDS_IN_A_STRIP
    return field_of_pixel, districts * _STRIPS_IN_A_DISTRICT * _FIELDS_IN_A_STRIP


def blur(values: Pixels) -> Pixels:
    for axis in (0, 1):
        values = correlate1d(values, [0.15, 0.7, 0.15], axis, mode="nearest")
    return values
