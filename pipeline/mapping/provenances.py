"""What each shard of the maps is to be made from. Any process can work that out, from tables of fingerprints."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from prestomap.pipeline.cube.mask import Mask
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Block, Box, Tile, TileFingerprints, Zone
from prestomap.pipeline.mapping.overviews import box_below, with_overviews
from prestomap.pipeline.mapping.smoothing import Smoothing
from prestomap.pipeline.storage.arrays import Shard
from prestomap.pipeline.storage.layers import Product
from prestomap.pipeline.storage.layout import ArrayLayout
from prestomap.pipeline.storage.provenance import Provenance

# By the name of a product.
Wanted = dict[str, Provenance]


@dataclass(frozen=True)
class Provenances:
    """
    Attributes:
        predicted: For each map, the product that is stored of its predictions; and `halos` the pixels round a tile
            that it reads.
        smoothings: By the name of the smoothed product.
        redone: The mark of `--redo map`.
        fingerprints: Each product's, once they are known. The smoothed ones need those of the predictions.
    """

    cube: TileFingerprints
    mask: Mask
    layouts: Mapping[Zone, ArrayLayout]
    predicted: Mapping[str, Product]
    halos: Mapping[str, int]
    smoothings: Mapping[str, Smoothing]
    redone: str | None
    fingerprints: dict[str, TileFingerprints] = field(default_factory=dict)

    @property
    def products(self) -> dict[str, Product]:
        return {**self.predicted, **{name: smoothing.smoothed for name, smoothing in self.smoothings.items()}}

    def predictions(self, tile: Tile) -> Wanted:
        mask = self.mask.fingerprint(tile.zone, tile.box)
        pixels = fingerprint(mask != "" and self.cube[tile], mask)
        wanted = {}
        for name, product in self.predicted.items():
            halo = self.halos[name]
            inputs = {
                "the model": product.recipe,
                "its scenes or `mask`": pixels,
                "its neighbours' scenes": self.cube.of_box(tile.zone, tile.box.padded(halo)) if halo else None,
            }
            wanted[name] = Provenance.of(inputs, redone=self.redone)
        return wanted

    def of_predictions(self, block: Block) -> list[object]:
        """All that `predictions` goes by in a block."""
        zone = block.extent.zone
        around = block.extent.box.padded(max(self.halos.values()))
        recipes = {name: product.recipe for name, product in self.predicted.items()}
        mask = self.mask.fingerprints.of_area(zone, block.extent.box) if self.mask.fingerprints else None
        return [recipes, self.halos, self.redone, self.cube.of_area(zone, around), mask]

    def smoothed(self, tile: Tile) -> Wanted:
        wanted = {}
        for name, smoothing in self.smoothings.items():
            raw = self.fingerprints[smoothing.raw.name].of_box(tile.zone, tile.box.padded(smoothing.halo))
            wanted[name] = Provenance.of({"the model or `smooth`": smoothing.smoothed.recipe, "the predictions": raw})
        return wanted

    def of_smoothed(self, block: Block) -> list[object]:
        """All that `smoothed` goes by in a block."""
        inputs: list[object] = []
        for name, smoothing in self.smoothings.items():
            around = block.extent.box.padded(smoothing.halo)
            raw = self.fingerprints[smoothing.raw.name].of_area(block.extent.zone, around)
            inputs += [name, smoothing.smoothed.recipe, smoothing.halo, raw]
        return inputs

    def overview(self, zone: Zone, shard: Shard) -> Wanted:
        """Nothing, for a shard with no tile of the region under it."""
        layout = self.layouts[zone]
        below = box_below(layout, shard, 0)
        under = {name: self.fingerprints[name].of_box(zone, below) for name in self._with_overviews}
        if not any(under.values()):
            return {}
        return {name: Provenance.of({"the map": under[name], "`region`": layout.box()}) for name in under}

    def of_overviews(self, zone: Zone, level: int, box: Box) -> list[object]:
        """All that `overview` goes by in a box of a level's pixels."""
        layout = self.layouts[zone]
        below = box_below(layout, Shard(box, level=level), 0)
        return [layout.box(), {name: self.fingerprints[name].of_area(zone, below) for name in self._with_overviews}]

    @cached_property
    def _with_overviews(self) -> list[str]:
        return [name for name, product in self.products.items() if with_overviews(product).layers]
