"""What a worker does for the cube: composite one sensor and month for a spread, and write their shards."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, groupby
from time import monotonic
from typing import NamedTuple

from prestomap.pipeline.cube import keeping
from prestomap.pipeline.cube.composite import Composite, Made, Packed, product_of
from prestomap.pipeline.cube.contents import Contents, SheetMonth, SheetsInCube
from prestomap.pipeline.cube.dropped import DroppedScenes
from prestomap.pipeline.cube.recipes import Deal, SensorMonth
from prestomap.pipeline.cube.strips import Outcome, make_in_strips
from prestomap.pipeline.grid import Block, Tile
from prestomap.pipeline.runtime.task import Batch, Ended, Report, Task
from prestomap.pipeline.storage.arrays import Shard, ZoneArrays
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.records import TaskResults, Writer
from prestomap.stac.blocks import Shelf
from prestomap.stac.errors import ReadError
from prestomap.stac.settings import Network


@dataclass(frozen=True)
class CompositeTask(Task[Network, None]):
    """One sensor and month of a sheet. Its results are the sheet's tiles, by name."""

    composites: Mapping[str, Composite]
    origins: Sequence[str]
    arrays: ZoneArrays

    @property
    def first(self) -> Composite:
        return next(iter(self.composites.values()))

    @cached_property
    def sheet(self) -> Tile:
        return self.first.tile.sheet()

    def describe(self, result: str) -> str:
        return str(self.composites[result])

    def units(self, results: Sequence[str]) -> int:
        return len(results)

    def tile(self, result: str) -> Tile:
        return self.composites[result].tile

    def run(self, shared: Network) -> None:
        _make_spread([self], shared)

    def due(self) -> list[Composite]:
        return [self.composites[name] for name in self.recorded.stale()]

    def finish(self, outcomes: Mapping[Tile, Outcome], began: float) -> None:
        """Write its own among the outcomes."""
        made: dict[str, Made] = {}
        has_kept_any = False
        for name, composite in self.composites.items():
            outcome = outcomes.get(composite.tile)
            if outcome is None:
                continue
            if self._keep_stored(composite, outcome):
                has_kept_any = True
            elif isinstance(outcome, ReadError):
                self.recorded.failures[name] = outcome
            else:
                made[name] = outcome
        if made or has_kept_any:
            self._write(made, began)

    def _keep_stored(self, composite: Composite, outcome: Outcome) -> list[str]:
        """The ids of the scenes, if any, whose loss lets what the cube has stand."""
        entry = self.recorded.record.entries.get(composite.tile.name)
        if isinstance(outcome, ReadError):
            return keeping.keep_if_gone(entry, composite.provenance, [outcome])
        if keeping.is_asked_for(entry, composite.provenance):
            return []
        return keeping.keep_if_gone(entry, composite.provenance, outcome.dropped.values())

    def _write(self, made: Mapping[str, Made], began: float) -> None:
        output = self.arrays.records.output
        for name, (_, dropped) in made.items():
            DroppedScenes(output).note(self.composites[name], dropped)
        with self.recorded.writing(made.keys(), began) as writer:
            for shard, tiles in self._by_shard(made).items():
                output.each(partial(self._write_shard, writer, shard, tiles), product_of(self.first.sensor).layers)
            for name, (_, dropped) in made.items():
                used = [scene for scene in self.composites[name].scenes if scene.id not in dropped]
                writer.details(name).update(keeping.scene_details(used, self.origins))

    def _by_shard(self, made: Mapping[str, Made]) -> dict[Shard, dict[str, Packed]]:
        """A shard holds the whole sheet, or in a small cube one tile."""
        is_one_shard = bool(made) and self.arrays.layout.shard_tiles > 1
        groups = [list(made)] if is_one_shard else [[name] for name in made]
        by_shard = {}
        for names in groups:
            [shard] = self.arrays.shards_in(self.composites[names[0]].tile.box, self.first.month)
            by_shard[shard] = {name: made[name].packed for name in names}
        return by_shard

    def _write_shard(self, writer: Writer, shard: Shard, tiles: Mapping[str, Packed], layer: Layer) -> None:
        """The shard's other tiles stay, if the record has them."""
        file = self.arrays.file(layer, shard)
        numbers = layer.blank(*shard.box.shape)
        others = [name for name, entry in writer.record.entries.items() if file in entry.files]
        if others and file in writer.record.files:
            stored = self.arrays.read(layer, shard.box, [shard.month] if shard.month else []).reshape(numbers.shape)
            for name in others:
                window = shard.box.window(self.first.tile.named(name).box)
                numbers[window] = stored[window]
        for name, packed in tiles.items():
            numbers[shard.box.window(self.composites[name].tile.box)] = packed[layer.name]
        self.arrays.write(writer, layer, shard, numbers, tiles.keys())


def _make_spread(tasks: Sequence[CompositeTask], network: Network) -> None:
    """Neighbouring sheets of one sensor and month. A scene's blocks along their common edges are fetched once."""
    with closing(Shelf()) as shelf:
        for row in sorted({task.sheet.row for task in tasks}, reverse=True):
            _make_row([task for task in tasks if task.sheet.row == row], network, shelf)


def _make_row(tasks: Sequence[CompositeTask], network: Network, shelf: Shelf) -> None:
    """Its pixels are let go before the next row is read."""
    began = monotonic()
    outcomes = make_in_strips([composite for task in tasks for composite in task.due()], network, shelf)
    for task in tasks:
        task.finish(outcomes, began)


class SpreadMonth(NamedTuple):
    spread: Tile
    sensor_month: SensorMonth


class IngestContext(NamedTuple):
    contents: Contents
    network: Network


@dataclass(frozen=True)
class CompositeBatch(Batch[IngestContext]):
    """Its pieces are `SpreadMonth`s, spread by spread. `block` has the tiles to store, and perhaps other spreads'."""

    block: Block

    def tasks(self, shared: IngestContext) -> Iterator[CompositeTask]:
        return chain.from_iterable(self._by_piece(shared.contents))

    def run(self, shared: IngestContext) -> Report:
        failed = []
        for tasks in self._by_piece(shared.contents):
            _make_spread(tasks, shared.network)
            failed += [Ended(task, task.recorded.failures) for task in tasks if task.recorded.failures]
        return Report(failed)

    def _by_piece(self, contents: Contents) -> Iterator[list[CompositeTask]]:
        arrays = contents.zones[self.block.extent.zone]
        spreads = groupby(self.block.clipped_tiles(), lambda clipped: clipped.tile.spread())
        tiles = {spread: list(of_spread) for spread, of_spread in spreads}
        for spread, pieces in groupby(self.pieces, lambda piece: piece.spread):
            deal = Deal(contents.dealer, tiles[spread])
            in_cube = SheetsInCube(deal, arrays)
            for _, sensor_month in pieces:
                origins = deal.listing(sensor_month.sensor).origins
                sheets = in_cube.look_up({sensor_month: deal.recipes(sensor_month)})
                yield [_task(sheet, deal, origins, arrays) for sheet in sheets if None in sheet.stored]


def _task(sheet: SheetMonth, deal: Deal, origins: Sequence[str], arrays: ZoneArrays) -> CompositeTask:
    """For the tiles that are due."""
    composites = {}
    for row, recipe, stored in zip(sheet.rows, sheet.recipes, sheet.stored, strict=True):
        if stored is None:
            composites[deal.tiles[row].tile.name] = recipe.at(deal.tiles[row])
    wanted = {name: composite.provenance for name, composite in composites.items()}
    return CompositeTask(
        composites, origins, arrays, results=TaskResults(arrays.records, sheet.key, wanted, sheet.record)
    )
