"""Sum a map in true hectares, over the whole region or by polygon."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from prestomap.pipeline.grid import Tile
from prestomap.pipeline.results.published import PublishedMaps, read_window
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.store import Store
from prestomap.stac import footprint

# A pixel's true area changes by less than a hundred thousandth over this many pixels.
_EVEN_PIXELS = 32
_WHOLE_REGION = ""


@dataclass
class _Sums:
    """Of the pixels that have a value. For values, `weighted` and `squares` are sums of each times its hectares."""

    pixels: int = 0
    hectares: float = 0
    weighted: float = 0
    squares: float = 0
    class_pixels: Counter[str] = field(default_factory=Counter)
    class_hectares: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, other: "_Sums") -> None:
        self.pixels += other.pixels
        self.hectares += other.hectares
        self.weighted += other.weighted
        self.squares += other.squares
        self.class_pixels.update(other.class_pixels)
        for name, hectares in other.class_hectares.items():
            self.class_hectares[name] += hectares

    @classmethod
    def of(cls, numbers: NDArray[Any], hectares: NDArray[np.float64], layer: Layer) -> "_Sums":
        """From packed (..., pixel)."""
        first = numbers[0] if layer.extra_dim else numbers
        is_known = np.isfinite(first) & (first != layer.fill)
        numbers = numbers[..., is_known]
        hectares = hectares[is_known]
        sums = cls(len(hectares), float(hectares.sum()))
        if not layer.class_names:
            sums.weighted = float(numbers @ hectares)
            sums.squares = float(numbers.astype(float) ** 2 @ hectares)
        elif layer.extra_dim:
            for name, is_present in zip(layer.extra_coords, numbers, strict=True):
                sums.class_pixels[name] = int(is_present.sum())
                sums.class_hectares[name] = float(is_present @ hectares)
        else:
            counts = np.bincount(numbers, minlength=max(layer.class_names) + 1)
            areas = np.bincount(numbers, hectares, len(counts))
            for code, name in layer.class_names.items():
                sums.class_pixels[name] = int(counts[code])
                sums.class_hectares[name] = float(areas[code])
        return sums

    def summary(self, layer: Layer) -> dict[str, Any]:
        summary: dict[str, Any] = {"pixels": self.pixels, "hectares": self.hectares}
        classes = layer.extra_coords or tuple(layer.class_names.values())
        if classes:
            sizes = {
                name: {"pixels": self.class_pixels[name], "hectares": self.class_hectares[name]} for name in classes
            }
            return summary | {"classes": sizes}
        if not self.hectares:
            return summary | {"mean": None, "deviation": None}
        mean = self.weighted / self.hectares
        return summary | {"mean": mean, "deviation": max(0, self.squares / self.hectares - mean**2) ** 0.5}


# By the names of a layer and a polygon.
_SumsByPolygon = dict[tuple[str, str], _Sums]


def hectares_of_pixels(window: Tile) -> NDArray[np.float64]:
    """(y, x)."""
    offsets = np.arange(0, window.size, _EVEN_PIXELS) + min(window.size, _EVEN_PIXELS) // 2
    east, north = np.meshgrid(window.box.west + offsets, window.box.north - 1 - offsets)
    coarse = window.zone.hectares(east.ravel(), north.ravel()).reshape(east.shape)
    return coarse.repeat(_EVEN_PIXELS, 0).repeat(_EVEN_PIXELS, 1)[: window.size, : window.size]


@dataclass(frozen=True)
class _SumTask(Task[tuple[Store, Sequence[Layer]], _SumsByPolygon]):
    """A polygon has the pixels whose centres it holds, and None has all."""

    window: Tile
    polygons: Mapping[str, shapely.Geometry | None]

    def describe(self, result: str) -> str:
        return f"Summing the areas of {self.window}"

    def run(self, shared: tuple[Store, Sequence[Layer]]) -> _SumsByPolygon:
        store, layers = shared
        hectares = hectares_of_pixels(self.window)
        pixels = {name: self._pixels_in(polygon) for name, polygon in self.polygons.items()}
        sums = {}
        for layer in layers:
            numbers = read_window(store, layer, self.window.zone, self.window.box, packed=True)
            for name, (rows, columns, is_inside) in pixels.items():
                inside = numbers[..., rows, columns][..., is_inside]
                sums[layer.name, name] = _Sums.of(inside, hectares[rows, columns][is_inside], layer)
        return sums

    def _pixels_in(self, polygon: shapely.Geometry | None) -> tuple[slice, slice, NDArray[np.bool_]]:
        """The rows and columns round it, and which of those pixels it has."""
        if polygon is None:
            return slice(None), slice(None), np.ones(self.window.box.shape, bool)
        centres = self.window.pixel_grid()
        shape = self.window.zone.project(polygon)
        left, bottom, right, top = shape.bounds
        rows = slice(*np.searchsorted(-centres.y, [-top, -bottom]))
        columns = slice(*np.searchsorted(centres.x, [left, right]))
        shapely.prepare(shape)
        return rows, columns, shapely.contains_xy(shape, *np.meshgrid(centres.x[columns], centres.y[rows]))


def census(maps: PublishedMaps) -> dict[str, dict[str, Any]]:
    """By layer, the summary of each map, its area of applicability, and the coverage. Each is saved for its version."""
    file = names.areas(maps.period)
    layers = [layer for layer in maps.store.layers.values() if layer.role in ("value", "applicable", "coverage")]
    versions = {layer.name: maps.version(layer.product) for layer in layers}
    saved = maps.output.read_json(file) or {}
    summaries = {
        name: saved["layers"][name]
        for name, version in saved.get("versions", {}).items()
        if versions.get(name) == version
    }
    due = [layer for layer in layers if layer.name not in summaries]
    if due:
        totals = _totals(maps, due, (_SumTask(window, {_WHOLE_REGION: None}) for window in maps.windows))
        summaries |= {layer.name: totals[layer.name, _WHOLE_REGION].summary(layer) for layer in due}
        maps.output.write_json(file, {"versions": versions, "layers": summaries})
    return summaries


def by_polygon(
    maps: PublishedMaps, layer: Layer, polygons: Mapping[str, shapely.Geometry]
) -> dict[str, dict[str, Any]]:
    polygon_names = list(polygons)
    tree = shapely.STRtree(list(polygons.values()))

    def tasks() -> Iterator[_SumTask]:
        for window in maps.windows:
            around = window.zone.degrees(*window.bounds)
            parts = {
                polygon_names[index]: footprint.polygonal(tree.geometries[index].intersection(around))
                for index in tree.query(around)
            }
            overlapping = {name: part for name, part in parts.items() if part.area}
            if overlapping:
                yield _SumTask(window, overlapping)

    totals = _totals(maps, [layer], tasks())
    return {name: totals[layer.name, name].summary(layer) for name in polygon_names}


def _totals(maps: PublishedMaps, layers: Sequence[Layer], tasks: Iterable[_SumTask]) -> _SumsByPolygon:
    totals: _SumsByPolygon = defaultdict(_Sums)

    def add(task: _SumTask, by_polygon: _SumsByPolygon) -> None:
        for key, sums in by_polygon.items():
            totals[key].add(sums)

    run_tasks(
        maps.run,
        Step("areas", len(maps.windows), "windows", quiet=True, work=Work.MAPS),
        tasks,
        (maps.store, layers),
        collect=add,
    )
    maps.check_unchanged()
    return totals
