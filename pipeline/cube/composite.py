"""One sensor's composite for one tile and month: what goes into it, and making it from its scenes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.cube.directions import Choice, Square, direction_masks
from prestomap.pipeline.grid import Box, ClippedTile, Index, Tile
from prestomap.pipeline.storage.layers import TIME, Layer, Product, class_attributes
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.stac import dropping
from prestomap.stac.blocks import Shelf
from prestomap.stac.dropping import Composited
from prestomap.stac.errors import ReadError
from prestomap.stac.months import Month
from prestomap.stac.scene import Scene
from prestomap.stac.sensor import CompositeRequest, Sensor
from prestomap.stac.settings import Network, Source

# By layer: (y, x) or (pixel,), as the cube stores them.
Packed = dict[str, NDArray[Any]]


def product_of(sensor: Sensor) -> Product:
    """The cube's layers for a sensor."""
    layers = [
        Layer(
            variable.name,
            sensor.name,
            "coverage" if variable.is_count else "value",
            variable.dtype,
            {**variable.attributes, **(class_attributes(variable.classes) if variable.classes else {})},
            variable.scale,
            TIME if sensor.is_monthly else None,
            overview=None,
        )
        for variable in sensor.variables
    ]
    return Product(sensor.name, "", tuple(layers))


@dataclass(frozen=True)
class Composite:
    """
    Attributes:
        month: None for a sensor that is not monthly.
        scenes: Those that the catalogue has, and `provenance` is that of a composite made from them.
        gone: The ids of scenes that it once had, and that have been withdrawn or deleted.
        fingerprint: What results that use it are tied to. A scene's being gone does not change it.
        is_stored: Whether the cube has it.
    """

    source: Source
    clipped: ClippedTile
    month: Month | None
    scenes: tuple[Scene, ...]
    provenance: Provenance
    fingerprint: str
    gone: frozenset[str] = frozenset()
    directions: Mapping[Square, Choice] = field(default_factory=dict)
    is_stored: bool = False

    @property
    def tile(self) -> Tile:
        return self.clipped.tile

    @property
    def sensor(self) -> Sensor:
        return self.source.sensor

    def __str__(self) -> str:
        return f"{self.tile} {self.sensor.name}" + (f" {self.month}" if self.month else "")

    def read(self, box: Box, network: Network, shelf: Shelf | None = None) -> Composited:
        """(y, x) in physical units."""
        grid = box.pixel_grid(self.tile.zone).sharing(shelf)
        masks = direction_masks(self.directions, grid)
        return dropping.composite(CompositeRequest(self.source, self.scenes, self.month, grid, network, masks))

    def at(self, east: Index, north: Index, network: Network) -> "Made":
        """At some pixels of the region. Only the box round them is read."""
        box = Box.around(east, north)
        composited = self.read(box, network)
        dropped = self.own_dropped(composited)
        if box.pick(composited.starved, east, north).any():
            raise _starvation(dropped)
        layers = product_of(self.sensor).layers
        packed = {layer.name: layer.pack(box.pick(composited.values[layer.name], east, north)) for layer in layers}
        return Made(packed, dropped)

    def own_dropped(self, composited: Composited) -> dict[str, ReadError]:
        return {scene.id: composited.dropped[scene.id] for scene in self.scenes if scene.id in composited.dropped}


class Made(NamedTuple):
    """A composite's numbers, and why it is without each scene that it is without."""

    packed: Packed
    dropped: Mapping[str, ReadError]


def _starvation(dropped: Mapping[str, ReadError]) -> ReadError:
    first = next(iter(dropped.values()))
    return type(first)(f"{first}. Too few other scenes of the month cover its place", first.status, first.scene)


def make_together(
    composites: Sequence[Composite], network: Network, shelf: Shelf | None = None
) -> Iterator[Made | ReadError]:
    """Whole tiles, for neighbouring composites of one sensor and month. One that has lost too much gives an error.

    They are read as one window, so that a scene's blocks are fetched and decoded once, not once for every tile.
    """
    masks = [composite.clipped.mask() for composite in composites]
    boxes = [composite.tile.box.holding(mask) for composite, mask in zip(composites, masks, strict=True)]
    layers = product_of(composites[0].sensor).layers
    if any(boxes):
        window = Box.union(box for box in boxes if box)
        scenes = {scene.id: scene for composite in composites for scene in composite.scenes}
        choices = [item for composite in composites for item in composite.directions.items()]
        # A tile that is far from a square's hole does not have it, so those that do come last.
        directions = dict(sorted(choices, key=lambda item: item[1].hole is not None))
        merged = replace(composites[0], scenes=tuple(scenes.values()), directions=directions)
        composited = merged.read(window, network, shelf)
    for composite, mask, box in zip(composites, masks, boxes, strict=True):
        packed = {layer.name: layer.blank(*mask.shape) for layer in layers}
        if box is None:
            yield Made(packed, {})
            continue
        in_tile = composite.tile.box.window(box)
        dropped = composite.own_dropped(composited)
        if composited.starved[window.window(box)][mask[in_tile]].any():
            yield _starvation(dropped)
            continue
        for layer in layers:
            numbers = layer.pack(composited.values[layer.name][window.window(box)])
            np.copyto(packed[layer.name][in_tile], numbers, where=mask[in_tile])
        yield Made(packed, dropped)
