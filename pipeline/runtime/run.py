"""One command's work on an output: the job, its grid and cluster, and what has come of it so far."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from prestomap.pipeline.errors import StaleError
from prestomap.pipeline.grid import Grid, Tile
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.records import SOLE, TaskResults
from prestomap.pipeline.storage.redo import Redo

_FAILURES_KEPT = 200
_FAILURES_SHOWN = 5
# An output of up to so many tiles has every record and file checked at each run. One of more goes by summaries.
SMALL_TILES = 1024


@dataclass
class Result:
    """What a command did. `stages` has a summary for each stage that it went through."""

    output: str
    complete: bool = False
    seconds: float = 0
    stages: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass
class Outcome:
    """A stage's counts of units, its first few failures with their causes, and every tile that a failure touched."""

    made: int = 0
    kept: int = 0
    failed: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    failed_tiles: set[Tile] = field(default_factory=set)
    details: dict[str, Any] = field(default_factory=dict)

    def add(self, made: int = 0, kept: int = 0, failed: int = 0) -> None:
        self.made += made
        self.kept += kept
        self.failed += failed

    def note_failure(self, what: str, cause: str, tile: Tile | None) -> None:
        if len(self.failures) < _FAILURES_KEPT:
            self.failures[what] = cause
        if tile:
            self.failed_tiles.add(tile)

    def summary(self) -> dict[str, Any]:
        counts = {"made": self.made, "kept": self.kept, "failed": self.failed}
        return counts | {"failures": self.failures.copy()} | self.details


class Staleness(NamedTuple):
    """Why a step has work to do."""

    step: str
    reason: str


@dataclass
class Run:
    """One whose output is read-only goes through the same stages, but only notes in `stale` what they would do.

    If it `stops_at_first`, it ends with the first of that. `encoder` is the fingerprint of the one in use, once known.
    """

    job: Job
    output: Output
    grid: Grid
    cluster: Cluster
    result: Result
    redo: Redo = field(default_factory=Redo)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    stale: list[Staleness] = field(default_factory=list)
    stops_at_first: bool = False
    encoder: str | None = None
    save_journal: Callable[[], None] = lambda: None

    @property
    def only_checks(self) -> bool:
        return self.output.read_only

    @property
    def is_small(self) -> bool:
        return self.grid.pixels / self.grid.size**2 <= SMALL_TILES and len(self.grid) <= SMALL_TILES

    def aside(self, job: Job, output: Output, grid: Grid) -> "Run":
        """For work that reads other sources, places or months than the job's own, in a folder of its own."""
        return replace(self, job=job, output=output, grid=grid, result=Result(output.root), redo=Redo(), outcomes={})

    def outcome(self, stage: str) -> Outcome:
        return self.outcomes.setdefault(stage, Outcome())

    def note_stale(self, step: str, reason: str) -> None:
        if self.only_checks:
            self.stale.append(Staleness(step, reason))
            if self.stops_at_first:
                raise StaleError(reason)

    def must_make(self, step: str, reason: str) -> None:
        """Before making something that later stages cannot do without. A check ends here."""
        if self.only_checks:
            self.note_stale(step, reason)
            raise StaleError(reason)

    def is_due(self, step: str, what: str, results: TaskResults) -> bool:
        """Whether a sole result that later stages cannot do without must be made."""
        reason = results.stale().get(SOLE)
        if reason:
            self.must_make(step, f"{what}: {reason}")
        return bool(reason)

    def stop_if_stale(self, step: str) -> None:
        """After a step whose results later stages cannot do without."""
        for staleness in self.stale:
            if staleness.step == step:
                raise StaleError(staleness.reason)

    @property
    def has_failures(self) -> bool:
        return any(outcome.failed for outcome in self.outcomes.values())

    def begin_again(self) -> None:
        """What has been made still counts as made. All else is counted anew."""
        self.outcomes = {stage: Outcome(made=outcome.made) for stage, outcome in self.outcomes.items()}

    def stages(self) -> dict[str, Any]:
        return self.result.stages | {stage: outcome.summary() for stage, outcome in self.outcomes.copy().items()}

    def failures(self) -> dict[str, str]:
        outcomes = list(self.outcomes.values())
        return {what: cause for outcome in outcomes for what, cause in outcome.failures.copy().items()}

    def failure_message(self) -> str:
        """One example of each of the first few causes."""
        examples = {cause: what for what, cause in sorted(self.failures().items(), reverse=True)}
        if not examples:
            return ""
        tiles = {tile for outcome in self.outcomes.values() for tile in outcome.failed_tiles}
        heading = f"{len(tiles)} of {len(self.grid)} tiles failed:" if tiles else "Some work failed:"
        lines = sorted(f"  {what}: {cause}" for cause, what in examples.items())[:_FAILURES_SHOWN]
        advice = (
            "The rest is saved, and running the job again does only what is missing. "
            "To do without an item that stays unreadable, put its id in its source's `exclude`."
        )
        return "\n".join([heading, *lines, advice])
