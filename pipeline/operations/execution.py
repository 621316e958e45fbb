"""One command's hold on an output: its lock, its cluster, its journal, and what it has to say at the end."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from time import monotonic

from prestomap.pipeline.cube.search import Refresh
from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.region import grid_of
from prestomap.pipeline.methods.choice import methods_of
from prestomap.pipeline.methods.protocols import Method
from prestomap.pipeline.operations.currency import why_maps_are_stale
from prestomap.pipeline.operations.redo import RedoRequest
from prestomap.pipeline.operations.workflow import COMMANDS, Command, Stage, Workflow
from prestomap.pipeline.runtime import run_tasks, upkeep
from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.journal import Journal
from prestomap.pipeline.runtime.ray_log import ray_log
from prestomap.pipeline.runtime.run import Result, Run
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import migration
from prestomap.pipeline.storage.grid_file import check_same_grid
from prestomap.pipeline.storage.lock import claim
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.records import Loss, LostFileError
from prestomap.pipeline.storage.redo import Redo
from prestomap.pipeline.storage.versions import Versions


def execute(
    job: Job, name: str, redo: RedoRequest | None = None, verify: bool = False, command: Command | None = None
) -> Result:
    """The command of this name, unless one is given. The job's own files are checked before anything is written.

    Work that is left undone raises `UnfinishedError`.
    """
    began = monotonic()
    command = command or COMMANDS[name]
    stages = command.stages(job)
    output = Output(job.locate(job.output))
    result = Result(output.root)
    with ExitStack() as stack:
        stack.enter_context(_collecting(result.warnings))
        grid = grid_of(job)
        output.format_version()
        check_same_grid(output, grid)
        methods = methods_of(job, grid, output) if command.uses_models else []

        stack.enter_context(claim(output))
        log_file = stack.enter_context(ray_log(output))
        cluster = stack.enter_context(closing(Cluster(job.compute, log_file.path)))
        run = Run(job, output, grid, cluster, result, Redo.read(output))
        journal = stack.enter_context(Journal(run, name, log_file).kept())
        try:
            migration.migrate(output, lambda work: _run_all(run, work))
            upkeep.record_losses(upkeep.all_losses(run) if verify else upkeep.quick_losses(run))
            if redo:
                run.redo = redo.applied(run)
            _through_losses(run, stages, methods, command.refresh)
        except UnfinishedError as error:
            raise UnfinishedError(f"{error}\n{run.failure_message()}".strip(), result) from None
        finally:
            result.seconds = round(monotonic() - began, 1)
            result.stages = run.stages()
        if run.failure_message():
            raise UnfinishedError(run.failure_message(), result)
        if job.makes_maps and Workflow.map not in stages and Versions(output, "maps").latest:
            journal.stale = why_maps_are_stale(job)
    result.complete = True
    return result


def _through_losses(run: Run, stages: Sequence[Stage], methods: Sequence[Method], refresh: Refresh) -> None:
    """When a read meets a lost file, what was in it is withdrawn and the stages begin again, and so make it."""
    met: set[Loss] = set()
    while True:
        workflow = Workflow(run, methods, refresh)
        try:
            for stage in stages:
                stage(workflow)
        except LostFileError as error:
            is_ours = f"{error.loss.records.output.root}/".startswith(f"{run.output.url()}/")
            if error.loss in met or not is_ours:
                raise
            met.add(error.loss)
            others = [loss for loss in upkeep.losses_beside(run, error.loss) if loss.file != error.loss.file]
            upkeep.record_losses([error.loss, *others])
            run.begin_again()
        else:
            workflow.cube.tell_dropped()
            return


@dataclass(frozen=True)
class _MigrationTask(Task[None, None]):
    work: Callable[[], None]

    def describe(self, result: str) -> str:
        return "The migration"

    def run(self, shared: None) -> None:
        self.work()


def _run_all(run: Run, work: Sequence[Callable[[], None]]) -> None:
    step = run_tasks.Step("migrate", len(work), "parts", quiet=True, work=run_tasks.Work.FILES)
    run_tasks.run_tasks(run, step, map(_MigrationTask, work))


@contextmanager
def _collecting(warnings: list[str]) -> Iterator[None]:
    """Keep each warning for the result, and pass it on only the first time."""
    logger = logging.getLogger("prestomap")
    is_heard = logger.hasHandlers()

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage() not in warnings:
                warnings.append(record.getMessage())
                if not is_heard and logging.lastResort:
                    logging.lastResort.handle(record)

    collector = Collector(logging.WARNING)
    logger.addHandler(collector)
    try:
        yield
    finally:
        logger.removeHandler(collector)
