"""Plain Ray tasks, a bounded number at a time."""

import itertools
import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any

import ray
from ray import ObjectRef

from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.task import Ended, ModelTask, Preparations, Task
from prestomap.stac.privacy import redact

# How often work is begun again after the process that had it died.
RETRIES = 3
_SECONDS_BETWEEN_LOOKS = 5

# Told what is being waited for, whenever nothing has ended for a while.
Waiting = Callable[[str | None], None]


class Supplier:
    """Starts each group's preparations once. Their parts go from worker to worker, each only to the task it is for."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._preparations: Preparations | None = None
        self._references: list[list[ObjectRef[Any]]] = []

    def parts(self, task: Task[Any, Any], shared: ObjectRef[Any]) -> list[ObjectRef[Any]]:
        if not isinstance(task, ModelTask) or task.supply is None:
            return []
        if task.supply.preparations is not self._preparations:
            self._start(task.supply.preparations, shared)
        return [references[task.supply.part] for references in self._references]

    def _start(self, preparations: Preparations, shared: ObjectRef[Any]) -> None:
        """Where the job limits its workers, each waits for the end of an earlier one."""
        memory = self._cluster.worker_memory
        remote: Any = ray.remote(max_retries=RETRIES, memory=memory, num_returns=preparations.parts + 1)(_prepare)
        workers = self._cluster.settings.workers or len(preparations.tasks)
        self._preparations = preparations
        self._references = []
        for number, task in enumerate(preparations.tasks):
            earlier_end = self._references[number - workers][-1] if number >= workers else None
            self._references.append(remote.remote(task, shared, earlier_end))


def _prepare(task: Task[Any, Sequence[Any]], shared: Any, earlier_end: None) -> list[Any]:
    """The parts, and then a mark of its end."""
    return [*task.run(shared), None]


def without_supply(task: Task[Any, Any]) -> Task[Any, Any]:
    """A worker is given its parts, and has no use for what made them."""
    return replace(task, supply=None) if isinstance(task, ModelTask) else task


def as_tasks(
    cluster: Cluster,
    function: Callable[..., Any],
    tasks: Iterator[Task[Any, Any]],
    arguments: Sequence[Any],
    cpus: float,
    waiting: Waiting,
) -> Generator[Ended, None, None]:
    """`function(task, *arguments, *supplied)` gives each one's failures and value.

    Tasks are drawn only as workers come free. The last of the arguments is what they share.
    """
    remote = ray.remote(max_retries=RETRIES, num_cpus=cpus, memory=cluster.worker_memory, num_returns=2)(function)
    stored = [ray.put(argument) for argument in arguments]
    running: dict[ObjectRef[Any], tuple[Task[Any, Any], ObjectRef[Any]]] = {}
    supplier = Supplier(cluster)
    sized_at = -math.inf
    room = 0
    try:
        while True:
            if monotonic() - sized_at > 2:  # The surplus waits in Ray's queue, which is what makes a cluster grow.
                sized_at = monotonic()
                room = cluster.settings.workers or int(2 * sum(cluster.node_cpus) / cpus) + 2
            for task in itertools.islice(tasks, max(0, room - len(running))):
                references: Any = remote.remote(without_supply(task), *stored, *supplier.parts(task, stored[-1]))
                running[references[0]] = task, references[1]
            if not running:
                return
            finished = wait(list(running))
            waiting(None if finished else cluster.shortage(cpus))
            for reference in finished:
                task, value = running.pop(reference)
                yield ended(task, reference, value)
    finally:
        abandon(list(running))


def with_all_values(
    cluster: Cluster, tasks: Sequence[Task[Any, Any]], values: Sequence[Any], gpu: bool, waiting: Waiting
) -> Generator[Ended, None, None]:
    """Run each task on a list of values that never pass through the driver."""
    remote = ray.remote(max_retries=RETRIES, num_gpus=int(gpu), num_returns=2)(_run_on)
    running: dict[ObjectRef[Any], tuple[Task[Any, Any], ObjectRef[Any]]] = {}
    for task in tasks:
        references: Any = remote.remote(task, *values)
        running[references[0]] = task, references[1]
    try:
        while running:
            finished = wait(list(running))
            waiting(None if finished else cluster.shortage(1, int(gpu)))
            for reference in finished:
                task, value = running.pop(reference)
                yield ended(task, reference, value)
    finally:
        abandon(list(running))


def _run_on(task: Task[Any, Any], *values: Any) -> tuple[dict[str, BaseException], Any]:
    return {}, task.run(values)


def wait(references: list[ObjectRef[Any]]) -> list[ObjectRef[Any]]:
    """All that are finished, once one is or a few seconds have passed."""
    ray.wait(references, timeout=_SECONDS_BETWEEN_LOOKS, fetch_local=False)
    return ray.wait(references, num_returns=len(references), timeout=0, fetch_local=False)[0]


def ended(task: Task[Any, Any], failures: ObjectRef[Any], value: ObjectRef[Any] | None = None) -> Ended:
    """The traceback of an error goes to the log."""
    try:
        return Ended(task, ray.get(failures), value, is_remote=value is not None)
    except ray.exceptions.RayError as error:
        logging.getLogger("ray").error("%s", redact(error))
        cause: BaseException = error
        while isinstance(cause, ray.exceptions.RayTaskError):
            cause = cause.cause
        return Ended(task, {}, error=cause)


def fetch(value: ObjectRef[Any]) -> Any:
    return ray.get(value)


def abandon(references: list[ObjectRef[Any]]) -> None:
    """Nothing may still be writing once the output's lock is given up.

    Only unfinished tasks are cancelled: cancelling one that has just returned can crash Ray's driver.
    """
    _, unfinished = ray.wait(references, num_returns=len(references), timeout=0.2, fetch_local=False)
    for reference in unfinished:
        ray.cancel(reference, force=True)
    if unfinished:
        ray.wait(unfinished, num_returns=len(unfinished), timeout=30, fetch_local=False)
