"""From the cube to the pixel timeseries that the model takes. Labels and maps both come this way."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.models.series import CHANNELS, NO_LANDCOVER, OPTICAL, RADAR, Series
from prestomap.pipeline.grid import Tile, Zone, bounding_window
from prestomap.pipeline.stages.plan import Plan
from prestomap.pipeline.stores.cube import CUBE, LAYERS, WEATHER_LEVEL
from prestomap.pipeline.stores.store import Frame, open_array
from prestomap.stac.bands import LANDCOVER, Kind
from prestomap.stac.months import Month
from prestomap.stac.scene import Axes
from prestomap.stac.sources.weather_grid import at_pixels

# Pixels that are unpacked at a time. The rest of the tile stays in 16 bits.
BATCH = 8192


@dataclass(frozen=True)
class CubeReader:
    """The job's view of the cube: its own months and sources, whatever else the cube holds."""

    url: str
    frames: dict[Zone, Frame]
    months: tuple[Month, ...]
    kinds: tuple[Kind, ...]
    weather_cells: dict[Zone, Axes]

    @classmethod
    def of(cls, plan: Plan, frames: dict[Zone, Frame]) -> "CubeReader":
        return cls(plan.output.url(CUBE), frames, plan.units.months, plan.units.kinds, plan.units.weather_cells)

    def series(self, tile: Tile, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> Iterator[tuple[slice, Series]]:
        """The series of some of a tile's pixels, in batches, each with its place among them."""
        if not len(rows):
            return
        frame, window = self.frames[tile.zone], bounding_window(rows, columns)
        steps = slice(frame.step(self.months[0]), frame.step(self.months[-1]) + 1)
        layers = [layer for kind in self.kinds for layer in LAYERS[kind] if layer.name in (*CHANNELS, LANDCOVER)]
        packed: dict[str, Any] = {
            layer.name: open_array(self.url, tile.zone, layer.name)[
                (steps if layer.leading else ..., *frame.window(tile, *window))
            ]
            for layer in layers
        }
        cells = self.weather_cells.get(tile.zone)
        weather: dict[str, Any] = {
            layer.name: open_array(self.url, tile.zone, layer.name, WEATHER_LEVEL)[steps]
            for layer in (LAYERS["weather"] if cells else ())
        }
        lon, lat = tile.target(*window).centres(4326)
        calendar = np.array([month.month - 1 for month in self.months], np.uint8)

        for start in range(0, len(rows), BATCH):
            part = slice(start, start + BATCH)
            y, x = rows[part] - window[0].start, columns[part] - window[1].start
            latlon = np.column_stack([lat[y, x], lon[y, x]])
            values = np.full((len(y), len(calendar), len(CHANNELS)), np.nan, np.float32)
            cover = np.full(values.shape[:2], NO_LANDCOVER, np.uint8)
            for layer in layers:
                unpacked = np.atleast_2d(layer.unpack(packed[layer.name][..., y, x])).T
                if layer.name == LANDCOVER:
                    cover[:] = np.nan_to_num(unpacked, nan=NO_LANDCOVER)
                else:
                    values[..., CHANNELS.index(layer.name)] = unpacked
            for name, fields in weather.items():
                if cells:
                    values[..., CHANNELS.index(name)] = at_pixels(fields, cells, latlon)
            yield part, Series(values, cover, np.broadcast_to(calendar, cover.shape), latlon)

    def observed_months(self, series: Series) -> NDArray[np.int64]:
        """(pixel,) months with an observation. A pixel with none gets no prediction from weather and place alone.

        Only in a job without satellite sources do the other sources count.
        """
        if {"s1", "s2"} & set(self.kinds):
            seen = np.isfinite(series.channels(RADAR + OPTICAL)).any(-1)
        else:
            seen = np.isfinite(series.values).any(-1) | (series.landcover != NO_LANDCOVER)
        months: NDArray[np.int64] = seen.sum(1)
        return months
