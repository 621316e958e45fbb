"""`maps.zarr`: the maps of the job's present period. Those of other periods lie beside it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.grid import Extent
from prestomap.pipeline.stores.layers import Layer, class_attributes
from prestomap.pipeline.stores.output import Output
from prestomap.pipeline.stores.records import forget
from prestomap.pipeline.stores.store import Frame, Store

MAPS = "maps.zarr"
EMBEDDING = "embedding"
COVERAGE = "observed_months"
_RECIPES = "prestomap:recipes"


@dataclass(frozen=True)
class Product:
    """Layers that are made together. `recipe` is the fingerprint of all that goes into them but the pixels."""

    name: str
    recipe: str
    layers: tuple[Layer, ...]


def class_codes(classes: tuple[str, ...]) -> list[int]:
    """Labels that are all whole numbers are their own codes. Others are numbered from 0."""
    if all(re.fullmatch(r"0|[1-9][0-9]{0,4}", name) and int(name) < 65535 for name in classes):
        return [int(name) for name in classes]
    return list(range(len(classes)))


def map_product(name: str, recipe: str, classes: tuple[str, ...]) -> Product:
    if not classes:
        return Product(name, recipe, (Layer(name, "float32", {"long_name": name}),))
    codes = class_codes(classes)
    attributes = class_attributes(codes, classes)
    best = Layer(name, "uint8" if max(codes) < 255 else "uint16", {"long_name": name, **attributes})
    about = {"long_name": f"{name} probability", "units": "1"}
    return Product(name, recipe, (best, Layer(f"{name}_probability", "uint16", about, 1e-4, f"{name}_class", classes)))


def embedding_product(recipe: str, width: int) -> Product:
    about = {"long_name": "Presto embedding, to be multiplied by embedding_scale"}
    numbers = Layer(EMBEDDING, "int8", about, leading="feature", index=tuple(range(width)))
    return Product(EMBEDDING, recipe, (numbers, Layer("embedding_scale", "float32", {"long_name": "embedding scale"})))


def quantise(embeddings: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """(pixel, feature) numbers within 127 of zero, and the (pixel,) scales that bring them back."""
    scale = np.maximum(np.abs(embeddings).max(1), np.finfo(np.float32).tiny) / 127
    return embeddings / scale[:, None], scale


def coverage_product() -> Product:
    about = {"long_name": "months in which a satellite observed the pixel", "units": "1"}
    return Product(COVERAGE, COVERAGE, (Layer(COVERAGE, "uint8", about),))


class Maps(Store):
    def __init__(self, output: Output, period: str) -> None:
        held = (output.read_json(f"{MAPS}/zarr.json") or {}).get("attributes", {}).get("period", period)
        if held != period:
            output.move_folder(MAPS, f"maps-{held}.zarr")
        if not output.exists(f"{MAPS}/zarr.json") and output.exists(f"maps-{period}.zarr"):
            output.move_folder(f"maps-{period}.zarr", MAPS)
        super().__init__(output, MAPS, "maps")
        self.period = period
        if "period" not in self.root.attrs:
            self.describe(period=period)

    def prepare(self, extent: Extent, products: Iterable[Product]) -> Frame:
        """Room for a zone's tiles. A product with a new recipe starts empty, so that it never mixes two heads."""
        frame = self.lay_out(Frame(extent))
        group = self.group(extent.zone)
        recipes: Any = group.attrs.get(_RECIPES, {})
        for product in products:
            held = recipes.get(product.name, {})
            if held.get("recipe") == product.recipe and all(layer.name in group for layer in product.layers):
                continue
            self.describe(complete=False)
            forget(self.output, f"maps/{self.period}/{product.name}/{extent.zone.name}")
            names = [name for layer in product.layers for name in (layer.name, layer.leading) if name]
            group = group.update_attributes(
                {_RECIPES: recipes | {product.name: {"arrays": names + held.get("arrays", [])}}}
            )
            for name in held.get("arrays", []):
                self.output.remove(f"{self.name}/{group.path}/{name}")
            for layer in product.layers:
                self.create(frame, layer)
            recipes |= {product.name: {"recipe": product.recipe, "arrays": names}}
            group = group.update_attributes({_RECIPES: recipes})
        return frame
