"""Map: bring the period's maps up to date, and publish them once they are whole."""

from collections.abc import Iterator, Sequence
from functools import partial

from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.mapping import publishing
from prestomap.pipeline.mapping.carry_over import carry_over
from prestomap.pipeline.mapping.coverage import Coverage
from prestomap.pipeline.mapping.overviews import OverviewContext, OverviewTask
from prestomap.pipeline.mapping.plan import MapPlan, ShardPlan
from prestomap.pipeline.mapping.predict import MapContext, Mapper, MapTask
from prestomap.pipeline.mapping.smoothing import SmoothingContext, SmoothTask
from prestomap.pipeline.mapping.streaming import by_sheets
from prestomap.pipeline.methods.protocols import FittedMap
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.storage.arrays import Shard
from prestomap.pipeline.storage.records import TaskResults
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
    _smooth(plan, store)
    _make_overviews(plan, store)
    return publishing.publish(plan, versions, store)


def _expect(store: Store, planned: ShardPlan) -> TaskResults:
    return store.records.expect(store.zones[planned.zone].record_key("", planned.shard), planned.wanted)


def _predict(plan: MapPlan, store: Store) -> None:
    cube = plan.cube
    run = cube.run

    def tasks() -> Iterator[MapTask]:
        for source in cube.tile_sources():
            tile = source.tile
            results = _expect(store, ShardPlan(tile.zone, Shard(tile.box), plan.predictions(tile)))
            if tile in cube.failed_tiles and results.stale():
                run.outcome("map").add(failed=1)
            else:
                yield MapTask(source, results=results)

    maps = list(plan.maps.values())
    context = MapContext(cube.reader, cube.mask.files, store.zones, maps, plan.predicted, run.job.inference.precision)
    step = Step("map", len(run.grid), "tiles", "map", may_fail=True)
    run_tasks(run, step, tasks(), context, load=Mapper, regroup=iter if cube.store else partial(by_sheets, cube.mask))


def _smooth(plan: MapPlan, store: Store) -> None:
    run = plan.cube.run
    if plan.smoothings:
        tasks = (
            SmoothTask(tile, results=_expect(store, ShardPlan(tile.zone, Shard(tile.box), plan.smoothed(tile))))
            for tile in run.grid.each_tile()
        )
        step = Step("smooth", len(run.grid), "tiles", quiet=True, work=Work.MAPS)
        run_tasks(run, step, tasks, SmoothingContext(store.zones, plan.smoothings))


def _make_overviews(plan: MapPlan, store: Store) -> None:
    for level in plan.overview_levels:
        tasks = [
            OverviewTask(planned.zone, planned.shard, results=_expect(store, planned))
            for planned in plan.overviews(level)
        ]
        step = Step("overviews", len(tasks), "shards", quiet=True, work=Work.MAPS)
        run_tasks(plan.cube.run, step, tasks, OverviewContext(store.zones, plan.products))
