"""A new version of the maps starts with every shard that an earlier one already has right."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prestomap.pipeline.grid import Zone
from prestomap.pipeline.mapping.overviews import with_overviews
from prestomap.pipeline.mapping.patches import Patch, ShardPlan
from prestomap.pipeline.mapping.plan import MapPlan
from prestomap.pipeline.mapping.review import Target
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.arrays import ZoneArrays
from prestomap.pipeline.storage.layers import Layer, Product
from prestomap.pipeline.storage.records import File, Record, Writer
from prestomap.pipeline.storage.store import Store

_PLACES_IN_A_TASK = 64


class _Context(NamedTuple):
    draft: Target
    earlier: Sequence[Mapping[Zone, ZoneArrays]]


@dataclass(frozen=True)
class _CarryTask(Task[_Context, None]):
    patch: Patch

    def describe(self, result: str) -> str:
        return "Carrying finished tiles over"

    def run(self, shared: _Context) -> None:
        zone = self.patch.zone
        provenances = shared.draft.provenances
        for planned in self.patch.plans(provenances):
            for zones in shared.earlier:
                if zone in zones and planned.wanted:
                    _carry(planned, zones[zone], shared.draft.zones[zone], provenances.products)


def carry_over(plan: MapPlan, earlier: Sequence[Store], draft: Store) -> None:
    if not earlier:
        return
    draft.records.summaries.remove_all()
    context = _Context(Target(plan.provenances, draft.zones), [store.zones for store in earlier])
    for patches in plan.patches:
        tasks = [
            _CarryTask(patch.part(range(len(patch))[start : start + _PLACES_IN_A_TASK]))
            for patch in patches
            for start in range(0, len(patch), _PLACES_IN_A_TASK)
        ]
        step = Step("carry over", len(tasks), "batches of shards", quiet=True, work=Work.FILES)
        run_tasks(plan.cube.run, step, tasks, context)


def _carry(planned: ShardPlan, source: ZoneArrays, target: ZoneArrays, products: Mapping[str, Product]) -> None:
    results = planned.expected_in(target)
    if not results.stale():
        return
    record = source.records.read(results.key)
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
