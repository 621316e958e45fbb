"""What a map has within each parcel. A pixel on a parcel's edge shows its neighbours too, and counts for little."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray
from scipy.sparse import csr_array

from prestomap.pipeline.grid import Tile, pixel_hash
from prestomap.pipeline.grid.polygons import PolygonPixels, hold_centres, pixels_in
from prestomap.pipeline.job.layer_names import COVERAGE
from prestomap.pipeline.results.published import PublishedMaps, read_window
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.store import Store

EDGE_WEIGHT = 0.1
# A pixel is an inner one if its centre is this many pixels within the parcel: about half its diagonal.
_INSET = 0.7
_SAMPLED_PIXELS = 12
# A parcel's counts of pixels, and its sums over those that are mapped.
_COUNTS = ["centres", "in_region", "clear", "pixels", "inner_pixels", "weight", "months"]


class ParcelSums(NamedTuple):
    """
    Attributes:
        counts: By parcel. Of its `centres`, those that are `in_region`, optically `clear` in some month, and mapped
            `pixels`; the `weight` and observed `months` of the last; and its `area` in pixels.
        outputs: (parcel, output): the weighted sums of probabilities or values.
        sample: Some mapped pixels of the parcels that were asked for, each with its `parcel` and `weight`.
    """

    counts: pd.DataFrame
    outputs: NDArray[np.float32]
    sample: pd.DataFrame


class _Layers(NamedTuple):
    store: Store
    outputs: Layer
    coverage: Layer
    colour: Layer


@dataclass(frozen=True)
class _SumTask(Task[_Layers, ParcelSums]):
    """`parcels` are the positions of the `shapes`, which are whole, in longitude and latitude."""

    window: Tile
    parcels: NDArray[np.intp]
    shapes: NDArray[Any]
    is_sampled: NDArray[np.bool_]

    def describe(self, result: str) -> str:
        return f"The parcels of {self.window}"

    def run(self, shared: _Layers) -> ParcelSums:
        zone = self.window.zone
        box = self.window.box
        shapes = zone.project(self.shapes)
        cores = shapely.buffer(shapes, -_INSET * zone.metres, quad_segs=2)
        packed = read_window(shared.store, shared.outputs, zone, box, packed=True).reshape(-1, *box.shape)
        coverage = read_window(shared.store, shared.coverage, zone, box)
        is_clear = np.isfinite(read_window(shared.store, shared.colour, zone, box)[0])

        counts = np.zeros((len(shapes), len(_COUNTS)))
        sums = np.zeros((len(shapes), len(packed)), np.float32)
        samples = []
        for pixels in pixels_in(shapes, zone.metres, within=box):
            rows, columns = box.cells(pixels.east, pixels.north)
            outputs = shared.outputs.unpack(packed[:, rows, columns])
            months = coverage[rows, columns]
            is_mapped = np.isfinite(outputs[0])
            is_inner = hold_centres(cores, pixels, zone.metres) & is_mapped
            weights = np.where(is_inner, 1, EDGE_WEIGHT) * is_mapped
            tallies = [np.ones(len(rows)), np.isfinite(months), is_clear[rows, columns], is_mapped, is_inner, weights]
            membership = csr_array(
                (np.ones(len(rows)), (pixels.polygon, np.arange(len(rows)))), (len(shapes), len(rows))
            )
            counts += membership @ np.column_stack([*tallies, np.nan_to_num(months) * is_mapped])
            sums += (membership * weights) @ np.nan_to_num(outputs.T, copy=False)
            samples.append(self._sample(pixels, weights))
        table = pd.DataFrame(counts, self.parcels, _COUNTS).assign(area=shapely.area(shapes) / zone.metres**2)
        return ParcelSums(table, sums, pd.concat(samples))

    def _sample(self, pixels: PolygonPixels, weights: NDArray[np.float64]) -> pd.DataFrame:
        columns = {"parcel": self.parcels[pixels.polygon], "east": pixels.east, "north": pixels.north}
        table = pd.DataFrame(columns).assign(epsg=self.window.zone.epsg, weight=weights)
        return _best_pixels(table[self.is_sampled[pixels.polygon] & (weights > 0)])


def _best_pixels(pixels: pd.DataFrame) -> pd.DataFrame:
    """Of each parcel, a fixed random choice, with the inner ones first."""
    draws = pixel_hash(pixels["east"].to_numpy(), pixels["north"].to_numpy())
    in_order = pixels.iloc[np.lexsort((draws, -pixels["weight"].to_numpy()))]
    return in_order.groupby("parcel").head(_SAMPLED_PIXELS)


def sum_parcels(maps: PublishedMaps, layer: Layer, shapes: gpd.GeoSeries, is_sampled: NDArray[np.bool_]) -> ParcelSums:
    """In the order of the shapes. `layer` has a map's probabilities, or its values."""
    geometries = shapes.to_numpy()

    def tasks() -> Iterator[_SumTask]:
        for window in maps.windows:
            parcels = np.sort(shapes.sindex.query(window.zone.degrees(*window.bounds)))
            if len(parcels):
                yield _SumTask(window, parcels, geometries[parcels], is_sampled[parcels])

    counts = np.zeros((len(shapes), len(_COUNTS)))
    areas = np.zeros(len(shapes))
    outputs = np.zeros((len(shapes), *(layer.extra_shape or (1,))), np.float32)
    samples = [pd.DataFrame(np.zeros((0, 5), np.int64), columns=["parcel", "east", "north", "epsg", "weight"])]

    def add(task: _SumTask, sums: ParcelSums) -> None:
        counts[task.parcels] += sums.counts[_COUNTS].to_numpy()
        areas[task.parcels] = sums.counts["area"]
        outputs[task.parcels] += sums.outputs
        samples.append(sums.sample)

    layers = _Layers(maps.store, layer, maps.layer(COVERAGE, "coverage"), maps.layer(COVERAGE, "colour"))
    due = list(tasks())
    run_tasks(maps.run, Step("parcels", len(due), "windows", work=Work.MAPS), due, layers, collect=add)
    maps.check_unchanged()
    table = pd.DataFrame(counts, columns=_COUNTS).assign(area=areas)
    return ParcelSums(table, outputs, _best_pixels(pd.concat(samples, ignore_index=True)))
