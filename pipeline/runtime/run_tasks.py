"""The one way to run work: skip what is current, count the rest, and deal with failures."""

import errno
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, TypeVar

from prestomap.errors import PrestomapError
from prestomap.pipeline.errors import BAD_INPUT, UnfinishedError
from prestomap.pipeline.runtime import devices, in_process
from prestomap.pipeline.runtime.progress import Tally, tally
from prestomap.pipeline.runtime.run import SMALL_TILES, Run
from prestomap.pipeline.runtime.task import QUICK, Batch, Demand, Ended, Load, Report, Several, Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.records import SOLE, LostFileError
from prestomap.stac.errors import ReadError
from prestomap.stac.privacy import redact

AnyTask = TypeVar("AnyTask", bound=Task[Any, Any])

# After so many failed tasks with none that succeeded between them, the cause is taken to be everywhere.
MOST_FAILURES_IN_A_ROW = 20
_MOST_BLOCKS_PLANNED_HERE = 64
_MOST_TILES_PLANNED_HERE = 8192


class Work(IntEnum):
    """Kinds of work, each with the most pixels of a region for which it is done in process, where Ray would not pay."""

    ON_RAY = 0
    SERIES = 300_000
    MAPS = 2**24
    FILES = 2**28
    PLANS = 2**31  # Its tiles and blocks decide.


@dataclass(frozen=True)
class Step:
    """
    Attributes:
        name: With `total` and `unit`, what the progress line shows. A `quiet` one leaves none if it is soon over.
        stage: The stage whose counts these are, if any.
        may_fail: Whether the other tasks go on after a failure, which the stage then lists.
        kept: The units that are already known to be current.
        tasks: About how many there are, if a unit is not one.
        at_once: The most that may run together on a cluster.
        work: Whether its tasks read scenes or series, only finished maps or small files, or plan a block.
        is_thread_safe: Whether several of its tasks can run in one process at once.
        advice: What to do after a failure.
    """

    name: str
    total: int
    unit: str
    stage: str | None = None
    may_fail: bool = False
    cpus: float = 1
    quiet: bool = False
    work: Work = Work.SERIES
    is_thread_safe: bool = False
    advice: str = "Run the job again."
    kept: int = 0
    tasks: int | None = None
    at_once: int | None = None

    @property
    def demand(self) -> Demand:
        return Demand(self.total - self.kept if self.tasks is None else self.tasks, self.cpus, self.at_once)


def run_tasks(
    run: Run,
    step: Step,
    tasks: Iterable[AnyTask],
    shared: Any = None,
    *,
    collect: Callable[[AnyTask, Any], object] | None = None,
    before_first: Callable[[], object] | None = None,
    load: Load | None = None,
    regroup: Callable[[Iterator[AnyTask]], Iterator[Task[Any, Any]]] = iter,
) -> list[str]:
    """Run those of the tasks whose results are not current. In a run that only checks, note why the first is not.

    It returns the different causes of failure, for a step that `may_fail`.

    Args:
        shared: Sent to each node once, and given to every task.
        collect: Given each task that succeeds, with its value.
        before_first: Called once there turns out to be work.
        load: Makes the model for `ModelTask`s, once in each of a pool of actors.
        regroup: Gives the tasks that are due a `Supply`.
    """
    with tally(step.name, step.total, step.unit, step.quiet or run.only_checks) as progress:
        watch = _Watch(run, step, progress)
        due = watch.due(tasks)
        first = next(due, None)
        if first is None or run.only_checks:
            return []
        if before_first:
            before_first()
        due = itertools.chain([first], due)
        if step.work == Work.MAPS and not isinstance(first, Batch) and not first.scratch_bytes:
            due = _in_batches(due, step.total)
        pieces = _work_through(run, step, regroup(due), shared, load, watch, collect)
        if pieces:
            _work_through(run, replace(step, tasks=len(pieces)), regroup(iter(pieces)), shared, load, watch, collect)
    return list(watch.causes)


def _work_through(
    run: Run,
    step: Step,
    tasks: Iterator[Task[Any, Any]],
    shared: Any,
    load: Load | None,
    watch: "_Watch",
    collect: Callable[[Any, Any], object] | None,
) -> list[Any]:
    """It returns the pieces of every batch that failed as a whole. Tried apart, they show which is at fault."""
    pieces = []
    with closing(_started(run, step, tasks, shared, load, watch.progress)) as stream:
        for ended in stream:
            task = ended.task
            if not isinstance(task, Batch):
                if watch.succeeded(ended) and collect:
                    collect(task, _value(ended))
            elif ended.error and len(task.pieces) > 1:
                watch.note_failure(_cause_of(ended.error))
                pieces += task.split()
            elif ended.error:
                watch.count_batch(task, [Ended(member, {}, error=ended.error) for member in task.due(shared)])
            else:
                report: Report = _value(ended) or Report()
                watch.count_batch(task, report.failed)
                if collect:
                    for member, value in task.with_tasks(report.values):
                        collect(member, value)
    return pieces


def _in_batches(tasks: Iterator[Any], count: int) -> Iterator[Any]:
    """Of tasks that have one unit each, if there are very many."""
    while several := list(itertools.islice(tasks, QUICK.size(count))):
        count -= len(several)
        yield several[0] if len(several) == 1 else Several(several, [1] * len(several))


def gather(
    run: Run,
    step: Step,
    tasks: Iterable[Task[Any, Any]],
    shared: Any,
    then_step: Step,
    then: Sequence[AnyTask],
    collect: Callable[[AnyTask, Any], object] | None = None,
    gpu: bool = False,
) -> None:
    """Run the tasks, then each of `then` on the list of their values, which never pass through the driver.

    Every one of `then` that succeeds is collected, even if another fails.
    """
    with tally(step.name, step.total, step.unit, step.quiet or not step.total) as progress:
        watch = _Watch(run, step, progress)
        with closing(_started(run, step, iter(tasks), shared, None, progress)) as stream:
            values = [ended.value for ended in stream if watch.succeeded(ended)]
    with tally(then_step.name, then_step.total, then_step.unit, then_step.quiet) as progress:
        failed = []
        with closing(_started_on_values(run, step, then, values, gpu, progress)) as stream:
            for ended in stream:
                if ended.error:
                    failed.append(ended)
                    continue
                progress.add(made=1)
                if collect:
                    collect(ended.task, _value(ended))  # type: ignore[arg-type]
        for ended in failed:
            _Watch(run, then_step, progress).succeeded(ended)


def is_in_process(run: Run, work: Work) -> bool:
    """Plans and work on small files are, even if there is a cluster."""
    if work == Work.PLANS:
        return len(run.grid) <= _MOST_TILES_PLANNED_HERE and len(run.grid.blocks) <= _MOST_BLOCKS_PLANNED_HERE
    is_small = run.grid.pixels <= work and len(run.grid) <= SMALL_TILES
    return is_small and (work == Work.FILES or not run.cluster.is_at_hand)


def gpu_for_fitting(run: Run) -> devices.Gpu | None:
    """For a task that fits a network."""
    if is_in_process(run, Work.SERIES):
        return run.cluster.gpu_of_driver
    return run.cluster.gpu


def _value(ended: Ended) -> Any:
    if not ended.is_remote:
        return ended.value
    from prestomap.pipeline.runtime import remote

    return remote.fetch(ended.value)


def _started(
    run: Run, step: Step, tasks: Iterator[Task[Any, Any]], shared: Any, load: Load | None, progress: Tally
) -> Generator[Ended, None, None]:
    if is_in_process(run, step.work):
        if load:
            return in_process.with_model(load, shared, tasks)
        if step.is_thread_safe:
            return in_process.in_threads(tasks, shared, step.cpus)
        return in_process.in_turn(tasks, shared)
    run.cluster.connect()
    if run.output.is_local and run.output.exists(names.MARKER):
        run.cluster.output_marker = run.output.url(names.MARKER)
    from prestomap.pipeline.runtime import actors, remote

    if load:
        return actors.through_actors(run.cluster, load, shared, tasks, step.demand.tasks, progress.wait_for)
    return remote.as_tasks(run.cluster, tasks, shared, step.demand, progress.wait_for)


def _started_on_values(
    run: Run, step: Step, tasks: Sequence[Task[Any, Any]], values: list[Any], gpu: bool, progress: Tally
) -> Generator[Ended, None, None]:
    """Where the `step` that gave the values ran."""
    if is_in_process(run, step.work):
        return in_process.in_turn(iter(tasks), values)
    from prestomap.pipeline.runtime import remote

    return remote.with_all_values(run.cluster, tasks, values, gpu, progress.wait_for)


class _Watch:
    """Counts one step's tasks as they are skipped and as they end, and applies the failure policy."""

    def __init__(self, run: Run, step: Step, progress: Tally) -> None:
        self._run = run
        self._step = step
        self.progress = progress
        self._failures_in_a_row = 0
        self.causes: dict[str, None] = {}
        self._count(kept=step.kept)

    def due(self, tasks: Iterable[AnyTask]) -> Iterator[AnyTask]:
        for task in tasks:
            if task.results is None:
                yield task
                continue
            stale = task.results.stale()
            self._count(kept=task.units(list(task.results.wanted)) - task.units(list(stale)))
            for result, reason in itertools.islice(stale.items(), 1):
                self._run.note_stale(self._step.name, f"{task.describe(result)}: {reason}")
                yield task

    def succeeded(self, ended: Ended) -> bool:
        task = ended.task
        if self._step.work == Work.PLANS and isinstance(ended.error, PrestomapError | OSError):
            raise ended.error
        attempted = list(task.results.stale()) if task.results else [SOLE]
        errors = dict.fromkeys(attempted, ended.error) if ended.error else ended.failures
        causes = {result: _cause_of(error) for result, error in errors.items()}
        failed = task.units(list(causes))
        self._count(made=task.units(attempted) - failed, failed=failed)
        if len(causes) < len(attempted):
            self._failures_in_a_row = 0
        if not causes:
            return True

        if task.results:
            task.results.record_problems(causes)
        result, cause = next(iter(causes.items()))
        if not self._step.may_fail:
            raise UnfinishedError(f"{task.describe(result)} failed: {cause}. {self._step.advice}")
        if self._step.stage:
            for result, cause in causes.items():
                self._run.outcome(self._step.stage).note_failure(task.describe(result), cause, task.tile(result))
        self.causes[cause] = None
        self.note_failure(cause)
        return False

    def count_batch(self, batch: Batch[Any], failed: Sequence[Ended]) -> None:
        """All of it has been made, but for the results that have failed in some of its tasks."""
        seen = self.progress.seen
        for ended in failed:
            self.succeeded(ended)
        rest = sum(batch.sizes) - (self.progress.seen - seen)
        if rest > 0:
            self._count(made=rest)
            self._failures_in_a_row = 0

    def note_failure(self, cause: str) -> None:
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
            raise UnfinishedError(
                f"`{self._step.name}` has stopped, as {MOST_FAILURES_IN_A_ROW} tasks in a row failed: {cause}."
            )

    def _count(self, made: int = 0, kept: int = 0, failed: int = 0) -> None:
        self.progress.add(made, kept, failed)
        if self._step.stage and (made or kept or failed):
            self._run.outcome(self._step.stage).add(made, kept, failed)


def _cause_of(error: BaseException) -> str:
    """A worker's failure in one line. One that every other task would meet too is raised instead, as is a loss."""
    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    is_bad_input = isinstance(error, BAD_INPUT) and not isinstance(error, ReadError)
    if is_disk_full or is_bad_input or isinstance(error, LostFileError):
        raise error
    first_line = redact(error).strip().partition("\n")[0]
    return first_line if isinstance(error, ReadError) else f"{type(error).__name__}: {first_line}"
