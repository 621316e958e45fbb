"""A stratified random sample of a map's pixels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.pipeline.grid import Tile, pixel_hash
from prestomap.pipeline.results.published import PublishedMaps, read_window
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.store import Store


def with_lonlat(pixels: pd.DataFrame, maps: PublishedMaps) -> pd.DataFrame:
    places = np.zeros((2, len(pixels)))
    for epsg, rows in pixels.groupby("epsg").indices.items():
        places[:, rows] = maps.grid.zone(epsg).lonlat(*pixels[["east", "north"]].to_numpy(np.int64)[rows].T)
    return pixels.assign(lon=places[0].round(7), lat=places[1].round(7))


def mapped_pixels(window: Tile, store: Store, layer: Layer) -> tuple[NDArray[Any], pd.DataFrame]:
    """The (y, x) mask of the pixels that have a value, and their table."""
    values = read_window(store, layer, window.zone, window.box)
    values = values[0] if layer.extra_dim else values
    is_known = np.isfinite(values)
    east, north = window.pixels(is_known)
    return is_known, pd.DataFrame({"epsg": window.zone.epsg, "east": east, "north": north, "value": values[is_known]})


class _Draw(NamedTuple):
    """`counts` has how many pixels are wanted of each stratum."""

    store: Store
    layer: Layer
    counts: Mapping[float, int]
    seed: int

    def lowest(self, table: pd.DataFrame) -> pd.DataFrame:
        table = table.sort_values("draw")
        return table[table.groupby("stratum").cumcount() < table["stratum"].map(self.counts)]


@dataclass(frozen=True)
class _DrawTask(Task[_Draw, pd.DataFrame]):
    window: Tile

    def describe(self, result: str) -> str:
        return f"Drawing from {self.window}"

    def run(self, shared: _Draw) -> pd.DataFrame:
        _, table = mapped_pixels(self.window, shared.store, shared.layer)
        of_place = pixel_hash(table["east"].to_numpy(), table["north"].to_numpy()) >> 32
        draw = pixel_hash(of_place, (table["north"] + (shared.seed << 21) + table["epsg"] * 7919).to_numpy())
        return shared.lowest(table.assign(draw=draw, stratum=table["value"] if shared.layer.class_names else 0))


def stratified_sample(maps: PublishedMaps, layer: Layer, counts: Mapping[float, int], seed: int) -> pd.DataFrame:
    """So many pixels of each class code. Each pixel has a fixed random draw, and the lowest are taken.

    Training pixels may be drawn like any other: without them, the sample would not stand for the whole map.
    """
    draw = _Draw(maps.store, layer, counts, seed)
    kept: list[pd.DataFrame] = []

    def keep_lowest(task: _DrawTask, drawn: pd.DataFrame) -> None:
        kept[:] = [draw.lowest(pd.concat([*kept, drawn]))]

    step = Step("sample", len(maps.windows), "windows", quiet=True, work=Work.MAPS)
    run_tasks(maps.run, step, map(_DrawTask, maps.windows), draw, collect=keep_lowest)
    maps.check_unchanged()
    return with_lonlat(kept[0].sort_values(["east", "north"]).sample(frac=1, random_state=seed), maps)
