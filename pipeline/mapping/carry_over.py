"""A new version of the maps starts with every shard that an earlier one already has right."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from prestomap.pipeline.grid import Zone
from prestomap.pipeline.mapping.overviews import with_overviews
from prestomap.pipeline.mapping.plan import MapPlan, ShardPlan
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.arrays import ZoneArrays
from prestomap.pipeline.storage.layers import Layer, Product
from prestomap.pipeline.storage.records import File, Record, Writer
from prestomap.pipeline.storage.store import Store

_PLACES_IN_A_TASK = 64


class _Context(NamedTuple):
    draft: Mapping[Zone, ZoneArrays]
    earlier: Sequence[Mapping[Zone, ZoneArrays]]
    products: Mapping[str, Product]


@dataclass(frozen=True)
class _CarryTask(Task[_Context, None]):
    places: Sequence[ShardPlan]

    def describe(self, result: str) -> str:
        return "Carrying finished tiles over"

    def run(self, shared: _Context) -> None:
        for planned in self.places:
            for zones in shared.earlier:
                if planned.zone in zones:
                    _carry(planned, zones[planned.zone], shared.draft[planned.zone], shared.products)


def carry_over(plan: MapPlan, earlier: Sequence[Store], draft: Store) -> None:
    def tasks() -> Iterator[_CarryTask]:
        places = plan.shards()
        while batch := list(islice(places, _PLACES_IN_A_TASK)):
            yield _CarryTask(batch)

    if earlier:
        run = plan.cube.run
        step = Step(
            "carry over", len(run.grid) // _PLACES_IN_A_TASK + 1, "batches of tiles", quiet=True, work=Work.FILES
        )
        run_tasks(run, step, tasks(), _Context(draft.zones, [store.zones for store in earlier], plan.products))


def _carry(planned: ShardPlan, source: ZoneArrays, target: ZoneArrays, products: Mapping[str, Product]) -> None:
    key = target.record_key("", planned.shard)
    results = target.records.expect(key, planned.wanted)
    if not results.stale():
        return
    record = source.records.read(key)
    usable = {}
    for name in results.stale():
        layers = (with_overviews(products[name]) if planned.shard.level else products[name]).layers
        is_current = not record.why_stale(name, planned.wanted[name])
        if is_current and all(_is_intact(source, record, source.file(layer, planned.shard)) for layer in layers):
            usable[name] = layers
    if usable:
        with results.writing(usable.keys()) as writer:
            for name, layers in usable.items():
                for layer in layers:
                    written = record.files.get(source.file(layer, planned.shard))
                    _carry_shard(writer, name, layer, planned, written, source, target)


def _is_intact(arrays: ZoneArrays, record: Record, file: str) -> bool:
    return file not in record.files or not record.files[file].fault(arrays.folder.size(file))


def _carry_shard(
    writer: Writer,
    name: str,
    layer: Layer,
    planned: ShardPlan,
    written: File | None,
    source: ZoneArrays,
    target: ZoneArrays,
) -> None:
    shard = planned.shard
    file = target.file(layer, shard)
    if written is None:
        writer.write(file, None, [name])
    elif source.layout.index_first == target.layout.index_first:
        stored = source.records.data_name(source.file(layer, shard))
        target.records.output.duplicate(stored, target.records.data_name(file))
        writer.note(file, written, [name])
    else:
        target.write(writer, layer, shard, source.read(layer, shard.box, level=shard.level), [name])
