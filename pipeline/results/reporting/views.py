"""The pictures of the report's map: each layer, sampled from the overviews on one grid of bounded size."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyproj
import shapely
from matplotlib import colormaps
from matplotlib.colors import to_hex
from numpy.typing import NDArray

from prestomap.models.heads.decision import decide
from prestomap.pipeline.job.layer_names import COVERAGE
from prestomap.pipeline.results.colours import class_colours
from prestomap.pipeline.results.published import PublishedMaps, Summary, values_at
from prestomap.pipeline.results.reporting.pictures import Pixels, indexed, true_colour
from prestomap.pipeline.runtime.progress import counted
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.products import thresholds_of

# All pictures together have at most this many bytes before compression, and so a third more in the page.
_BYTES = 10_000_000
_LARGEST_SIDE = 2048
_LATTICE = 17
_BYTES_OF_TRUE_COLOUR = 4
# One for each whole percentage.
_SHADES = 101
_MOST_LABELS = 12


@dataclass(frozen=True)
class Shade:
    """One colour of a picture, and the class or value that it stands for, in words."""

    colour: str
    meaning: str


@dataclass(frozen=True)
class View:
    """A picture, and each of its `shades`, from which the page reads a place's value. True colour has none.

    The legend lists the shades; or if `is_ramp`, it draws them as a ramp from `low` to `high`.
    """

    title: str
    image: str
    note: str = ""
    shades: list[Shade] = field(default_factory=list)
    is_ramp: bool = False
    low: str = ""
    high: str = ""


class Canvas:
    """A region in one zone keeps its own pixels. Any other is drawn in an equal-area projection round its middle.

    Attributes:
        metres: The side of a picture's pixels.
        frame: For the page: the pictures' size in metres, and a lattice of their longitudes and latitudes.
    """

    def __init__(self, maps: PublishedMaps) -> None:
        self._store = maps.store
        region = maps.grid.region
        resolution = maps.grid.metres
        zones = list(maps.store.zones)
        longitudes = np.radians(shapely.get_coordinates(region)[:, 0])
        meridian = np.degrees(np.angle(np.exp(1j * longitudes).mean()))
        crs = (
            zones[0].epsg
            if len(zones) == 1
            else f"+proj=laea +ellps=WGS84 +lon_0={meridian} +lat_0={region.centroid.y}"
        )
        self._project: Any = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform
        x, y = self._project(*shapely.get_coordinates(shapely.segmentize(region, 0.5)).T)
        left, bottom, right, top = [round(edge / resolution) * resolution for edge in (min(x), min(y), max(x), max(y))]
        self._corner = left, top
        width = max(right - left, resolution)
        height = max(top - bottom, resolution)

        pictures = _BYTES_OF_TRUE_COLOUR + len(list(_view_makers(maps)))
        self.metres = max(resolution, max(width, height) / _LARGEST_SIDE, math.sqrt(width * height * pictures / _BYTES))
        self._shape = math.ceil(height / self.metres), math.ceil(width / self.metres)
        self._level = int(math.log2(self.metres / resolution))
        rows, columns = self._shape
        self._centres = self._lonlat(np.arange(rows) + 0.5, np.arange(columns) + 0.5).reshape(2, -1)
        lon, lat = self._lonlat(np.linspace(0, rows, _LATTICE), np.linspace(0, columns, _LATTICE))
        self.frame = {
            "height": rows * self.metres,
            "width": columns * self.metres,
            "lon": ((lon - meridian + 180) % 360 - 180 + meridian).round(6).tolist(),
            "lat": lat.round(6).tolist(),
        }

    def _lonlat(self, rows: NDArray[Any], columns: NDArray[Any]) -> NDArray[np.float64]:
        left, top = self._corner
        x, y = np.meshgrid(left + columns * self.metres, top - rows * self.metres)
        return np.asarray(np.nan_to_num(self._project(x, y, direction="INVERSE"), posinf=0))

    def read(self, layer: Layer, summary: Summary | None = None) -> Pixels:
        lon, lat = self._centres
        values = values_at(self._store, layer, lon, lat, self._level, summary)
        return values.reshape(*values.shape[:-1], *self._shape)


def views_of(maps: PublishedMaps, canvas: Canvas) -> list[View]:
    views = [make(canvas) for make in _view_makers(maps)]
    colour = canvas.read(maps.layer(COVERAGE, "colour"))
    if np.isfinite(colour).any():
        views.append(View("True colour", true_colour(colour), "The mean of the clear months."))
    return views


def _view_makers(maps: PublishedMaps) -> Iterator[Callable[[Canvas], View]]:
    """They are counted before any is drawn, as their number sets the size of the pictures."""
    for name in maps.names:
        yield from _makers_of_map(maps, name)
    yield partial(_coverage, maps.layer(COVERAGE, "coverage"), maps.job.period.months)


def _makers_of_map(maps: PublishedMaps, name: str) -> Iterator[Callable[[Canvas], View]]:
    layers = {layer.role: layer for layer in maps.store.layers.values() if layer.product == name}
    value = layers["value"]
    if value.extra_dim:
        for index, label in enumerate(value.extra_coords[:_MOST_LABELS]):
            of_class = partial(np.take, indices=index, axis=0)
            note = "Probability that it is there."
            yield partial(_probability, f"{name}: {label}", layers["probability"], note=note, summary=of_class)
    else:
        yield partial(_classed if value.class_names else _values, name, value)
        if "probability" in layers:
            yield partial(_confidence, value, layers["probability"])
    if "month" in layers:
        yield partial(_classed, f"{name}: month", layers["month"], note="The first month that shows the change.")
    if "upper" in layers:
        yield partial(_interval, layers["lower"], layers["upper"])
    if "applicable" in layers:
        yield partial(_applicability, layers["applicable"])
    if "model" in layers:
        yield partial(_classed, f"{name}: model", layers["model"], note="Which model made each pixel.")


def _confidence(value: Layer, probability: Layer, canvas: Canvas) -> View:
    thresholds = thresholds_of(value, probability)

    def of_mapped_class(probabilities: Pixels) -> Pixels:
        return np.asarray((probabilities.T * decide("classification", probabilities.T, thresholds)).sum(1))

    note = "The probability of the mapped class."
    return _probability(f"{value.product}: confidence", probability, canvas, note, of_mapped_class)


def _classed(title: str, layer: Layer, canvas: Canvas, note: str = "", shades: list[Shade] | None = None) -> View:
    names = list(layer.class_names.values())
    shades = shades or [Shade(colour, name) for colour, name in zip(class_colours(names), names, strict=True)]
    values = canvas.read(layer)
    codes = np.array(list(layer.class_names))
    order = np.argsort(codes)
    indices = np.where(np.isnan(values), np.nan, order[np.searchsorted(codes[order], np.nan_to_num(values))])
    return View(title, indexed(indices, [shade.colour for shade in shades]), note, shades)


def _applicability(layer: Layer, canvas: Canvas) -> View:
    note = "Where the land is unlike any label, the accuracy given here does not hold."
    shades = [Shade("#d1495b", "unlike any label"), Shade("#dfe7e2", "like the labels")]
    return _classed(f"{layer.product}: applicability", layer, canvas, note, shades)


def _probability(title: str, layer: Layer, canvas: Canvas, note: str, summary: Summary) -> View:
    meanings = [f"{share:.0%}" for share in np.linspace(0, 1, _SHADES)]
    image, shades = _shaded(canvas.read(layer, summary), 0, 1, meanings)
    return View(title, image, note, shades, is_ramp=True, low="0%", high="100%")


def _coverage(layer: Layer, months: int, canvas: Canvas) -> View:
    meanings = [f"{count} of {counted(months, 'month')}" for count in range(months + 1)]
    image, shades = _shaded(canvas.read(layer), 0, months, meanings)
    note = "Months in which a satellite saw the pixel."
    return View("Coverage", image, note, shades, is_ramp=True, low="0", high=str(months))


def _values(title: str, layer: Layer, canvas: Canvas) -> View:
    return _ramp(title, canvas.read(layer))


def _interval(lower: Layer, upper: Layer, canvas: Canvas) -> View:
    half_width = (canvas.read(upper) - canvas.read(lower)) / 2
    return _ramp(f"{lower.product}: confidence", half_width, "Half the width of the 90% interval.", sign="± ")


def _ramp(title: str, values: Pixels, note: str = "", sign: str = "") -> View:
    """The lowest and the highest hundredth of the values take the ramp's ends, so that outliers do not flatten it."""
    known = values[np.isfinite(values)]
    low, high = np.quantile(known, [0.01, 0.99]) if len(known) else (0, 1)
    step = (high - low) / (_SHADES - 1)
    decimals = max(0, math.ceil(-math.log10(step))) if step else 2
    numbers = [f"{sign}{value:z,.{decimals}f}" for value in np.linspace(low, high, _SHADES)]
    meanings = [f"{numbers[0]} or less", *(f"about {number}" for number in numbers[1:-1]), f"{numbers[-1]} or more"]
    image, shades = _shaded(values, low, high, meanings)
    return View(title, image, note, shades, is_ramp=True, low=numbers[0], high=numbers[-1])


def _shaded(values: Pixels, low: float, high: float, meanings: list[str]) -> tuple[str, list[Shade]]:
    """A picture in evenly spaced shades, one for each meaning."""
    colours = [to_hex(colour) for colour in colormaps["viridis"](np.linspace(0, 1, len(meanings)))]
    positions = ((values - low) / max(high - low, 1e-9)).clip(0, 1)
    image = indexed(np.rint(positions * (len(colours) - 1)), colours)
    return image, [Shade(colour, meaning) for colour, meaning in zip(colours, meanings, strict=True)]
