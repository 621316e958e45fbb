"""The one way to run work: skip what is current, count the rest, and deal with failures."""

import errno
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

from prestomap.pipeline.errors import BAD_INPUT, UnfinishedError
from prestomap.pipeline.runtime import devices, in_process
from prestomap.pipeline.runtime.progress import Tally, tally
from prestomap.pipeline.runtime.run import SMALL_TILES, Run
from prestomap.pipeline.runtime.task import Bundle, Ended, Load, Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.records import SOLE, LostFileError
from prestomap.stac.errors import ReadError
from prestomap.stac.privacy import redact

AnyTask = TypeVar("AnyTask", bound=Task[Any, Any])

# After so many failed tasks with none that succeeded between them, the cause is taken to be everywhere.
MOST_FAILURES_IN_A_ROW = 20


class Work(IntEnum):
    """Kinds of work, each with the most pixels of a region for which it is done in process, where Ray would not pay."""

    ON_RAY = 0
    SERIES = 300_000
    MAPS = 2**24
    FILES = 2**28


@dataclass(frozen=True)
class Step:
    """
    Attributes:
        name: With `total` and `unit`, what the progress line shows. A `quiet` one leaves none if it is soon over.
        stage: The stage whose counts these are, if any.
        may_fail: Whether the other tasks go on after a failure, which the stage then lists.
        work: Whether its tasks read scenes or series, only finished maps, or only small files.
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
        regroup: Puts the tasks that are due into `Bundle`s, or gives them a `Supply`.
    """
    with tally(step.name, step.total, step.unit, step.quiet or run.only_checks) as progress:
        watch = _Watch(run, step, progress)
        due = watch.due(tasks)
        first = next(due, None)
        if first is None or run.only_checks:
            return []
        if before_first:
            before_first()
        regrouped = regroup(itertools.chain([first], due))
        with closing(_started(run, step, regrouped, shared, load, progress)) as stream:
            for ended in itertools.chain.from_iterable(map(_unbundled, stream)):
                if watch.succeeded(ended) and collect:
                    collect(ended.task, _value(ended))  # type: ignore[arg-type]
    return list(watch.causes)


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
    """Work on small files is, even if there is a cluster."""
    is_small = run.grid.pixels <= work and len(run.grid) <= SMALL_TILES
    return is_small and (work == Work.FILES or not run.cluster.is_at_hand)


def gpu_for_fitting(run: Run) -> devices.Gpu | None:
    """For a task that fits a network."""
    if is_in_process(run, Work.SERIES):
        return devices.gpu_of_this_process(run.cluster.settings)
    return run.cluster.gpu


def _value(ended: Ended) -> Any:
    if not ended.is_remote:
        return ended.value
    from prestomap.pipeline.runtime import remote

    return remote.fetch(ended.value)


def _unbundled(ended: Ended) -> list[Ended]:
    if not isinstance(ended.task, Bundle):
        return [ended]
    if ended.error:
        return [Ended(member, {}, error=ended.error) for member in ended.task.members]
    return [Ended(member, *outcome) for member, outcome in zip(ended.task.members, _value(ended), strict=True)]


def _started(
    run: Run, step: Step, tasks: Iterator[Task[Any, Any]], shared: Any, load: Load | None, progress: Tally
) -> Generator[Ended, None, None]:
    if is_in_process(run, step.work):
        if load:
            return in_process.with_model(load, shared, tasks)
        return (
            in_process.in_threads(tasks, shared, step.cpus)
            if step.is_thread_safe
            else in_process.in_turn(tasks, shared)
        )
    run.cluster.connect()
    if run.output.is_local and run.output.exists(names.MARKER):
        run.cluster.output_marker = run.output.url(names.MARKER)
    from prestomap.pipeline.runtime import actors, remote

    if load:
        return actors.through_actors(run.cluster, load, shared, tasks, step.total, progress.wait_for)
    return remote.as_tasks(run.cluster, tasks, shared, step.cpus, progress.wait_for)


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
        self._progress = progress
        self._failures_in_a_row = 0
        self.causes: dict[str, None] = {}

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
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
            raise UnfinishedError(
                f"`{self._step.name}` has stopped, as {MOST_FAILURES_IN_A_ROW} tasks in a row failed: {cause}."
            )
        return False

    def _count(self, made: int = 0, kept: int = 0, failed: int = 0) -> None:
        self._progress.add(made, kept, failed)
        if self._step.stage:
            self._run.outcome(self._step.stage).add(made, kept, failed)


def _cause_of(error: BaseException) -> str:
    """A worker's failure in one line. One that every other task would meet too is raised instead, as is a loss."""
    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    is_bad_input = isinstance(error, BAD_INPUT) and not isinstance(error, ReadError)
    if is_disk_full or is_bad_input or isinstance(error, LostFileError):
        raise error
    first_line = redact(error).strip().partition("\n")[0]
    return first_line if isinstance(error, ReadError) else f"{type(error).__name__}: {first_line}"
