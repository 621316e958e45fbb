"""Starting or joining a cluster, and what it has."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.schema import Compute
from prestomap.pipeline.runtime import embedded

if TYPE_CHECKING:
    from ray.util.metrics import Counter

_WORKER_BYTES = 2**30


class Cluster:
    """Joins or starts Ray when there is first work for it, so a job with nothing to do starts none."""

    def __init__(self, settings: Compute, log_file: Path = Path(os.devnull)) -> None:
        self.settings = settings
        self._log_file = log_file
        self._exit = ExitStack()
        self._is_connected = False
        self._units: Counter | None = None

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

        self._exit.enter_context(_logging_to(self._log_file))
        if not ray.is_initialized():
            self._start_or_join()
        if self.settings.gpu and embedded.is_running() and not ray.cluster_resources().get("GPU"):
            raise JobError("`compute.gpu` is true, and this machine has no GPU. Remove the key.")
        self._is_connected = True

    def _start_or_join(self) -> None:
        import ray

        address = self.settings.address or os.environ.get("RAY_ADDRESS")
        if not address or address == "local":
            self._exit.enter_context(embedded.embedded_ray())
            return
        try:
            ray.init(address=address, log_to_driver=False, configure_logging=False)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise JobError(
                f"Cannot join the Ray cluster at {address} ({error}). Mend `compute.address`, or remove it."
            ) from None
        self._exit.callback(ray.shutdown)

    def _nodes(self) -> list[dict[str, float]]:
        self.connect()
        import ray

        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return [node["Resources"] for node in nodes if node["Alive"]]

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
    def gpu(self) -> bool:
        """Whether models are to run on GPUs: as the job says, or else if the cluster has any now."""
        return bool(self.total("GPU")) if self.settings.gpu is None else self.settings.gpu

    @property
    def is_embedded(self) -> bool:
        self.connect()
        return embedded.is_running()

    def shortage(self, cpus: float, gpus: float = 0, workers: int = 1) -> str | None:
        """What is lacking, if the nodes that there are cannot hold so many workers of this size."""
        needs = {resource: amount for resource, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
        room = sum(min(node.get(resource, 0) // amount for resource, amount in needs.items()) for node in self._nodes())
        if room >= workers:
            return None
        wanted = " and ".join(f"{amount * workers:g} {resource}" for resource, amount in needs.items())
        return f"{wanted}; the cluster has {self.total('CPU'):g} CPU and {self.total('GPU'):g} GPU"

    def count(self, stage: str, outcome: str, units: int) -> None:
        """Add to the cluster's metrics, if Ray is in use."""
        if self._is_connected and units:
            from ray.util.metrics import Counter

            self._units = self._units or Counter("prestomap_units", "Units of work that ended.", ("stage", "outcome"))
            self._units.inc(units, {"stage": stage, "outcome": outcome})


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
