"""The layers that a comparison writes as GeoTIFFs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from prestomap.pipeline.grid import Box, Zone
from prestomap.pipeline.results.exporting.cog import COLOURS
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.products import map_layer

# Pale, so that change stands out.
UNCHANGED_COLOUR = "#f0f0f0"
UNCERTAIN_COLOUR = "#cfcabb"
NOT_COMPARED_COLOUR = "#8e9aa3"


class Raster(NamedTuple):
    """`values` gives a box's (y, x), with NaN where there is nothing."""

    layer: Layer
    values: Callable[[Zone, Box], NDArray[Any]]


class Category(NamedTuple):
    name: str
    colour: str


def category_layer(name: str, long_name: str, legend: Mapping[int, Category]) -> Layer:
    dtype = "uint8" if max(legend) < 255 else "uint16"
    classes = [category.name for category in legend.values()]
    layer = map_layer(name, "value", dtype, long_name, classes=classes, codes=list(legend))
    return replace(layer, attributes={**layer.attributes, COLOURS: [category.colour for category in legend.values()]})
