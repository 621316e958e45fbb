"""How many pixels so many cores can give a GPU, and take from it. The GPU is a logical one, and the encoder nothing."""

import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.models.encoder import Encoder
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.series import Series
from prestomap.pipeline import api
from prestomap.pipeline.job.load import load_job
from prestomap.pipeline.job.schema import Compute, Job
from prestomap.pipeline.labels.region import grid_of
from prestomap.pipeline.methods.choice import methods_of
from prestomap.pipeline.operations.redo import RedoRequest
from prestomap.pipeline.operations.workflow import Workflow
from prestomap.pipeline.runtime import progress
from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.devices import Gpu
from prestomap.pipeline.runtime.embedded import embedded_ray
from prestomap.pipeline.runtime.run import Result, Run
from prestomap.pipeline.storage.output import Output

_WITHOUT_LIMITS = Gpu("logical", memory=2**50, pixels_per_second=1e12, device="cpu")


class _Nothing(Encoder):
    """As wide as Presto, so that the head has as much to do."""

    width = EncoderConfig().width

    def fingerprint(self) -> str:
        return "nothing"

    def embed(self, series: Series) -> NDArray[np.float32]:
        return np.zeros((len(series), self.width), np.float32)


def feeding_rates(job_file: Path, cores: int) -> dict[str, Any]:
    """For 1, 2, 4 and more cores. The tiles are timed, with the start of their workers."""
    job = load_job(job_file)
    job = job.model_copy(update={"model": job.model.model_copy(update={"encoder": _Nothing()})})
    shutil.rmtree(job.locate(job.output), ignore_errors=True)
    counts = [2**power for power in range(cores.bit_length())]
    with embedded_ray(cores, gpus=1):
        api.cube(job)
        rates = {count: _rate(job.model_copy(update={"compute": Compute(workers=count)})) for count in counts}
    return {"pixels_per_second": rates, "ratio": round(rates[counts[-1]] / rates[1], 2)}


def _rate(job: Job) -> int:
    output = Output(job.locate(job.output))
    grid = grid_of(job)
    tallies = {}
    token = progress.watcher.set(lambda tally, _: tallies.update({tally.stage: tally}))
    try:
        with closing(Cluster(job.compute)) as cluster:
            cluster.gpu = _WITHOUT_LIMITS
            run = Run(job, output, grid, cluster, Result(output.root))
            run.redo = RedoRequest("map", None).applied(run)
            Workflow(run, methods_of(job, grid, output), "never").map()
    finally:
        progress.watcher.reset(token)
    return round(grid.pixels / tallies["map"].seconds)
