"""What a worker does for the cube: composite one sensor and month for a sheet, and write its shards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic

from prestomap.pipeline.cube import keeping
from prestomap.pipeline.cube.composite import Composite, Made, Packed, make_together, product_of
from prestomap.pipeline.cube.dropped import DroppedScenes
from prestomap.pipeline.grid import Tile
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.arrays import Shard, ZoneArrays
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.records import Writer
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

    def describe(self, result: str) -> str:
        return str(self.composites[result])

    def units(self, results: Sequence[str]) -> int:
        return len(results)

    def tile(self, result: str) -> Tile:
        return self.composites[result].tile

    def run(self, shared: Network) -> list[str]:
        began = monotonic()
        results = self.recorded
        results.reread()  # An earlier attempt may have got part of the way.
        windows = defaultdict(list)
        for name in results.stale():
            composite = self.composites[name]
            windows[composite.tile.enclosing(composite.sensor.window_pixels)].append(composite)

        made: dict[str, Made] = {}
        gone = []
        for composites in windows.values():
            for composite, outcome in _made(composites, shared):
                name = composite.tile.name
                kept_for = self._keep_stored(composite, outcome)
                if kept_for:
                    gone += kept_for
                elif isinstance(outcome, ReadError):
                    results.failures[name] = outcome
                else:
                    made[name] = outcome
        if made or gone:
            self._write(made, began)
        return gone

    def _keep_stored(self, composite: Composite, outcome: Made | ReadError) -> list[str]:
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


def _made(composites: Sequence[Composite], network: Network) -> Iterator[tuple[Composite, Made | ReadError]]:
    """A scene that stays unreadable fails every tile that has it. Trying each alone would only add to the load."""
    try:
        yield from zip(composites, list(make_together(composites, network)), strict=True)
    except ReadError as error:
        others = [composite for composite in composites if error.scene not in (scene.id for scene in composite.scenes)]
        if len(others) == len(composites):
            others = []
        yield from ((composite, error) for composite in composites if composite not in others)
        if others:
            yield from _made(others, network)
