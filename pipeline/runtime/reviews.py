"""Work on every tile: a worker reviews each block against its records, and the driver deals out what is due."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from pydantic import Field

from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.runtime.summarising import SummaryTask, planning, summarise
from prestomap.pipeline.runtime.task import SLOW, Batch, Batching, Load, Shared, Task
from prestomap.pipeline.storage.summaries import Summary


class Verdict(Summary):
    """It is used again only if nothing is due, so saving one that has work withdraws the one before.

    Attributes:
        kept: The units that are current.
        due: The numbers of the pieces of work, and `sizes` the units in each.
        reason: Why the first of them is due.
    """

    kept: int = 0
    due: list[int] = Field(default_factory=list, exclude=True)
    sizes: list[int] = Field(default_factory=list, exclude=True)
    reason: str = Field(default="", exclude=True)


AnyVerdict = TypeVar("AnyVerdict", bound=Verdict)


@dataclass(frozen=True, kw_only=True)
class Review(SummaryTask[Shared, AnyVerdict], Generic[Shared, AnyVerdict]):
    """No record of its block may change except through its batches."""

    @abstractmethod
    def batch(self, pieces: Sequence[int], sizes: Sequence[int]) -> Batch[Any]:
        """Of some of the pieces that it found to be due. The driver calls this, so it must be quick."""


def review(run: Run, name: str, reviews: Sequence[Review[Any, AnyVerdict]], shared: Any) -> list[AnyVerdict]:
    """In a run that only checks, this notes why the step of this name has work."""

    def note(verdict: Verdict) -> None:
        if verdict.due:
            run.note_stale(name, verdict.reason)

    return summarise(run, planning(name), reviews, shared, note)


def reviewed_again(
    run: Run,
    name: str,
    reviews: Sequence[Review[Any, AnyVerdict]],
    verdicts: Sequence[AnyVerdict],
    shared: Any,
    failed: int = 0,
) -> list[AnyVerdict]:
    """After the work, of which so many units `failed`: the verdicts on what is stored now."""
    changed = [block_review for block_review, verdict in zip(reviews, verdicts, strict=True) if verdict.due]
    renewed = iter(review(run, name, changed, shared))
    latest = [next(renewed) if verdict.due else verdict for verdict in verdicts]
    if sum(sum(verdict.sizes) for verdict in latest) > failed:
        reason = next(verdict.reason for verdict in latest if verdict.due)
        raise UnfinishedError(f"Files changed while `{name}` was reading them ({reason}). Run the job again.")
    return latest


def run_due(
    run: Run,
    step: Step,
    reviews: Sequence[Review[Any, Any]],
    verdicts: Sequence[Verdict],
    shared: Any,
    *,
    batching: Batching = SLOW,
    collect: Callable[[Any, Any], object] | None = None,
    before_first: Callable[[], object] | None = None,
    load: Load | None = None,
    regroup: Callable[[Iterator[Any]], Iterator[Task[Any, Any]]] = iter,
) -> None:
    """Do what some reviews have found to be due. They give the step its total. See `run_tasks` for the rest."""
    kept = sum(verdict.kept for verdict in verdicts)
    total = kept + sum(sum(verdict.sizes) for verdict in verdicts)
    pieces = sum(len(verdict.due) for verdict in verdicts)

    def batches() -> Iterator[Batch[Any]]:
        left = pieces
        for block_review, verdict in zip(reviews, verdicts, strict=True):
            start = 0
            while start < len(verdict.due):
                part = slice(start, start + batching.size(left))
                batch = block_review.batch(verdict.due[part], verdict.sizes[part])
                start += len(batch.pieces)
                left -= len(batch.pieces)
                yield batch

    step = replace(step, total=total, kept=kept, tasks=pieces)
    run_tasks(run, step, batches(), shared, collect=collect, before_first=before_first, load=load, regroup=regroup)
