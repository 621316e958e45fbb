"""Map: bring the period's maps up to date, and publish them once they are whole."""

from collections.abc import Sequence
from functools import partial

from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.grid import block_name
from prestomap.pipeline.mapping import publishing
from prestomap.pipeline.mapping.carry_over import carry_over
from prestomap.pipeline.mapping.coverage import Coverage
from prestomap.pipeline.mapping.patches import Patch
from prestomap.pipeline.mapping.plan import MapPlan
from prestomap.pipeline.mapping.predict import MapBatch, MapContext, Mapper
from prestomap.pipeline.mapping.review import PatchReview, PatchVerdict, Target, reviews_of
from prestomap.pipeline.mapping.streaming import by_sheets
from prestomap.pipeline.methods.protocols import FittedMap
from prestomap.pipeline.runtime.reviews import review, run_due
from prestomap.pipeline.runtime.run_tasks import Step, Work
from prestomap.pipeline.runtime.task import QUICK, SINGLY
from prestomap.pipeline.storage.store import Store
from prestomap.pipeline.storage.versions import Versions


def make_maps(cube: Cube, maps: Sequence[FittedMap]) -> Store | None:
    """The published version, or None if a tile has failed.

    It is built aside while readers find the one before, unless `can_change_in_place` allows otherwise.
    """
    run = cube.run
    outcome = run.outcome("map")
    plan = MapPlan(cube, [*maps, Coverage()])
    versions = Versions(run.output, "maps")
    versions.settle()
    store = versions.published(str(run.job.period))
    reason = publishing.why_not_current(plan, store)
    if store and not reason:
        outcome.add(kept=len(run.grid))
        return store if run.only_checks else publishing.publish(plan, versions, store)
    run.must_make("map", str(reason))

    if store and publishing.can_change_in_place(plan, store):
        if cube.failed_tiles:  # It could not be finished, so it stays as it is.
            outcome.add(failed=len(cube.failed_tiles))
            return None
        store.change(complete=False)
    else:
        store = versions.draft(publishing.wanted_manifest(plan))
        earlier = [other for other in versions.stores(store.manifest.period) if other.version != store.version]
        carry_over(plan, earlier, store)

    _predict(plan, store)
    if outcome.failed:
        return None
    if plan.smoothed:
        _finish(plan, store, Step("smooth", 0, "tiles", quiet=True, work=Work.MAPS), plan.smoothed)
    for level in plan.overviews:
        _finish(plan, store, Step("overviews", 0, "shards", quiet=True, work=Work.MAPS), level)
    return publishing.publish(plan, versions, store)


def _predict(plan: MapPlan, store: Store) -> None:
    cube = plan.cube
    run = cube.run
    outcome = run.outcome("map")
    target = Target(plan.provenances, store.zones)
    reviews = reviews_of(plan, store, plan.predicted, MapBatch, cube.failed_tiles)
    verdicts = review(run, "map", reviews, target)
    outcome.add(failed=sum(verdict.blocked for verdict in verdicts))

    step = Step("map", 0, "tiles", "map", may_fail=True)
    context = MapContext(cube.reader, target, list(plan.maps.values()), run.job.inference.precision)
    if cube.store:
        run_due(run, step, reviews, verdicts, context, load=Mapper)
    else:  # A batch of more tiles would keep all their composites waiting in memory.
        run_due(run, step, reviews, verdicts, context, load=Mapper, batching=SINGLY, regroup=partial(by_sheets, cube))

    unfinished = {block_name(tile) for tile in outcome.failed_tiles}
    judged = zip(run.grid.blocks, reviews, verdicts, strict=True)
    _mark_done(store, [(patch, verdict) for block, patch, verdict in judged if block.name not in unfinished])


def _finish(plan: MapPlan, store: Store, step: Step, patches: Sequence[Patch]) -> None:
    run = plan.cube.run
    target = Target(plan.provenances, store.zones)
    reviews = reviews_of(plan, store, patches)
    verdicts = review(run, step.name, reviews, target)
    run_due(run, step, reviews, verdicts, target, batching=QUICK)
    _mark_done(store, list(zip(reviews, verdicts, strict=True)))


def _mark_done(store: Store, judged: Sequence[tuple[PatchReview, PatchVerdict]]) -> None:
    store.output.each(lambda pair: pair[0].mark_done(pair[1]), judged)
