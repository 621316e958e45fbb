"""Whether an output is that of its job as it is now.

The answer comes from the very stages that `run` goes through, on an output that ignores every change. No cluster is
started, no catalogue is asked, and no pixel is read.
"""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager

from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.errors import BAD_INPUT, StaleError
from prestomap.pipeline.job.period import Period
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.region import grid_of
from prestomap.pipeline.methods.choice import methods_of
from prestomap.pipeline.operations.workflow import COMMANDS, Workflow
from prestomap.pipeline.results.published import PublishedMaps, published_store
from prestomap.pipeline.runtime import upkeep
from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.run import Result, Run, Staleness
from prestomap.pipeline.storage import migration
from prestomap.pipeline.storage.grid_file import check_same_grid, stored_grid
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.records import LostFileError
from prestomap.pipeline.storage.redo import Redo
from prestomap.pipeline.storage.versions import Versions, whole
from prestomap.stac.months import Month

log = logging.getLogger(__name__)

# Maps stay current when only these have work to do, as when the cube was deleted to save space.
_STEPS_BEFORE_MAPS = ("weather", "weather in the cube", "cube", "files")


def why_stale(job: Job) -> str | None:
    """Why `run` would have work to do, if it would."""
    stale = _staleness(job, with_files=True)
    return stale[0].reason if stale else None


def why_maps_are_stale(job: Job) -> str | None:
    """The first cause, which may lie in an earlier stage."""
    stale = _staleness(job, with_files=False)
    return stale[0].reason if any(staleness.step not in _STEPS_BEFORE_MAPS for staleness in stale) else None


@contextmanager
def current_maps(job: Job, as_stored: bool | None) -> Iterator[PublishedMaps]:
    """The job's maps, which must be current unless they are asked for as they are stored. No lock is taken.

    `as_stored` is None for a command that has no such option.
    """
    output = Output(job.locate(job.output))
    output.format_version()
    store = whole(published_store(job, output))
    reason = why_maps_are_stale(_for_period(job, store.manifest.period))
    if reason and not as_stored:
        other_way = "" if as_stored is None else ", or give --as-stored to take them as they are"
        raise StaleError(f"The maps are out of date. {reason}. Run the job{other_way}.")
    if reason:
        log.warning("The maps are out of date, and are taken as they are stored. %s.", reason)
    grid = (stored_grid(output) if reason else None) or grid_of(job)
    with closing(Cluster(job.compute)) as cluster:
        yield PublishedMaps(Run(job, output, grid, cluster, Result(output.root)), store)


@contextmanager
def beside(job: Job) -> Iterator[Run]:
    """For work on what an output holds, that changes none of it. No lock is taken."""
    output = Output(job.locate(job.output))
    output.format_version()
    with closing(Cluster(job.compute)) as cluster:
        yield Run(job, output, grid_of(job), cluster, Result(output.root))


def check_fitted(job: Job) -> None:
    """The job's heads must be current."""
    causes = [
        stale for stale in _staleness(job, with_files=False, command="fit") if stale.step not in _STEPS_BEFORE_MAPS
    ]
    if causes:
        raise StaleError(f"The heads are out of date. {causes[0].reason}. Run the job, or `prestomap fit`.")


def cube_of(maps: PublishedMaps) -> Cube:
    """That which some current maps were made from. Nothing is written or searched through it."""
    job = _for_period(maps.job, maps.period)
    output = Output(maps.output.root, read_only=True)
    run = Run(job, output, maps.grid, maps.run.cluster, Result(output.root), Redo.read(output))
    with quiet():
        cube = Workflow(run, methods_of(job, maps.grid, output), "never").cube
        cube.reader  # noqa: B018  (it tells of the search when it is first made)
    return cube


def _for_period(job: Job, period: str) -> Job:
    """A period that moves with the date is held at that of the last maps."""
    first, last = map(Month.parse, period.split("_"))
    return job.model_copy(update={"period": Period(start=first, months=last - first + 1)})


def _staleness(job: Job, with_files: bool, command: str = "run") -> list[Staleness]:
    """`with_files`, anything at all counts, so the first reason is enough."""
    output = Output(job.locate(job.output), read_only=True)
    if migration.is_due(output):
        published = Versions(output, "maps").published(str(job.period))
        reason = migration.why_stale(job, output, published) if job.makes_maps else None
        return [Staleness("map", reason)] if reason else []

    stale: list[Staleness] = []
    try:
        with quiet():
            grid = grid_of(job)
            check_same_grid(output, grid)
            run = Run(job, output, grid, Cluster(job.compute), Result(output.root), Redo.read(output), stale=stale)
            run.stops_at_first = with_files
            if with_files:
                stale += [Staleness("files", str(loss)) for loss in upkeep.quick_losses(run)]
            workflow = Workflow(run, methods_of(job, grid, output), "never")
            for stage in COMMANDS[command].stages(job):
                stage(workflow)
    except StaleError as error:
        stale.append(Staleness("check", str(error)))
    except LostFileError as error:
        stale.append(Staleness("check", str(error.loss)))
    except BAD_INPUT as error:
        stale.append(Staleness("check", f"The job cannot run as it is: {str(error).rstrip('.')}"))
    return stale


@contextmanager
def quiet() -> Iterator[None]:
    """The stages tell of what they find, which here is no news."""
    logger = logging.getLogger("prestomap")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
