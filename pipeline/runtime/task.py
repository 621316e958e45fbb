"""A piece of work for one worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

from prestomap.pipeline.grid import Tile
from prestomap.pipeline.runtime.devices import Gpu
from prestomap.pipeline.storage.records import TaskResults

Shared = TypeVar("Shared")
Value = TypeVar("Value")

# That one worker is given.
MOST_THREADS = 8
# That a job asks a cluster for, unless it says how many.
MOST_WORKERS = 4096


@dataclass(frozen=True)
class Task(ABC, Generic[Shared, Value]):
    """It may be begun again at any moment, so running it twice must be harmless.

    One with `results` writes through them, and is skipped if they are current. Any other returns a value.
    Work for a model may have a `supply`, and then waits for its preparations. Tasks that share those follow each other.
    """

    results: TaskResults | None = field(default=None, kw_only=True)
    supply: "Supply | None" = field(default=None, kw_only=True)

    @abstractmethod
    def run(self, shared: Shared) -> Value:
        """`shared` is what all the tasks of a step have in common."""

    @abstractmethod
    def describe(self, result: str) -> str:
        """What a message calls one of its results, or with "" the task itself."""

    def units(self, results: Sequence[str]) -> int:
        """What some of its results count for in the step's progress."""
        return 1 if results else 0

    def tile(self, result: str) -> Tile | None:
        """The tile that a failure of this result leaves unfinished."""
        return None

    @property
    def scratch_bytes(self) -> int:
        """The most that it puts on its node's disk, if that can be more than a core's share."""
        return 0

    @property
    def recorded(self) -> TaskResults:
        if self.results is None:
            raise TypeError(f"{type(self).__name__} was made without the results that it is to leave")
        return self.results


class Report(NamedTuple):
    """What came of a batch: those of its tasks in which a result failed, and its values."""

    failed: Sequence["Ended"] = ()
    values: Sequence[Any] = ()


@dataclass(frozen=True)
class Batch(Task[Shared, Report]):
    """It stands for tasks that only its worker lists, so that the driver need not know them.

    The driver knows its `pieces`, which can be done apart, and their `sizes` in the step's units.
    """

    pieces: Sequence[Any]
    sizes: Sequence[int]

    @abstractmethod
    def tasks(self, shared: Shared) -> Iterable[Task[Any, Any]]:
        """With their records as they are now."""

    def due(self, shared: Shared) -> Iterator[Task[Any, Any]]:
        """An earlier attempt may have got part of the way."""
        return (task for task in self.tasks(shared) if task.results is None or task.results.stale())

    def run(self, shared: Shared) -> Report:
        endings = [Ended(task, *perform(task, shared)) for task in self.due(shared)]
        return Report([ended for ended in endings if ended.failures], [ended.value for ended in endings])

    def describe(self, result: str) -> str:
        return f"A batch of {sum(self.sizes)}"

    def split(self) -> list[Self]:
        return [
            replace(self, pieces=[piece], sizes=[size]) for piece, size in zip(self.pieces, self.sizes, strict=True)
        ]

    def with_tasks(self, values: Sequence[Any]) -> Iterable[tuple[Task[Any, Any], Any]]:
        """Each of a report's values, and the task that the driver is to take it for."""
        return ((self, value) for value in values)


@dataclass(frozen=True)
class Several(Batch[Shared]):
    """Its pieces are quick tasks that give a value."""

    def tasks(self, shared: Shared) -> Iterable[Task[Any, Any]]:
        return self.pieces

    def with_tasks(self, values: Sequence[Any]) -> Iterable[tuple[Task[Any, Any], Any]]:
        return zip(self.pieces, values, strict=True)


class Batching(NamedTuple):
    """Large batches spare the driver. They shrink once the `fewest` are left, so that all workers finish together."""

    fewest: int
    largest: int

    def size(self, pieces_left: int) -> int:
        return max(1, min(pieces_left // self.fewest, self.largest))


# For pieces that take minutes; and for those that take about a second.
SLOW = Batching(fewest=2 * MOST_WORKERS, largest=16)
QUICK = Batching(fewest=1024, largest=64)
SINGLY = Batching(fewest=1, largest=1)


@dataclass(frozen=True, eq=False)
class Preparations:
    """Work that a group of tasks has in common. Each of these gives a sequence, with a part for each of the group."""

    tasks: Sequence[Task[Any, Sequence[Any]]]
    parts: int


class Supply(NamedTuple):
    preparations: Preparations
    part: int


@dataclass(frozen=True)
class ModelTask(Task[Any, None]):
    """Work for a model that is slow to load. While one task has the model, the next can `read`."""

    @abstractmethod
    def read(self, shared: Any, supplied: Sequence[Any]) -> Any:
        """`supplied` has its part of each preparation."""

    @abstractmethod
    def compute(self, model: Any, inputs: Any) -> Any: ...

    @abstractmethod
    def write(self, shared: Any, outputs: Any) -> None: ...

    def run(self, shared: Any) -> None:
        raise TypeError("It needs a model: give `run_tasks` a way to `load` one")


class Demand(NamedTuple):
    """About how many `tasks` a step has, the `cpus` of each, and any limit on how many run `at_once`."""

    tasks: int
    cpus: float
    at_once: int | None = None


class Hardware(NamedTuple):
    """What one loaded model has."""

    threads: int
    gpu: Gpu | None = None


# From what the tasks share, the model that they compute with.
Load = Callable[[Any, Hardware], Any]
# The errors of those of a task's results that failed.
Failures = dict[str, BaseException]


class Ended(NamedTuple):
    """A task that is over. `error` is what ended it as a whole. If it `is_remote`, `value` is a reference."""

    task: Task[Any, Any]
    failures: Failures
    value: Any = None
    error: BaseException | None = None
    is_remote: bool = False


def perform(task: Task[Any, Value], shared: Any) -> tuple[Failures, Value]:
    value = task.run(shared)
    return task.results.failures if task.results else {}, value


def perform_with_model(
    task: Task[Any, Any], shared: Any, supplied: Sequence[Any], model: Any, turn: AbstractContextManager[Any]
) -> None:
    """A `ModelTask`, or a batch of them. Only one that has the `turn` uses the model."""
    members: Iterable[Any] = task.due(shared) if isinstance(task, Batch) else [task]
    for member in members:
        inputs = member.read(shared, supplied)
        with turn:
            outputs = member.compute(model, inputs)
        member.write(shared, outputs)
