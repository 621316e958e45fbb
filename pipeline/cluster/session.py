"""Ray: starting or joining a cluster, and running work on it. No other module imports Ray."""

import itertools
import logging
import os
import secrets
import site
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.schema import Compute

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

# How often work is begun again after the process that had it died.
RETRIES = 3
_MOST_THREADS = 8
# Made once, as Ray remembers the first token that a process uses.
_TOKEN = secrets.token_hex(32)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def _ray() -> Any:
    # Under `uv run`, Ray would otherwise ship the current folder and rebuild the environment for every worker.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    return ray


@contextmanager
def embedded_ray(cpus: int | None = None) -> Iterator[None]:
    """A Ray for this machine alone: it listens on loopback, wants a token, and calls nobody.

    Stages start one when they need it. Wrap several in this to start it only once.
    """
    ray = _ray()
    from ray._private import ray_constants

    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": _TOKEN}
    user_home, reachable = str(Path.home()), ray_constants.ENABLE_RAY_CLUSTER
    with tempfile.TemporaryDirectory(prefix="prestomap-") as home, _environment(**settings):
        # Without this file in its home, the head asks metadata addresses which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        ray_constants.ENABLE_RAY_CLUSTER = False  # Read from the environment on import, which may be long past.
        try:
            with _environment(HOME=home, PYTHONUSERBASE=site.getuserbase()):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    include_dashboard=False,
                    log_to_driver=False,
                    configure_logging=False,
                    runtime_env={"env_vars": {"HOME": user_home}},
                )
            yield
        finally:
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER = reachable


@dataclass(frozen=True)
class Hardware:
    """What one actor has."""

    threads: int
    gpu: bool


class Worker(Protocol):
    def __call__(self, item: Any, /) -> Any: ...


class _Host:
    """The actor round a worker, which is made once and then given item after item."""

    def __init__(self, make: Callable[..., Worker], hardware: Hardware, *arguments: Any) -> None:
        self.worker = make(hardware, *arguments)

    def work(self, item: Any) -> Any:
        return self.worker(item)


class Cluster:
    """Joins or starts Ray when there is first work for it, so a job with nothing to do starts none."""

    def __init__(self, settings: Compute, log_file: Path) -> None:
        self.settings, self.log_file = settings, log_file
        self._exit = ExitStack()
        self._connected = False

    def close(self) -> None:
        self._exit.close()

    @property
    def ray(self) -> Any:
        ray = _ray()
        if not self._connected:
            self._exit.enter_context(_logging_to(self.log_file))
            if not ray.is_initialized():
                self._connect(ray)
            self._connected = True
            folder = ray._private.worker.global_worker.node
            logging.getLogger("ray").info("Ray's processes log to %s", folder and folder.get_logs_dir_path())
        return ray

    def _connect(self, ray: Any) -> None:
        if not (address := self.settings.address or os.environ.get("RAY_ADDRESS")) or address == "local":
            self._exit.enter_context(embedded_ray())
            return
        try:
            ray.init(address=address, log_to_driver=False, configure_logging=False)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise JobError(
                f"Cannot join the Ray cluster at {address} ({error}). Mend `compute.address`, or remove it."
            ) from None
        self._exit.callback(ray.shutdown)

    def share(self, value: Any) -> Any:
        """Store a large argument once. Pass the result in its place to `tasks`, `gather` or `actors`."""
        return self.ray.put(value)

    def tasks(
        self, function: Callable[..., Result], items: Iterable[Item], *arguments: Any
    ) -> Iterator[tuple[Item, Result | BaseException]]:
        """`function(item, *arguments)` for each item, as they finish. Items are drawn only as workers come free."""
        for item, reference in self._finished(function, items, arguments):
            yield item, self._outcome(reference)

    def gather(
        self,
        function: Callable[..., Any],
        items: Iterable[Item],
        *arguments: Any,
        then: Iterable[Callable[..., Result]],
        done: Callable[[Item], None],
    ) -> list[Result | BaseException]:
        """Like `tasks`, but each of `then` is run on all the results, which never pass through the driver."""
        references = []
        for item, reference in self._finished(function, items, arguments):
            references.append(reference)
            done(item)
        remote = self.ray.remote(max_retries=RETRIES)(_call)
        return [self._outcome(result) for result in [remote.remote(step, *references) for step in then]]

    def _finished(
        self, function: Callable[..., Any], items: Iterable[Item], arguments: tuple[Any, ...]
    ) -> Iterator[tuple[Item, Any]]:
        items = iter(items)
        if not (first := list(itertools.islice(items, 1))):
            return
        ray, items = self.ray, itertools.chain(first, items)
        remote = ray.remote(max_retries=RETRIES)(function)
        running: dict[Any, Item] = {}
        try:
            while True:
                room = self.settings.workers or 2 * max(1, int(ray.cluster_resources().get("CPU", 1)))
                for item in itertools.islice(items, max(0, room - len(running))):
                    running[remote.remote(item, *arguments)] = item
                if not running:
                    return
                for reference in ray.wait(list(running), fetch_local=False)[0]:
                    yield running.pop(reference), reference
        finally:
            for reference in running:
                ray.cancel(reference, force=True)
            if running:  # Nothing may still be writing once the output's lock is given up.
                ray.wait(list(running), num_returns=len(running), timeout=30, fetch_local=False)

    def actors(
        self, make: Callable[..., Worker], items: Iterable[Item], *arguments: Any, most: int
    ) -> Iterator[tuple[Item, Any]]:
        """Each item through one of a pool of `make(hardware, *arguments)`, with its result or exception.

        An actor gets work only once it runs, and a dead one's item goes to another. `ray.util.ActorPool` would leave
        that item waiting for a replacement that a shrunken cluster has no room for.
        """
        items = iter(items)
        queue = deque((item, 0) for item in itertools.islice(items, 1))
        if not queue:
            return
        ray = self.ray
        hardware = self._hardware(most)
        host = ray.remote(num_cpus=hardware.threads, num_gpus=int(hardware.gpu))(_Host)
        busy: dict[Any, tuple[Any, tuple[Item, int] | None]] = {}
        idle: list[Any] = []
        failed_starts = 0
        try:
            while queue or any(work for _, work in busy.values()):
                while queue and idle:
                    actor, work = idle.pop(), queue.popleft()
                    busy[actor.work.remote(work[0])] = actor, work
                    queue.extend((item, 0) for item in itertools.islice(items, 1))
                while queue and len(busy) < min(most, self._capacity(hardware)):
                    actor = host.remote(make, hardware, *arguments)
                    busy[actor.__ray_ready__.remote()] = actor, None
                for reference in ray.wait(list(busy), timeout=5)[0]:
                    actor, held = busy.pop(reference)
                    outcome = self._outcome(reference)
                    if not (
                        died := isinstance(outcome, ray.exceptions.RayActorError | ray.exceptions.OutOfMemoryError)
                    ):
                        idle.append(actor)
                    if held is None:
                        failed_starts = failed_starts + 1 if died else 0
                        if failed_starts > RETRIES + self._capacity(hardware):
                            raise outcome
                    elif died and held[1] < RETRIES:
                        queue.append((held[0], held[1] + 1))
                    else:
                        yield held[0], outcome
        finally:
            for actor in (*idle, *(actor for actor, _ in busy.values())):
                ray.kill(actor)

    def _hardware(self, most: int) -> Hardware:
        """A GPU each if there are any. Otherwise one core each, which is cheapest, unless cores would stand idle."""
        nodes = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        if any(node.get("GPU") for node in nodes):
            return Hardware(threads=1, gpu=True)
        cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
        return Hardware(
            threads=max(1, min(min(sum(cpus), self.settings.workers or sum(cpus)) // most, *cpus, _MOST_THREADS)),
            gpu=False,
        )

    def _capacity(self, hardware: Hardware) -> int:
        resources = self.ray.cluster_resources()
        fit = int(resources.get("GPU", 0) if hardware.gpu else resources.get("CPU", 0) // hardware.threads)
        return max(1, min(fit, self.settings.workers or fit))

    def _outcome(self, reference: Any) -> Any:
        """A task's result, or the exception that ended it, whose traceback goes to the log."""
        ray = self.ray
        try:
            return ray.get(reference)
        except ray.exceptions.RayError as error:
            logging.getLogger("ray").error("%s", error)
            while isinstance(error, ray.exceptions.RayTaskError):
                error = error.cause
            return error


def _call(function: Callable[..., Result], *arguments: Any) -> Result:
    return function(*arguments)


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    logger, handler = logging.getLogger("ray"), logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    before, logger.handlers = logger.handlers, [handler]
    try:
        yield
    finally:
        logger.handlers = before
        handler.close()
