"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from time import monotonic
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger(__name__)
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)

_SECONDS_BETWEEN_LINES = 15

# Told of every change in a tally, and by how many units of each outcome.
watcher: ContextVar[Callable[["Tally", dict[str, int]], None] | None] = ContextVar("watcher", default=None)


class Tally:
    """Counts a step's units. Those that an earlier run finished count as progress, but not towards the rate."""

    def __init__(self, stage: str, total: int, unit: str, bar: Progress) -> None:
        self.stage = stage
        self.total = total
        self.unit = unit
        self.made = 0
        self.kept = 0
        self.failed = 0
        self.ended: float | None = None
        self._waiting_for: str | None = None
        self._bar = bar
        self._row = bar.add_task(stage, total=total, status="")
        self._began = monotonic()
        self._logged = monotonic()
        self._watcher = watcher.get()
        self.add()

    @property
    def seen(self) -> int:
        return self.made + self.kept + self.failed

    @property
    def seconds(self) -> float:
        return max((self.ended or monotonic()) - self._began, 1e-9)

    @property
    def seconds_left(self) -> float | None:
        """None until there is a rate to go by."""
        left = max(0, self.total - self.seen)
        if not left:
            return 0
        return left * self.seconds / self.made if self.made else None

    def add(self, made: int = 0, kept: int = 0, failed: int = 0) -> None:
        self.made += made
        self.kept += kept
        self.failed += failed
        self._bar.update(self._row, completed=self.seen, status=self.status())
        if self._watcher:
            self._watcher(self, {"made": made, "kept": kept, "failed": failed})
        is_time_for_a_line = monotonic() - self._logged > _SECONDS_BETWEEN_LINES and self.seen < self.total
        if self._bar.disable and is_time_for_a_line:
            self._logged = monotonic()
            self.tell()

    def tell(self) -> None:
        if log.isEnabledFor(logging.INFO):
            log.info("%s: %s", self.stage, self.status())
        elif _is_unasked() and self.seconds > _SECONDS_BETWEEN_LINES:
            console.print(f"{self.stage}: {self.status()}")

    def wait_for(self, resources: str | None) -> None:
        """Say what no task can start without; or with None, that nothing is lacking."""
        if resources and resources != self._waiting_for:
            log.warning("%s is waiting for %s.", self.stage, resources)
        self._waiting_for = resources
        self.add()

    def figures(self) -> dict[str, Any]:
        return {
            "unit": self.unit,
            "total": self.total,
            "made": self.made,
            "kept": self.kept,
            "failed": self.failed,
            "seconds": round(self.seconds, 1),
            "per_second": round(self.made / self.seconds, 4),
            "seconds_left": None if self.seconds_left is None else round(self.seconds_left),
            "summary": self.status(),
        }

    def status(self) -> str:
        parts = [f"{self.seen:,} of {self.total:,} {self.unit}"]
        if self.made:
            rate = self.made / self.seconds
            parts.append(f"{rate:,.1f} a second" if rate >= 1 else f"{rate * 60:.3g} a minute")
            parts.append(f"{_clock(self.seconds_left)} left" if self.seconds_left else f"in {_clock(self.seconds)}")
        if self.kept:
            parts.append(f"{self.kept:,} already done")
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self._waiting_for:
            parts.append(f"waiting for {self._waiting_for}")
        return ", ".join(parts)


def _is_unasked() -> bool:
    """Whether a Python program has not said how much it wants to hear. It is then shown the progress of long steps."""
    return logging.getLogger("prestomap").level == logging.NOTSET


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def tally(stage: str, total: int, unit: str, quiet: bool = False) -> Iterator[Tally]:
    """A `quiet` one leaves no line behind if it was soon over."""
    columns = TextColumn("{task.description}"), BarColumn(20), TextColumn("{task.fields[status]}")
    shown = console.is_terminal and (log.isEnabledFor(logging.INFO) or _is_unasked())
    with Progress(*columns, console=console, transient=True, disable=not shown, redirect_stdout=False) as bar:
        counter = Tally(stage, total, unit, bar)
        yield counter
    counter.ended = monotonic()
    if not quiet or counter.seconds > _SECONDS_BETWEEN_LINES:
        counter.tell()
