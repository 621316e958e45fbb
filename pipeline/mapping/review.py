"""Which shards of a patch a version of the maps lacks, and the batches that make them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import Field

from prestomap.pipeline.grid import Box, Tile, Zone
from prestomap.pipeline.mapping.overviews import OverviewTask
from prestomap.pipeline.mapping.patches import Patch
from prestomap.pipeline.mapping.plan import MapPlan
from prestomap.pipeline.mapping.provenances import Provenances
from prestomap.pipeline.mapping.smoothing import SmoothTask
from prestomap.pipeline.runtime.reviews import Review, Verdict
from prestomap.pipeline.runtime.task import Batch
from prestomap.pipeline.storage.arrays import ZoneArrays
from prestomap.pipeline.storage.store import Store


class Target(NamedTuple):
    """What the maps are to be, and the version that is to hold them."""

    provenances: Provenances
    zones: Mapping[Zone, ZoneArrays]


@dataclass(frozen=True)
class FinishingBatch(Batch[Target]):
    """Of smoothing or of overviews. Its pieces are the numbers of places in the `patch`."""

    patch: Patch

    def tasks(self, shared: Target) -> Iterator[OverviewTask | SmoothTask]:
        arrays = shared.zones[self.patch.zone]
        for planned in self.patch.part(self.pieces).plans(shared.provenances):
            results = planned.expected_in(arrays)
            if planned.shard.level:
                yield OverviewTask(arrays, planned.shard, shared.provenances.products, results=results)
            else:
                yield SmoothTask(arrays, planned.shard, shared.provenances.smoothings, results=results)


class PatchVerdict(Verdict):
    """A piece of work, and a unit, is one place. Those that are `blocked` are due, and cannot be made."""

    blocked: int = Field(default=0, exclude=True)


@dataclass(frozen=True, kw_only=True)
class PatchReview(Review[Target, PatchVerdict]):
    """`failed` has the boxes of its tiles that the cube lacks."""

    kind = PatchVerdict

    patch: Patch
    batch_of: Callable[[Sequence[int], Sequence[int], Any], Batch[Any]]
    failed: frozenset[Box]

    def summarise(self, shared: Target, earlier: PatchVerdict | None) -> PatchVerdict:
        arrays = shared.zones[self.patch.zone]
        plans = {row: planned for row, planned in enumerate(self.patch.plans(shared.provenances)) if planned.wanted}
        expected = arrays.records.output.each(lambda planned: planned.expected_in(arrays), plans.values())
        verdict = PatchVerdict()
        for (row, planned), results in zip(plans.items(), expected, strict=True):
            stale = results.stale()
            if not stale:
                verdict.kept += 1
            elif planned.shard.box in self.failed:
                verdict.blocked += 1
            else:
                verdict.due.append(row)
                verdict.sizes.append(1)
            if stale and not verdict.reason:
                name, reason = next(iter(stale.items()))
                verdict.reason = f"The map {name}, at {results.key}: {reason}"
        verdict.inputs = "" if verdict.reason else self.inputs
        return verdict

    def batch(self, pieces: Sequence[int], sizes: Sequence[int]) -> Batch[Any]:
        return self.batch_of(range(len(pieces)), sizes, self.patch.part(pieces))

    def mark_done(self, verdict: PatchVerdict) -> None:
        """Once all that it found to be due has been made."""
        if self.summaries and self.is_saved and verdict.due and not verdict.blocked:
            self.summaries.write(self.name, PatchVerdict(inputs=self.inputs, kept=verdict.kept + len(verdict.due)))


def reviews_of(
    plan: MapPlan,
    store: Store,
    patches: Sequence[Patch],
    batch_of: Callable[[Sequence[int], Sequence[int], Any], Batch[Any]] = FinishingBatch,
    failed: Collection[Tile] = (),
) -> list[PatchReview]:
    failed_boxes = {zone: frozenset(tile.box for tile in failed if tile.zone == zone) for zone in plan.layouts}
    return [
        PatchReview(
            summaries=store.records.summaries,
            name=patch.name,
            inputs=patch.inputs(plan.provenances),
            is_saved=not plan.cube.run.is_small,
            patch=patch,
            batch_of=batch_of,
            failed=failed_boxes[patch.zone],
        )
        for patch in patches
    ]
