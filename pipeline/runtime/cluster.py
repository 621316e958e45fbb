"""Starting or joining a cluster, and what it has."""

import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.schema import Compute
from prestomap.pipeline.runtime import devices, embedded
from prestomap.pipeline.runtime.task import MOST_WORKERS

if TYPE_CHECKING:
    from ray.util.metrics import Counter

log = logging.getLogger(__name__)

_WORKER_BYTES = 2**30
# For fewer, a node would not be worth the minutes that it takes to start.
_TASKS_FOR_A_WORKER = 16
_PROBE_SECONDS = 60
_SECONDS_BETWEEN_COUNTS = 1


class Cluster:
    """Joins or starts Ray when there is first work for it, so a job with nothing to do starts none.

    `output_marker` is a file of an output on a disk, which every worker must be able to see.
    """

    def __init__(self, settings: Compute, log_file: Path = Path(os.devnull)) -> None:
        self.settings = settings
        self.output_marker: str | None = None
        self._log_file = log_file
        self._exit = ExitStack()
        self._is_connected = False
        self._units: Counter | None = None
        self._resources: list[dict[str, float]] = []
        self._counted_at = -math.inf

    def close(self) -> None:
        self._exit.close()

    @property
    def is_at_hand(self) -> bool:
        """Whether the job asks for Ray, or one is running already."""
        settings = self.settings
        is_running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        return bool(settings.address or os.environ.get("RAY_ADDRESS") or settings.gpu or is_running)

    def connect(self) -> None:
        if self._is_connected:
            return
        embedded.prepare_import()
        import ray

        if not ray.is_initialized():
            self._start_or_join()
        self._exit.enter_context(_logging_to(self._log_file))  # Not before: Ray's start removes every handler.
        if self.settings.gpu and embedded.is_running() and not ray.cluster_resources().get("GPU"):
            raise JobError("`compute.gpu` is true, and this machine has no GPU. Remove the key.")
        self._is_connected = True

    def _start_or_join(self) -> None:
        import ray

        address = self.settings.address or os.environ.get("RAY_ADDRESS")
        if not address or address == "local":
            self._exit.enter_context(embedded.embedded_ray())
            return
        embedded.forget_token()
        try:
            ray.init(address=address, log_to_driver=False, configure_logging=False)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise JobError(
                f"Cannot join the Ray cluster at {address} ({error}). Mend `compute.address`, or remove it."
            ) from None
        self._exit.callback(ray.shutdown)

    def _nodes(self) -> list[dict[str, float]]:
        """Each one's resources. Ray's head is asked at most once a second."""
        self.connect()
        import ray

        if monotonic() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            nodes = ray.nodes()  # type: ignore[no-untyped-call]
            self._resources = [node["Resources"] for node in nodes if node["Alive"]]
            self._counted_at = monotonic()
        return self._resources

    def total(self, resource: str) -> float:
        """Of CPU or GPU, as it is now."""
        return sum(node.get(resource, 0) for node in self._nodes())

    @property
    def node_cpus(self) -> list[int]:
        return [int(node["CPU"]) for node in self._nodes() if node.get("CPU", 0) >= 1] or [1]

    @property
    def worker_memory(self) -> int:
        """The bytes to ask for, so that no node takes more workers than it can hold. Some node can always hold one."""
        largest = max((node.get("memory", 0) for node in self._nodes() if node.get("CPU")), default=_WORKER_BYTES)
        return int(min(_WORKER_BYTES, largest))

    @property
    def cores_per_gpu(self) -> int:
        """On the node that has the fewest."""
        return int(min((node.get("CPU", 0) / node["GPU"] for node in self._nodes() if node.get("GPU")), default=1))

    @cached_property
    def gpu(self) -> devices.Gpu | None:
        """The kind that models are to run on. It is decided once for a command."""
        self.connect()
        return devices.choose_gpu(self.settings, lambda: bool(self.total("GPU")), self._probed_gpu)

    @cached_property
    def gpu_of_driver(self) -> devices.Gpu | None:
        """For a small job, which starts no Ray."""
        return devices.gpu_of_this_process(self.settings)

    def _probed_gpu(self) -> devices.Gpu:
        """A job that asks for GPUs waits for one. Any other goes on without, if other jobs hold them all."""
        import ray

        shortage = self.shortage(0, 1)
        if shortage:
            log.warning("The job is waiting for %s.", shortage)
        probing = ray.remote(num_cpus=0, num_gpus=1)(devices.probe).remote()
        try:
            return ray.get(probing, timeout=None if self.settings.gpu else _PROBE_SECONDS)
        except ray.exceptions.GetTimeoutError:
            ray.cancel(probing, force=True)
            raise TimeoutError(f"none was free for {_PROBE_SECONDS} s") from None
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None

    @property
    def is_embedded(self) -> bool:
        self.connect()
        return embedded.is_running()

    def full_size(self, tasks: int) -> int:
        """The workers that a step asks a cluster for at once, whatever it has now. An embedded Ray cannot grow.

        It asks by leaving work in Ray's queue. A request to the autoscaler itself would outlive a killed driver.
        """
        if self.is_embedded:
            return 0
        return min(tasks, self.settings.workers or min(tasks // _TASKS_FOR_A_WORKER, MOST_WORKERS))

    def room(self, cpus: float, gpus: float = 0) -> int:
        """How many workers of this size the nodes can hold."""
        needs = _needs(cpus, gpus)
        return sum(min(int(node.get(name, 0) / amount) for name, amount in needs.items()) for node in self._nodes())

    def shortage(self, cpus: float, gpus: float = 0, workers: int = 1) -> str | None:
        """What is lacking, if the nodes that there are cannot hold so many workers of this size."""
        if self.room(cpus, gpus) >= workers:
            return None
        needs = _needs(cpus, gpus)
        wanted = " and ".join(f"{amount * workers:g} {resource}" for resource, amount in needs.items())
        return f"{wanted}; the cluster has {self.total('CPU'):g} CPU and {self.total('GPU'):g} GPU"

    def count(self, stage: str, outcome: str, units: int) -> None:
        """Add to the cluster's metrics, if Ray is in use."""
        if self._is_connected and units:
            from ray.util.metrics import Counter

            self._units = self._units or Counter("prestomap_units", "Units of work that ended.", ("stage", "outcome"))
            self._units.inc(units, {"stage": stage, "outcome": outcome})


def _needs(cpus: float, gpus: float) -> dict[str, float]:
    return {resource: amount for resource, amount in (("CPU", cpus), ("GPU", gpus)) if amount}


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    logger = logging.getLogger("ray")
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    before = logger.handlers
    logger.handlers = [handler]
    try:
        yield
    finally:
        logger.handlers = before
        handler.close()
