"""A pool of actors that load a model once, follow the size of the cluster, and outlive each other.

Ray Data's pool cannot say which task killed an actor, so that task could be neither named nor set aside.
"""

import itertools
import threading
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray import ObjectRef

from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.runtime import remote
from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.in_process import threads_restored
from prestomap.pipeline.runtime.remote import RETRIES, Waiting
from prestomap.pipeline.runtime.task import Ended, Failures, Hardware, Load, ModelTask
from prestomap.stac.privacy import redact

_MOST_THREADS = 8
# One task reads or writes while another computes. A GPU needs many readers to keep it busy.
_TASKS_PER_CPU_ACTOR = 2
_TASKS_PER_GPU_ACTOR = 16
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.ObjectLostError)


def through_actors(
    cluster: Cluster, load: Load, shared: Any, tasks: Iterator[Any], most: int, waiting: Waiting
) -> Generator[Ended, None, None]:
    """On a CPU an actor reads in a second thread. For a GPU, tasks on any node read. There are at `most` so many."""
    hardware = _hardware(cluster, most)
    first = next(tasks)
    tasks = itertools.chain([first], tasks)
    # Plain tasks do as well if no actor would get a second task. And actors would leave no core for preparations.
    if not hardware.gpu and (most <= _usable_cpus(cluster) or first.supply):
        yield from remote.as_tasks(cluster, _once, tasks, [load, hardware, shared], hardware.threads, waiting)
        return
    pool = _Pool(cluster, hardware, load, shared, most)
    try:
        yield from pool.run(tasks, waiting)
    finally:
        pool.close()


def _usable_cpus(cluster: Cluster) -> int:
    cpus = sum(cluster.node_cpus)
    return min(cpus, cluster.settings.workers or cpus)


def _hardware(cluster: Cluster, tasks: int) -> Hardware:
    """One core each is cheapest, unless cores would stand idle."""
    if cluster.gpu:
        return Hardware(1, gpu=True)
    return Hardware(max(1, min(_usable_cpus(cluster) // tasks, *cluster.node_cpus, _MOST_THREADS)), gpu=False)


class _Host:
    def __init__(self, load: Load, shared: Any, hardware: Hardware) -> None:
        self._shared = shared
        self._model = load(shared, hardware)
        self._turn = threading.Lock()

    def ready(self) -> Failures:
        return {}

    def work(self, task: ModelTask, *already_read: Any) -> Failures:
        inputs = already_read[0] if already_read else task.read(self._shared, [])
        with self._turn:
            outputs = task.compute(self._model, inputs)
        task.write(self._shared, outputs)
        return task.failures()


def _read(task: ModelTask, shared: Any, *supplied: Any) -> Any:
    return task.read(shared, supplied)


def _once(task: ModelTask, load: Load, hardware: Hardware, shared: Any, *supplied: Any) -> tuple[Failures, None]:
    with threads_restored():
        return _Host(load, shared, hardware).work(task, task.read(shared, supplied)), None


@dataclass(eq=False)
class _Actor:
    """It `is_alone` with a task that may have killed another, so that no second task dies with it."""

    handle: Any
    is_ready: bool = False
    is_alone: bool = False
    tasks: int = 0


@dataclass
class _Attempt:
    task: ModelTask
    deaths: int = 0


@dataclass
class _Call:
    """What is awaited: an actor's start, or an attempt that `is_reading` or with the actor."""

    actor: _Actor
    attempt: _Attempt | None = None
    is_reading: bool = False


class _Pool:
    def __init__(self, cluster: Cluster, hardware: Hardware, load: Load, shared: Any, most: int) -> None:
        self._cluster = cluster
        self._hardware = hardware
        self._most = min(most, cluster.settings.workers or most)
        self._slots = _TASKS_PER_GPU_ACTOR if hardware.gpu else _TASKS_PER_CPU_ACTOR
        # A GPU's actor holds no CPU, or on a small node it could leave none for its readers.
        self._cpus = 0 if hardware.gpu else hardware.threads
        self._gpus = int(hardware.gpu)
        self._host: Any = ray.remote(num_cpus=self._cpus, num_gpus=self._gpus, memory=cluster.worker_memory)(_Host)
        self._reader = ray.remote(max_retries=RETRIES)(_read)
        self._supplier = remote.Supplier(cluster)
        self._load = ray.put(load)
        self._shared = ray.put(shared)
        self._actors: list[_Actor] = []
        self._queue: deque[_Attempt] = deque()
        self._calls: dict[ObjectRef[Any], _Call] = {}
        self._failed_starts = 0

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor.handle)

    def run(self, tasks: Iterator[ModelTask], waiting: Waiting) -> Iterator[Ended]:
        while True:
            wanted = self._actors_wanted()
            room = max(0, self._slots * wanted - len(self._queue))
            self._queue.extend(map(_Attempt, itertools.islice(tasks, room)))
            if not self._queue and not any(call.attempt for call in self._calls.values()):
                return
            self._deal()
            self._start_actors(wanted)
            finished = remote.wait(list(self._calls))
            waiting(None if finished else self._cluster.shortage(self._cpus, self._gpus))
            for reference in finished:
                yield from self._collect(reference)

    def _actors_wanted(self) -> int:
        """As many as fit; on a cluster a few more, whose wait for room is what makes it grow."""
        fit = int(self._cluster.total("GPU") if self._hardware.gpu else self._cluster.total("CPU") // self._cpus)
        surplus = 0 if self._cluster.is_embedded else max(2, fit // 2)
        return max(1, min(self._most, fit + surplus))

    def _start_actors(self, wanted: int) -> None:
        ready = sum(actor.is_ready for actor in self._actors)
        while len(self._actors) < min(wanted, ready + len(self._queue)):
            actor = _Actor(self._host.options(max_concurrency=2).remote(self._load, self._shared, self._hardware))
            self._actors.append(actor)
            self._calls[actor.handle.ready.remote()] = _Call(actor)

    def _deal(self) -> None:
        """A task to each idle actor, then a second to each, and so on."""
        for depth in range(self._slots):
            for actor in self._actors:
                if not actor.is_ready or actor.is_alone or actor.tasks != depth:
                    continue
                if not self._queue or (depth and not self._may_wait_in_line()):
                    return
                self._give(actor, self._queue.popleft())

    def _may_wait_in_line(self) -> bool:
        """The last tasks are left for whichever actor is free first."""
        return not self._queue[0].deaths and (self._hardware.gpu or len(self._queue) >= len(self._actors))

    def _give(self, actor: _Actor, attempt: _Attempt) -> None:
        actor.tasks += 1
        actor.is_alone = bool(attempt.deaths)
        if self._hardware.gpu:
            supplied = self._supplier.parts(attempt.task, self._shared)
            reading = self._reader.remote(remote.without_supply(attempt.task), self._shared, *supplied)
            self._calls[reading] = _Call(actor, attempt, is_reading=True)
        else:
            self._calls[actor.handle.work.remote(attempt.task)] = _Call(actor, attempt)

    def _collect(self, reference: ObjectRef[Any]) -> Iterator[Ended]:
        call = self._calls.pop(reference)
        actor = call.actor
        attempt = call.attempt
        if attempt is None:
            self._note_start(actor, reference)
            return
        if call.is_reading:
            self._calls[actor.handle.work.remote(remote.without_supply(attempt.task), reference)] = _Call(
                actor, attempt
            )
            return
        ended = remote.ended(attempt.task, reference)
        actor.tasks -= 1
        actor.is_alone = False
        has_died = isinstance(ended.error, _DEATHS)
        if has_died:
            self._drop(actor)
        if has_died and attempt.deaths < RETRIES:
            self._queue.append(_Attempt(attempt.task, attempt.deaths + 1))
        else:
            yield ended

    def _note_start(self, actor: _Actor, reference: ObjectRef[Any]) -> None:
        try:
            ray.get(reference)
        except _DEATHS as error:
            self._drop(actor)
            self._failed_starts += 1
            if self._failed_starts > RETRIES * (2 + len(self._actors)):
                cause = redact(error).strip().splitlines()[-1]
                raise UnfinishedError(f"No worker could load the model ({cause}). Run the job again.") from None
        else:
            actor.is_ready = True
            self._failed_starts = 0

    def _drop(self, actor: _Actor) -> None:
        ray.kill(actor.handle)
        if actor in self._actors:
            self._actors.remove(actor)
