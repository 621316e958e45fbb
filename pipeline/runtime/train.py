"""Ray Train's worker groups."""

import logging
import os
import sys
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from prestomap.pipeline.errors import BAD_INPUT, JobError, UnfinishedError
from prestomap.pipeline.grid import divide_up
from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Work, gpu_for_fitting, is_in_process
from prestomap.pipeline.runtime.task import MOST_THREADS
from prestomap.pipeline.storage.output import Output
from prestomap.stac.privacy import redact

log = logging.getLogger(__name__)

_RESTARTS = 5


@dataclass(frozen=True)
class WorkerContext:
    """A worker's place in its group."""

    rank: int = 0
    size: int = 1
    device: str = "cpu"


def on_workers(run: Run, work: Callable[[WorkerContext], None], workers: int | None, scratch: Output) -> None:
    """Run `work` on every worker of a group, with torch.distributed set up. If one dies, all start again.

    By default there is one, or one for each of this machine's GPUs. A cluster's present size says nothing of what it
    can have. A small job's only worker, on a CPU, is this process.
    """
    if workers in (None, 1) and is_in_process(run, Work.SERIES) and not gpu_for_fitting(run):
        work(WorkerContext())
    else:
        _on_ray_train(run.cluster, work, workers, scratch)


def _on_ray_train(
    cluster: Cluster, work: Callable[[WorkerContext], None], workers: int | None, scratch: Output
) -> None:
    cpus = cluster.node_cpus
    gpu = cluster.gpu is not None
    from pyarrow.fs import FSSpecHandler, PyFileSystem
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.backend import Backend
    from ray.train.torch import TorchConfig, TorchTrainer

    room = int(cluster.total("GPU" if gpu else "CPU"))
    workers = workers or (room if gpu and cluster.is_embedded else 1)
    if cluster.is_embedded and workers > room:
        raise JobError(f"`workers` is {workers}, and this machine has {room} {'GPUs' if gpu else 'CPUs'}. Lower it.")
    threads = 1 if gpu else max(1, min(min(cpus) // divide_up(workers, len(cpus)), MOST_THREADS))
    shortage = cluster.shortage(threads, int(gpu), workers)
    if shortage:
        log.warning("Training is waiting for %s.", shortage)

    @dataclass
    class Unconnected(TorchConfig):
        """torch's own rendezvous listens on every interface. On one machine the workers meet in a file instead."""

        @property
        def backend_cls(self) -> Any:
            return Backend

    files: Any = None if scratch.is_local else PyFileSystem(FSSpecHandler(scratch.fs))
    with tempfile.TemporaryDirectory(prefix="prestomap-") as folder:
        trainer = TorchTrainer(
            partial(_start, work, threads, gpu, folder if cluster.is_embedded else None),
            torch_config=Unconnected() if cluster.is_embedded else TorchConfig(),
            scaling_config=ScalingConfig(num_workers=workers, use_gpu=gpu, resources_per_worker={"CPU": threads}),
            run_config=RunConfig(  # type: ignore[call-arg]  # Its hints are those of Train V1.
                name=uuid.uuid4().hex,
                storage_path=scratch.path(),
                storage_filesystem=files,
                failure_config=FailureConfig(max_failures=_RESTARTS),
                # Threads that spin while they wait make training tens of times slower on a busy machine.
                worker_runtime_env={"env_vars": {"OMP_WAIT_POLICY": "PASSIVE"}},
            ),
        )
        try:
            trainer.fit()
        except SystemExit:  # What Ray Train makes of Ctrl-C.
            raise KeyboardInterrupt from None
        except BAD_INPUT:
            raise
        except Exception as error:
            cause = redact(error).strip().splitlines()[-1]
            raise UnfinishedError(
                f"Training failed ({cause}). Run the job again to resume from its checkpoint."
            ) from None
        finally:
            scratch.remove_folder("")


def _start(work: Callable[[WorkerContext], None], threads: int, gpu: bool, meeting_place: str | None) -> None:
    import ray.train.collective
    import ray.train.torch
    import torch

    context = ray.train.get_context()
    device = ray.train.torch.get_device() if gpu else torch.device("cpu")
    worker = WorkerContext(context.get_world_rank(), context.get_world_size(), str(device))
    torch.set_num_threads(threads)
    if meeting_place and worker.size > 1:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = "lo" if sys.platform == "linux" else "lo0"
        name = ray.train.collective.broadcast_from_rank_zero(uuid.uuid4().hex)
        backend = "nccl" if device.type == "cuda" else "gloo"
        torch.distributed.init_process_group(
            backend, Path(meeting_place, name).as_uri(), rank=worker.rank, world_size=worker.size
        )
    work(worker)
