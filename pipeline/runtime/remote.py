"""Plain Ray tasks, a bounded number at a time."""

import itertools
import logging
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray import ObjectRef

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.task import Demand, Ended, Failures, Task, perform
from prestomap.stac.privacy import redact

# How often work is begun again after the process that had it died.
RETRIES = 3
_SECONDS_BETWEEN_LOOKS = 5
# A look costs the driver more, the more tasks are under way. Meanwhile each worker has its next in line.
_PAUSE_FOR_A_TASK = 1e-4
# Ray does not count disks. So a task that needs more than this reserves more cores, and fewer share a node.
_DISK_OF_A_CORE = 4 * 2**30

# Told what is being waited for, whenever nothing has ended for a while.
Waiting = Callable[[str | None], None]


def require_shared(marker: str | None) -> None:
    """Or each node would write to a folder of its own, and its work would be lost with it."""
    if marker and not Path(marker).exists():
        raise JobError(
            f"The output {Path(marker).parent} is not on a disk that every node has. "
            "Mount it at that path on all of them, or use an object store."
        )


def _perform(task: Task[Any, Any], shared: Any, marker: str | None) -> tuple[Failures, Any]:
    require_shared(marker)
    return perform(task, shared)


def as_tasks(
    cluster: Cluster, tasks: Iterator[Task[Any, Any]], shared: Any, demand: Demand, waiting: Waiting
) -> Generator[Ended, None, None]:
    """Tasks are drawn only as workers come free."""
    cpus = demand.cpus
    remote = ray.remote(max_retries=RETRIES, num_cpus=cpus, memory=cluster.worker_memory, num_returns=2)(_perform)
    stored = ray.put(shared)
    running: dict[ObjectRef[Any], tuple[Task[Any, Any], ObjectRef[Any]]] = {}
    try:
        while True:
            node_cpus = cluster.node_cpus
            most_cpus = max(node_cpus)
            # The surplus waits in Ray's queue, which is what makes a cluster grow.
            room = max(int(2 * sum(node_cpus) / cpus) + 2, cluster.full_size(demand.tasks))
            room = min(cluster.settings.workers or room, demand.at_once or room)
            for task in itertools.islice(tasks, max(0, room - len(running))):
                cpus_for_disk = min(task.scratch_bytes // _DISK_OF_A_CORE, most_cpus)
                sized = remote.options(num_cpus=cpus_for_disk) if cpus_for_disk > cpus else remote
                references: Any = sized.remote(task, stored, cluster.output_marker)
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
        references: Any = remote.remote(task, list(values), cluster.output_marker)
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


def _run_on(task: Task[Any, Any], values: list[ObjectRef[Any]], marker: str | None) -> tuple[Failures, Any]:
    """They come as one list, since Ray is not made for a task with many thousands of arguments."""
    require_shared(marker)
    return {}, task.run(ray.get(values))


def wait(references: list[ObjectRef[Any]]) -> list[ObjectRef[Any]]:
    """All that are finished, once one is or a few seconds have passed."""
    time.sleep(_PAUSE_FOR_A_TASK * len(references))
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
