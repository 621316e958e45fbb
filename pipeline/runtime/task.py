"""A piece of work for one worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from prestomap.pipeline.grid import Tile
from prestomap.pipeline.runtime.devices import Gpu
from prestomap.pipeline.storage.records import TaskResults

Shared = TypeVar("Shared")
Value = TypeVar("Value")

# That one worker is given.
MOST_THREADS = 8


@dataclass(frozen=True)
class Task(ABC, Generic[Shared, Value]):
    """It may be begun again at any moment, so running it twice must be harmless.

    One with `results` writes through them, and is skipped if they are current. Any other returns a value.
    """

    results: TaskResults | None = field(default=None, kw_only=True)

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


@dataclass(frozen=True)
class Bundle(Task[Shared, "list[tuple[Failures, Any]]"]):
    """Tasks that one worker does together, as they read the same files. It gives each member's failures and value."""

    members: Sequence[Task[Shared, Any]]

    def describe(self, result: str) -> str:
        return self.members[0].describe(result)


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
    """Work for a model that is slow to load. While one task has the model, the next can `read`.

    One with a `supply` waits for its preparations. Tasks that share those must follow each other.
    """

    supply: Supply | None = field(default=None, kw_only=True)

    @abstractmethod
    def read(self, shared: Any, supplied: Sequence[Any]) -> Any:
        """`supplied` has its part of each preparation."""

    @abstractmethod
    def compute(self, model: Any, inputs: Any) -> Any: ...

    @abstractmethod
    def write(self, shared: Any, outputs: Any) -> None: ...

    def run(self, shared: Any) -> None:
        raise TypeError("It needs a model: give `run_tasks` a way to `load` one")

    def failures(self) -> "Failures":
        return self.results.failures if self.results else {}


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
