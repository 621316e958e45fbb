"""What a worker does for the cube: composite one sensor and month for a few sheets, and write their shards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from time import monotonic

from prestomap.pipeline.cube import keeping
from prestomap.pipeline.cube.composite import Composite, Made, Packed, product_of
from prestomap.pipeline.cube.dropped import DroppedScenes
from prestomap.pipeline.cube.strips import Outcome, make_in_strips
from prestomap.pipeline.grid import Tile
from prestomap.pipeline.runtime.task import Bundle, Failures, Task
from prestomap.pipeline.storage.arrays import Shard, ZoneArrays
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.records import Writer
from prestomap.stac.blocks import Shelf
from prestomap.stac.errors import ReadError
from prestomap.stac.settings import Network


@dataclass(frozen=True)
class CompositeTask(Task[Network, list[str]]):
    """Its results are the sheet's tiles, by name. It returns the ids of any scenes that it found to be gone."""

    composites: Mapping[str, Composite]
    origins: Sequence[str]
    arrays: ZoneArrays

    @property
    def first(self) -> Composite:
        return next(iter(self.composites.values()))

    @property
    def sheet(self) -> Tile:
        return self.first.tile.sheet()

    def describe(self, result: str) -> str:
        return str(self.composites[result])

    def units(self, results: Sequence[str]) -> int:
        return len(results)

    def tile(self, result: str) -> Tile:
        return self.composites[result].tile

    def run(self, shared: Network) -> list[str]:
        [(_, gone)] = SheetBundle([self]).run(shared)
        return gone

    def due(self) -> list[Composite]:
        self.recorded.reread()  # An earlier attempt may have got part of the way.
        return [self.composites[name] for name in self.recorded.stale()]

    def finish(self, outcomes: Mapping[Tile, Outcome], began: float) -> list[str]:
        """Write its own among the outcomes."""
        made: dict[str, Made] = {}
        gone = []
        for name, composite in self.composites.items():
            outcome = outcomes.get(composite.tile)
            if outcome is None:
                continue
            kept_for = self._keep_stored(composite, outcome)
            if kept_for:
                gone += kept_for
            elif isinstance(outcome, ReadError):
                self.recorded.failures[name] = outcome
            else:
                made[name] = outcome
        if made or gone:
            self._write(made, began)
        return gone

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
        by_shard: defaultdict[Shard, dict[str, Packed]] = defaultdict(dict)
        for name, (packed, dropped) in made.items():
            [shard] = self.arrays.shards_in(self.composites[name].tile.box, self.first.month)
            by_shard[shard][name] = packed
            DroppedScenes(output).note(self.composites[name], dropped)
        with self.recorded.writing(made.keys(), began) as writer:
            for shard, tiles in by_shard.items():
                output.each(partial(self._write_shard, writer, shard, tiles), product_of(self.first.sensor).layers)
            for name, (_, dropped) in made.items():
                used = [scene for scene in self.composites[name].scenes if scene.id not in dropped]
                writer.details(name).update(keeping.scene_details(used, self.origins))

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


@dataclass(frozen=True)
class SheetBundle(Bundle[Network]):
    """Neighbouring sheets of one sensor and month. A scene's blocks along their common edges are fetched once."""

    members: Sequence[CompositeTask]

    def run(self, shared: Network) -> list[tuple[Failures, list[str]]]:
        gone: dict[Tile, list[str]] = {}
        with closing(Shelf()) as shelf:
            for row in sorted({task.sheet.row for task in self.members}, reverse=True):
                gone |= self._make_row([task for task in self.members if task.sheet.row == row], shared, shelf)
        return [(task.recorded.failures, gone[task.sheet]) for task in self.members]

    @staticmethod
    def _make_row(tasks: Sequence[CompositeTask], network: Network, shelf: Shelf) -> dict[Tile, list[str]]:
        began = monotonic()
        outcomes = make_in_strips([composite for task in tasks for composite in task.due()], network, shelf)
        return {task.sheet: task.finish(outcomes, began) for task in tasks}


def in_bundles(tasks: Iterator[CompositeTask]) -> Iterator[SheetBundle]:
    """Of tasks that come in the order of a block's tiles."""
    for _, nearby in groupby(tasks, lambda task: task.first.tile.spread()):
        by_composite = defaultdict(list)
        for task in nearby:
            by_composite[task.first.sensor.name, task.first.month].append(task)
        yield from map(SheetBundle, by_composite.values())
