"""The kinds of worker that a model is run on, and how many of each a cluster should have."""

from dataclasses import dataclass

from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.task import MOST_THREADS, Hardware


@dataclass(frozen=True)
class Seat:
    """What one worker has, and what it reserves. One that `is_actor` keeps its model; any other is a task for each."""

    hardware: Hardware
    cpus: int
    gpus: float
    is_actor: bool

    @property
    def slots(self) -> int:
        """In an actor, one task reads or writes while another computes."""
        return 2 if self.is_actor else 1


def cpu_seat(cluster: Cluster, tasks: int, has_preparations: bool) -> Seat:
    """One core each is cheapest, unless cores would stand idle.

    Plain tasks do as well if no actor would get a second task. And actors would leave no core for preparations.
    """
    cpus = sum(cluster.node_cpus)
    cpus = min(cpus, cluster.settings.workers or cpus)
    threads = max(1, min(cpus // tasks, *cluster.node_cpus, MOST_THREADS))
    return Seat(Hardware(threads), cpus=threads, gpus=0, is_actor=tasks > cpus and not has_preparations)


def gpu_seat(cluster: Cluster) -> Seat | None:
    """Several feeders share a GPU, and each does all the rest of its own tiles' work.

    They reserve no core, since workers on CPUs can have taken all of a new node's before they ask.
    """
    gpu = cluster.gpu
    if gpu is None:
        return None
    share = (1000 // gpu.feeders(cluster.cores_per_gpu)) / 1000  # Ray rounds, and all the shares must fit.
    return Seat(Hardware(1, gpu), cpus=0, gpus=share, is_actor=True)


def seats_wanted(cluster: Cluster, on_cpu: Seat, on_gpu: Seat | None, most: int) -> dict[Seat, int]:
    """As many as fit, the GPUs' first. On a cluster there are more, whose wait for room is what makes it grow."""
    full_size = cluster.full_size(most)
    most = min(most, cluster.settings.workers or most)
    wanted = {}
    feeders = 0
    if on_gpu:
        feeders = min(most, cluster.room(0, on_gpu.gpus))
        may_grow = bool(cluster.settings.gpu) and not cluster.is_embedded
        wanted[on_gpu] = min(most, max(feeders + _surplus(feeders), full_size)) if may_grow else feeders
    fit = max(0, int(cluster.total("CPU") - feeders) // on_cpu.cpus)
    if not on_cpu.is_actor:  # The next tasks' preparations begin while these wait.
        fit = max(2 * fit + 2, full_size)
    elif not cluster.is_embedded:
        fit = max(fit + _surplus(fit), full_size)
    return wanted | {on_cpu: min(most - feeders, fit)}


def _surplus(fit: int) -> int:
    return max(2, fit // 2)
