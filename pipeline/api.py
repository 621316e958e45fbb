"""The stages as functions. Each runs what it needs first, and skips what is done."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from prestomap.pipeline.cluster import Cluster
from prestomap.pipeline.errors import JobError, UnfinishedError
from prestomap.pipeline.job.load import JobLike, as_job
from prestomap.pipeline.stages.cube import Built, build_cube
from prestomap.pipeline.stages.fit import fit_heads, labelled_tiles
from prestomap.pipeline.stages.map import make_maps
from prestomap.pipeline.stages.outcome import Outcome
from prestomap.pipeline.stages.plan import Plan, check, make_plan
from prestomap.pipeline.stages.search import Refresh
from prestomap.pipeline.stores.output import Output

_RAY_LOG = "logs/ray.log"
_FAILURES_SHOWN = 5


@dataclass
class Result:
    """What a command did. `stages` has a summary for each stage that it went through."""

    output: str
    complete: bool = False
    seconds: float = 0
    stages: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def plan(job: JobLike) -> Result:
    """Check the job, its labels and its weights, and search its sources. No pixel is read."""
    with _Run.of(job, "always") as this:
        return this.result


def cube(job: JobLike) -> Result:
    """Build `cube.zarr`."""
    with _Run.of(job, "once the cube was built", with_model=False) as this:
        this.cube()
        return this.result


def fit(job: JobLike) -> Result:
    """Fit each map's head. Of the cube, only the tiles under the labels are built."""
    job = as_job(job)
    if not job.maps:
        raise JobError("The job has no maps to fit. Add one under `maps`.")
    with _Run.of(job, "never") as this:
        this.fit(this.cube(labelled_only=True))
        return this.result


def map(job: JobLike) -> Result:
    """Make `maps.zarr`, from the scenes that the last search found."""
    job = as_job(job)
    if not (job.maps or job.embeddings):
        raise JobError("The job has nothing to map. Add a map under `maps`, or set `embeddings: true`.")
    with _Run.of(job, "never") as this:
        this.map(this.cube())
        return this.result


def run(job: JobLike) -> Result:
    """Every stage that the job needs and that is not done yet."""
    with _Run.of(job, "once the cube was built") as this:
        built = this.cube()
        if this.plan.weights:
            this.map(built)
        return this.result


@dataclass
class _Run:
    plan: Plan
    cluster: Cluster
    result: Result
    outcomes: list[Outcome] = field(default_factory=list)

    @classmethod
    @contextmanager
    def of(cls, job: JobLike, refresh: Refresh, with_model: bool = True) -> Iterator["_Run"]:
        """Check the job, hold its output and plan it. Leaving with any work failed raises `UnfinishedError`."""
        began, job = monotonic(), as_job(job)
        result = Result(job.locate(job.output))
        with _collecting(result.warnings):
            checked = check(job, with_model)
            output = checked.output
            with output.claim(), _ray_log(output) as log_file, closing(Cluster(job.compute, log_file)) as cluster:
                this = cls(make_plan(checked, refresh), cluster, result)
                result.stages["plan"] = this.plan.summary()
                try:
                    yield this
                except UnfinishedError as error:
                    raise UnfinishedError(f"{error}\n{this.failures()}".strip(), result) from None
                finally:
                    result.seconds = round(monotonic() - began, 1)
        if failures := this.failures():
            raise UnfinishedError(failures, result)
        result.complete = True

    def cube(self, labelled_only: bool = False) -> Built:
        built = build_cube(self.plan, self.cluster, labelled_tiles(self.plan) if labelled_only else None)
        self._note("cube", built.outcome)
        return built

    def fit(self, built: Built) -> dict[str, Any]:
        heads = fit_heads(self.plan, built, self.cluster)
        self.result.stages["fit"] = {name: fitted.summary() for name, fitted in heads.items()}
        return heads

    def map(self, built: Built) -> None:
        self._note("map", make_maps(self.plan, built, self.fit(built), self.cluster))

    def failures(self) -> str:
        causes = {what: cause for outcome in self.outcomes for what, cause in outcome.failures.items()}
        if not causes:
            return ""
        tiles = {tile for outcome in self.outcomes for tile in outcome.failed_tiles}
        by_cause = {cause: what for what, cause in sorted(causes.items(), reverse=True)}
        lines = sorted(f"  {what}: {cause}" for cause, what in by_cause.items())[:_FAILURES_SHOWN]
        advice = (
            "The other tiles are saved, and running the job again does only what is missing. "
            "To do without an item that stays unreadable, put its id in its source's `exclude`."
        )
        return "\n".join([f"{len(tiles)} of {len(self.plan.grid)} tiles failed:", *lines, advice])

    def _note(self, stage: str, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        self.result.stages[stage] = outcome.summary()


@contextmanager
def _collecting(warnings: list[str]) -> Iterator[None]:
    """Keep each warning for the result, and pass it on only the first time."""

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage() not in warnings:
                warnings.append(record.getMessage())
                if not heard and logging.lastResort:
                    logging.lastResort.handle(record)

    logger, collector = logging.getLogger("prestomap"), Collector(logging.WARNING)
    heard = logger.hasHandlers()
    logger.addHandler(collector)
    try:
        yield
    finally:
        logger.removeHandler(collector)


@contextmanager
def _ray_log(output: Output) -> Iterator[Path]:
    """A local file for Ray's log. For an object store it is uploaded at the end."""
    if output.is_local:
        (path := Path(output.url(_RAY_LOG))).parent.mkdir(exist_ok=True)
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield (path := Path(folder, "ray.log"))
        finally:
            if path.exists():
                output.write(_RAY_LOG, path.read_bytes())
