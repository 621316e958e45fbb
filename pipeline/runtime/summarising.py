"""Planning by block. Workers go through the tiles, and the driver reads only what they conclude."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from typing import Any, ClassVar, Generic, cast

from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, Work, is_in_process, run_tasks
from prestomap.pipeline.runtime.task import Shared, Task
from prestomap.pipeline.storage.summaries import AnySummary, Summaries, Summary

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SummaryTask(Task[Shared, AnySummary], Generic[Shared, AnySummary]):
    """It is skipped if the summary that it saved last is of the same `inputs`.

    Attributes:
        name: Among the `summaries`. Without those, nothing is saved.
        is_saved: False in a small output, all of which is looked at in every run.
    """

    kind: ClassVar[type[Summary]]

    name: str
    summaries: Summaries | None = None
    inputs: str = ""
    is_saved: bool = True

    @abstractmethod
    def summarise(self, shared: Shared, earlier: AnySummary | None) -> AnySummary:
        """With `inputs` set, if it may be used again."""

    def describe(self, result: str) -> str:
        return f"Planning {self.name}"

    def run(self, shared: Shared) -> AnySummary:
        earlier = self.saved()
        summary = self.summarise(shared, earlier)
        if self.summaries and self.is_saved:
            if earlier is None or summary.model_dump() != earlier.model_dump():
                self.summaries.write(self.name, summary)
        elif not summary.inputs:  # The output may have been larger once.
            self.withdraw()
        return summary

    def saved(self) -> AnySummary | None:
        if self.summaries and self.is_saved:
            return cast(AnySummary | None, self.summaries.read(self.name, self.kind))
        return None

    def withdraw(self) -> None:
        if self.summaries:
            self.summaries.remove(self.name)

    def standing(self) -> AnySummary | None:
        """The saved summary, if it holds."""
        summary = self.saved()
        return summary if summary and self.inputs and summary.inputs == self.inputs else None


def inputs_of(*parts: object) -> str:
    """For a summary. Another release may plan differently, so it trusts none of this one's."""
    return fingerprint(_release(), *parts)


@cache
def _release() -> str:
    return metadata.version("prestomap")


def planning(name: str) -> Step:
    return Step(f"planning {name}", 0, "blocks", quiet=True, work=Work.PLANS)


def summarise(
    run: Run,
    step: Step,
    tasks: Sequence[SummaryTask[Any, AnySummary]],
    shared: Any,
    check: Callable[[AnySummary], object] = lambda summary: None,
) -> list[AnySummary]:
    """Each task's summary. `check` is given every new one as it comes, and may raise.

    A run that only checks starts no worker, and makes the summaries that it lacks itself.
    """
    names = [task.name for task in tasks]
    summaries = dict(zip(names, run.output.each(lambda task: task.standing(), tasks), strict=True))
    due = [task for task in tasks if summaries[task.name] is None]

    def keep(task: SummaryTask[Any, AnySummary], summary: AnySummary) -> None:
        check(summary)
        summaries[task.name] = summary

    def keep_heard(heard: _Heard, value: tuple[AnySummary, list[str]]) -> None:
        summary, warnings = value
        for warning in warnings:
            log.warning("%s", warning)
        keep(heard.task, summary)

    step = replace(step, total=len(tasks), kept=len(tasks) - len(due))
    is_here = is_in_process(run, step.work)
    if run.only_checks or (step.quiet and (is_here or not due)):
        for task in due:
            keep(task, task.run(shared))
    elif is_here:
        run_tasks(run, step, due, shared, collect=keep)
    else:
        run_tasks(run, step, map(_Heard, due), shared, collect=keep_heard)
    return cast(list[AnySummary], [summaries[name] for name in names])


@dataclass(frozen=True)
class _Heard(Task[Any, tuple[Any, list[str]]]):
    """A task's value with its warnings, which would otherwise stay on its worker."""

    task: SummaryTask[Any, Any]

    def describe(self, result: str) -> str:
        return self.task.describe(result)

    def run(self, shared: Any) -> tuple[Any, list[str]]:
        warnings: list[str] = []

        class Listener(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                warnings.append(record.getMessage())

        listener = Listener(logging.WARNING)
        logging.getLogger("prestomap").addHandler(listener)
        try:
            return self.task.run(shared), warnings
        finally:
            logging.getLogger("prestomap").removeHandler(listener)
