"""Mapping with no cube: a sheet's months are composited once, and handed to its tiles in memory."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby

from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.cube.recipes import Deal, SensorMonth
from prestomap.pipeline.cube.strips import Outcome, make_in_strips
from prestomap.pipeline.grid import Block
from prestomap.pipeline.mapping.predict import MapBatch, MapContext
from prestomap.pipeline.runtime.task import Preparations, Supply, Task
from prestomap.stac.blocks import Shelf


@dataclass(frozen=True)
class _MonthTask(Task[MapContext, Sequence[Outcome]]):
    """One sensor and month of some tiles of a sheet, each a part of its block."""

    tiles: Sequence[Block]
    sensor_month: SensorMonth

    def describe(self, result: str) -> str:
        return f"{self.tiles[0].tile(0)} {self.sensor_month}"

    def run(self, shared: MapContext) -> Sequence[Outcome]:
        tiles = [clipped for part in self.tiles for clipped in part.clipped_tiles()]
        recipes = Deal(shared.reader.contents.dealer, tiles).recipes(self.sensor_month)
        composites = [recipe.at(clipped) for recipe, clipped in zip(recipes, tiles, strict=True)]
        with closing(Shelf()) as shelf:
            outcomes = make_in_strips(composites, shared.reader.network, shelf)
        return [outcomes[clipped.tile] for clipped in tiles]


def by_sheets(cube: Cube, batches: Iterator[MapBatch]) -> Iterator[MapBatch]:
    """The same batches of one tile, each supplied with its composites unless it is wholly masked."""
    sensor_months = cube.scenes.dealer.sensor_months()
    nothing = Supply(Preparations([], 1), 0)
    for _, of_sheet in groupby(batches, lambda batch: batch.patch.block.tile(0).sheet()):
        kept = []
        masked = []
        for batch in of_sheet:
            if cube.mask.keeps(batch.patch.block.tile(0)):
                kept.append(batch)
            else:
                masked.append(batch)
        tiles = [batch.patch.block for batch in kept]
        preparations = Preparations([_MonthTask(tiles, sensor_month) for sensor_month in sensor_months], len(kept))
        yield from (replace(batch, supply=Supply(preparations, part)) for part, batch in enumerate(kept))
        yield from (replace(batch, supply=nothing) for batch in masked)
