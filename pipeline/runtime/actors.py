"""A pool of workers that load a model once, follow the size of the cluster, and outlive each other.

Ray Data's pool cannot say which task killed an actor, so that task could be neither named nor set aside.
"""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

import ray
from ray import ObjectRef

from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.runtime import devices, remote
from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.in_process import threads_restored
from prestomap.pipeline.runtime.remote import RETRIES, Waiting
from prestomap.pipeline.runtime.seats import Seat, cpu_seat, gpu_seat, seats_wanted
from prestomap.pipeline.runtime.supplier import Supplier
from prestomap.pipeline.runtime.task import Ended, Failures, Hardware, Load, Task, perform_with_model
from prestomap.stac.privacy import redact

_FEEDER_START_SECONDS = 60
_DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,
)


def through_actors(
    cluster: Cluster, load: Load, shared: Any, tasks: Iterator[Any], most: int, waiting: Waiting
) -> Generator[Ended, None, None]:
    """There are at `most` so many tasks. Workers that feed GPUs and workers on CPUs take them side by side."""
    first = next(tasks)
    on_cpu = cpu_seat(cluster, most, has_preparations=first.supply is not None)
    pool = _Pool(cluster, load, shared, on_cpu, gpu_seat(cluster), most)
    try:
        yield from pool.run(itertools.chain([first], tasks), waiting)
    finally:
        pool.close()


class _Host:
    def __init__(self, load: Load, shared: Any, hardware: Hardware) -> None:
        if hardware.gpu:
            devices.require_working(hardware.gpu)
        self._shared = shared
        self._model = load(shared, hardware)
        self._turn = threading.Lock()

    def ready(self) -> Failures:
        return {}

    def work(self, task: Task[Any, Any], marker: str | None, *supplied: Any) -> Failures:
        remote.require_shared(marker)
        perform_with_model(task, self._shared, supplied, self._model, self._turn)
        return {}


def _once(load: Load, shared: Any, hardware: Hardware, *work: Any) -> Failures:
    with threads_restored():
        return _Host(load, shared, hardware).work(*work)


@dataclass(eq=False)
class _Worker:
    """It `is_alone` with a task that may have killed another, so that no second task dies with it."""

    seat: Seat
    actor: Any = None
    is_ready: bool = False
    is_alone: bool = False
    tasks: int = 0
    asked_at: float = field(default_factory=monotonic)

    @property
    def is_overdue(self) -> bool:
        """Another job may hold its GPU, or its node may be gone."""
        return bool(self.seat.gpus) and not self.is_ready and monotonic() - self.asked_at > _FEEDER_START_SECONDS


@dataclass
class _Attempt:
    task: Task[Any, Any]
    deaths: int = 0


@dataclass
class _Call:
    """What is awaited: an attempt, or else an actor's start."""

    worker: _Worker
    attempt: _Attempt | None = None


class _Pool:
    def __init__(self, cluster: Cluster, load: Load, shared: Any, on_cpu: Seat, on_gpu: Seat | None, most: int) -> None:
        self._cluster = cluster
        self._on_cpu = on_cpu
        self._on_gpu = on_gpu
        self._most = most
        self._memory = cluster.worker_memory
        self._host: Any = ray.remote(_Host)
        self._once = ray.remote(num_cpus=on_cpu.cpus, memory=self._memory, max_retries=0)(_once)
        self._supplier = Supplier(cluster)
        self._load = ray.put(load)
        self._shared = ray.put(shared)
        self._workers: list[_Worker] = []
        self._queue: deque[_Attempt] = deque()
        self._calls: dict[ObjectRef[Any], _Call] = {}
        self._failed_starts: Counter[Seat] = Counter()

    def close(self) -> None:
        for worker in list(self._workers):
            self._drop(worker)
        remote.abandon([reference for reference, call in self._calls.items() if not call.worker.actor])

    def run(self, tasks: Iterator[Task[Any, Any]], waiting: Waiting) -> Iterator[Ended]:
        while True:
            wanted = self._wanted()
            slots = sum(seat.slots * count for seat, count in wanted.items())
            self._queue.extend(map(_Attempt, itertools.islice(tasks, max(0, slots - len(self._queue)))))
            if not self._queue and not any(call.attempt for call in self._calls.values()):
                return
            self._start_workers(wanted)
            self._deal()
            finished = remote.wait(list(self._calls))
            waiting(None if finished else self._cluster.shortage(self._on_cpu.cpus))
            for reference in finished:
                yield from self._collect(reference)

    def _wanted(self) -> dict[Seat, int]:
        """If no feeder starts, CPUs take their places."""
        feeders = [worker for worker in self._workers if worker.seat.gpus]
        are_all_overdue = bool(feeders) and all(feeder.is_overdue for feeder in feeders)
        return seats_wanted(self._cluster, self._on_cpu, None if are_all_overdue else self._on_gpu, self._most)

    def _start_workers(self, wanted: Mapping[Seat, int]) -> None:
        """One for each task that no worker is free for."""
        counts = Counter(worker.seat for worker in self._workers)
        unserved = len(self._queue) - sum(not (worker.tasks or worker.is_overdue) for worker in self._workers)
        for seat, count in wanted.items():
            for _ in range(min(count - counts[seat], unserved)):
                self._start(seat)
                unserved -= 1

    def _start(self, seat: Seat) -> None:
        worker = _Worker(seat, is_ready=not seat.is_actor)
        self._workers.append(worker)
        if seat.is_actor:
            host = self._host.options(
                num_cpus=seat.cpus, num_gpus=seat.gpus, memory=self._memory, max_concurrency=seat.slots
            )
            worker.actor = host.remote(self._load, self._shared, seat.hardware)
            self._calls[worker.actor.ready.remote()] = _Call(worker)

    def _deal(self) -> None:
        """A task to each idle worker, the GPUs' first, and then a second to each."""
        workers = sorted(self._workers, key=lambda worker: not worker.seat.gpus)
        for depth in range(2):
            for worker in workers:
                if not worker.is_ready or worker.is_alone or worker.tasks != depth or depth == worker.seat.slots:
                    continue
                if not self._queue or (depth and not self._may_wait_in_line(worker)):
                    return
                self._give(worker, self._queue.popleft())

    def _may_wait_in_line(self, worker: _Worker) -> bool:
        """The last tasks are left for whichever worker is free first."""
        return not self._queue[0].deaths and (bool(worker.seat.gpus) or len(self._queue) >= len(self._workers))

    def _give(self, worker: _Worker, attempt: _Attempt) -> None:
        worker.tasks += 1
        worker.is_alone = bool(attempt.deaths)
        supplied = self._supplier.parts(attempt.task, self._shared)
        work = [replace(attempt.task, supply=None), self._cluster.output_marker, *supplied]
        if worker.actor:
            reference = worker.actor.work.remote(*work)
        else:
            reference = self._once.remote(self._load, self._shared, worker.seat.hardware, *work)
        self._calls[reference] = _Call(worker, attempt)

    def _collect(self, reference: ObjectRef[Any]) -> Iterator[Ended]:
        call = self._calls.pop(reference)
        worker = call.worker
        attempt = call.attempt
        if attempt is None:
            self._note_start(worker, reference)
            return
        ended = remote.ended(attempt.task, reference)
        worker.tasks -= 1
        worker.is_alone = False
        has_died = isinstance(ended.error, _DEATHS)
        if has_died:
            self._drop(worker)
        if has_died and attempt.deaths < RETRIES:
            self._queue.append(_Attempt(attempt.task, attempt.deaths + 1))
        else:
            yield ended

    def _note_start(self, worker: _Worker, reference: ObjectRef[Any]) -> None:
        seat = worker.seat
        try:
            ray.get(reference)
        except _DEATHS as error:
            self._drop(worker)
            self._failed_starts[seat] += 1
            if self._failed_starts[seat] > RETRIES * (2 + sum(other.seat == seat for other in self._workers)):
                self._give_up(seat, redact(error).strip().splitlines()[-1])
        else:
            worker.is_ready = True
            self._failed_starts[seat] = 0

    def _give_up(self, seat: Seat, cause: str) -> None:
        """Feeders that have started work on."""
        if not seat.gpus:
            raise UnfinishedError(f"No worker could load the model ({cause}). Run the job again.") from None
        devices.give_up_gpus(self._cluster.settings, RuntimeError(cause))
        self._on_gpu = None

    def _drop(self, worker: _Worker) -> None:
        if worker.actor:
            ray.kill(worker.actor)
        if worker in self._workers:
            self._workers.remove(worker)
