"""From the cube, or straight from scenes, to the series that models take. Labels and maps both come this way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from uuid import UUID, uuid4

import numpy as np
from numpy.typing import NDArray

from prestomap.models import tensor_file
from prestomap.models.series import CHANNELS, NO_LANDCOVER, Series
from prestomap.pipeline.cube.composite import Composite, Made, Packed
from prestomap.pipeline.cube.contents import Contents, CubeTile, TileSource
from prestomap.pipeline.cube.directions import is_descending
from prestomap.pipeline.cube.dropped import DroppedScenes
from prestomap.pipeline.cube.weather import read_weather
from prestomap.pipeline.grid import Box, Index, Tile, Zone
from prestomap.pipeline.storage.arrays import ZoneArrays
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.output import Output
from prestomap.stac.bands import LANDCOVER
from prestomap.stac.months import Month
from prestomap.stac.scene import Axes
from prestomap.stac.settings import Network
from prestomap.stac.sources.weather_grid import at_pixels


@dataclass(frozen=True)
class PackedSeries:
    """Some pixels as the cube packs them: each layer (month, pixel) or (pixel,), and the weather on its own cells.

    `descending` says for each pixel whether its radar is of descending passes.
    """

    months: tuple[Month, ...]
    layers: tuple[Layer, ...]
    packed: Mapping[str, NDArray[Any]]
    latlon: NDArray[np.float64]
    weather: Mapping[str, NDArray[np.float32]]
    cells: Axes | None
    descending: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.latlon)

    def series(self, pixels: slice | NDArray[Any] = slice(None), months: Sequence[Month] = ()) -> Series:
        """In memory pixels vary fastest, which is what makes whole-array work on a series quick."""
        months = months or self.months
        first = self.months.index(months[0])
        steps = slice(first, first + len(months))
        latlon = self.latlon[pixels]
        values = np.full((len(CHANNELS), len(months), len(latlon)), np.nan, np.float32)
        landcover = np.full(values.shape[1:], NO_LANDCOVER, np.uint8)
        extra = {}
        for layer in self.layers:
            unpacked = layer.unpack(self.packed[layer.name][(steps if layer.is_monthly else ..., pixels)])
            if layer.name == LANDCOVER:
                landcover[:] = np.nan_to_num(unpacked, nan=NO_LANDCOVER)
            elif layer.name in CHANNELS:
                values[CHANNELS.index(layer.name)] = unpacked
            else:
                extra[layer.name] = np.broadcast_to(unpacked, landcover.shape).T
        if self.cells:
            fields = np.concatenate([monthly[steps] for monthly in self.weather.values()])
            by_pixel = at_pixels(fields, self.cells, latlon).T
            values[[CHANNELS.index(name) for name in self.weather]] = by_pixel.reshape(
                len(self.weather), len(months), -1
            )
        calendar = np.array([month.month - 1 for month in months], np.uint8)
        return Series(values.T, landcover.T, np.broadcast_to(calendar, landcover.T.shape), latlon, extra)


@dataclass(frozen=True)
class CubeReader:
    """A worker's view of the job's pixels: its own months and sources, whatever else the cube holds.

    Attributes:
        layers: All those of the job's sensors.
        imagery: The names of the layers whose values count as observations.
    """

    output: Output
    contents: Contents
    layers: Mapping[str, Layer]
    imagery: tuple[str, ...]
    weather_cells: Mapping[Zone, Axes]
    network: Network
    identity: UUID = field(default_factory=uuid4)

    @property
    def zones(self) -> Mapping[Zone, ZoneArrays]:
        """Empty if the job keeps no cube."""
        return self.contents.zones

    @property
    def months(self) -> tuple[Month, ...]:
        return tuple(self.contents.dealer.months)

    @property
    def inputs(self) -> tuple[Layer, ...]:
        """The layers that models take."""
        return tuple(layer for layer in self.layers.values() if layer.role == "value")

    def read(self, source: TileSource, east: Index, north: Index) -> PackedSeries:
        """Some pixels of a tile. There must be at least one."""
        zone = source.tile.zone
        if source.composites is None:
            return self._with_weather(zone, east, north, self.months, self.stored(zone, east, north, self.months))
        parts = [self._from_scenes(composite, east, north) for composite in source.composites]
        return self.assemble(zone, east, north, self.months, parts)

    def read_built(self, tile: Tile, east: Index, north: Index) -> PackedSeries:
        """Some pixels of a tile that a summary says the cube has.

        A shard that is gone with its record would read as no data, so the record of each empty month is looked for.
        """
        packed = self.stored(tile.zone, east, north, self.months)
        empty = {}
        for layer in self.inputs:
            by_month = packed[layer.name].reshape(-1, len(east))
            is_empty = (np.isnan(by_month) if layer.is_float else by_month == layer.fill).all(1)
            for step in np.flatnonzero(is_empty):
                empty[layer.product, self.months[step] if layer.is_monthly else None] = layer
        for (_, month), layer in empty.items():
            self.zones[tile.zone].require_recorded(layer, tile, month)
        return self._with_weather(tile.zone, east, north, self.months, packed)

    def of_made(self, source: CubeTile, made: Sequence[Made], east: Index, north: Index) -> PackedSeries:
        """Some pixels of a tile, from the whole of each of its composites."""
        tile = source.tile
        parts = []
        for composite, (packed, dropped) in zip(source.composites, made, strict=True):
            DroppedScenes(self.output).note(composite, dropped)
            parts.append({name: tile.box.pick(numbers, east, north) for name, numbers in packed.items()})
        return self.assemble(tile.zone, east, north, self.months, parts)

    def _from_scenes(self, composite: Composite, east: Index, north: Index) -> Packed:
        made = composite.at(east, north, self.network)
        DroppedScenes(self.output).note(composite, made.dropped)
        return made.packed

    def stored(
        self, zone: Zone, east: Index, north: Index, months: Sequence[Month], sensor: str | None = None
    ) -> Packed:
        """What the cube has at some pixels for a run of months, of one sensor or of all."""
        box = Box.around(east, north)
        layers = [layer for layer in self.inputs if sensor in (None, layer.product)]
        return {layer.name: box.pick(self.zones[zone].read(layer, box, months), east, north) for layer in layers}

    def assemble(
        self, zone: Zone, east: Index, north: Index, months: tuple[Month, ...], parts: Sequence[Packed]
    ) -> PackedSeries:
        """From what each composite has at the pixels, month after month."""
        packed = {}
        for layer in self.inputs:
            by_month = [part[layer.name] for part in parts if layer.name in part]
            packed[layer.name] = np.stack(by_month) if layer.is_monthly else by_month[0]
        return self._with_weather(zone, east, north, months, packed)

    def images(self, zone: Zone, box: Box, months: Sequence[Month], bands: Sequence[str]) -> NDArray[np.float32]:
        """(month, band, y, x) from the cube, for a run of months. A pixel that lacks any band lacks all."""
        layers = [self.layers[band] for band in bands]
        images = np.stack([layer.unpack(self.zones[zone].read(layer, box, months)) for layer in layers], axis=1)
        np.copyto(images, np.nan, where=np.isnan(images).any(1, keepdims=True))
        return images

    def observed_months(self, series: Series) -> NDArray[np.int64]:
        """(pixel,) months with an observation. A pixel with none gets no prediction from weather and place alone.

        Only in a job without imagery do the other sources count.
        """
        seen = np.zeros(series.landcover.shape, bool) if self.imagery else series.landcover != NO_LANDCOVER
        for name in self.imagery or (*CHANNELS, *series.extra):
            seen |= np.isfinite(series.values[..., CHANNELS.index(name)] if name in CHANNELS else series.extra[name])
        months: NDArray[np.int64] = seen.sum(1)
        return months

    def _with_weather(
        self, zone: Zone, east: Index, north: Index, months: tuple[Month, ...], packed: Packed
    ) -> PackedSeries:
        cells = self.weather_cells.get(zone)
        weather = {}
        if cells:
            monthly = [self._weather(zone, month, cells) for month in months]
            weather = {name: np.stack([fields[name] for fields in monthly]) for name in monthly[0]}
        lon, lat = zone.lonlat(east, north)
        descending = is_descending(self.contents.dealer.directions, zone, east, north)
        return PackedSeries(months, self.inputs, packed, np.column_stack([lat, lon]), weather, cells, descending)

    def _weather(self, zone: Zone, month: Month, cells: Axes) -> tensor_file.Arrays:
        weather_read = _weather_read_by(self.identity)
        if (zone, month) not in weather_read:
            weather_read[zone, month] = read_weather(self.output, zone, month, cells)
        return weather_read[zone, month]


@lru_cache(maxsize=4)
def _weather_read_by(reader: UUID) -> dict[tuple[Zone, Month], tensor_file.Arrays]:
    """A worker gets a new copy of the reader with each task, and reads the weather once."""
    return {}
