"""How fast pre-training samples come off a disk, and out of an object store."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from prestomap.models.series import Series
from prestomap.pipeline.benchmarks.speed.scene import seconds
from prestomap.pipeline.benchmarks.speed.server import Server, served
from prestomap.pipeline.job.training import Pretrain
from prestomap.pipeline.runtime.train import WorkerContext
from prestomap.pipeline.runtime.variables import variables
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.training import shards
from prestomap.pipeline.training.pools import PoolKey, Pools

_SITES = 360
_PIXELS_IN_A_SITE = 2500
_MONTHS = 24
_DELAY = 0.02
_SHARDS = [(f"{site}.parquet", _PIXELS_IN_A_SITE) for site in range(_SITES)]


def loader_rates(year: Series) -> dict[str, Any]:
    """Samples of 24 months a second that one worker reads, decompresses and shuffles. S3 needs its client."""
    samples = _SITES * _PIXELS_IN_A_SITE
    with tempfile.TemporaryDirectory(prefix="prestomap-") as scratch:
        folder = Output(scratch).below("bucket")
        folder.write("site", shards.to_parquet(_two_years(year)))
        for name, _ in _SHARDS:
            folder.duplicate("site", name)
        local = seconds(partial(_read_epoch, Pools(folder, _MONTHS, _SHARDS), 0), repeats=2)
        if not find_spec("s3fs"):
            return {"samples_per_second": {"local": round(samples / local)}}
        with _as_s3(Path(scratch)) as server:
            pools = Pools(Output("s3://bucket"), _MONTHS, _SHARDS)
            epochs = [seconds(partial(_read_epoch, pools, epoch)) for epoch in range(Pretrain().epochs)]
            bytes_of_one = server.counts[1]
            for rank in range(4):
                _read_epoch(Pools(pools.folder, _MONTHS, _SHARDS), 0, WorkerContext(rank, size=4))
            bytes_of_four = server.counts[1] - bytes_of_one
    times = {"local": local, "S3, first epoch": epochs[0], f"S3, {len(epochs)} epochs": float(np.mean(epochs))}
    return {
        "samples_per_second": {name: round(samples / duration) for name, duration in times.items()},
        "ratio": round(local / float(np.mean(epochs)), 2),
        "bytes_fetched": {"1 worker": bytes_of_one, "4 workers": bytes_of_four},
    }


def _read_epoch(pools: Pools, epoch: int, worker: WorkerContext = WorkerContext()) -> None:  # noqa: B008
    for number in range(len(pools.sizes(epoch))):
        pools.load(PoolKey(epoch, number), worker)


@contextmanager
def _as_s3(folder: Path) -> Iterator[Server]:
    """A plain server will do for S3's GET. The keys are made up, so that the user's own are not sent to it."""
    keys = {"AWS_ACCESS_KEY_ID": "bench", "AWS_SECRET_ACCESS_KEY": "bench", "AWS_SESSION_TOKEN": None}
    forget_clients = Output("s3://bucket").fs.clear_instance_cache
    with served(folder, _DELAY) as server, variables(keys | {"AWS_ENDPOINT_URL_S3": server.url}):
        forget_clients()
        try:
            yield server
        finally:
            forget_clients()


def _two_years(year: Series) -> Series:
    """A site's worth. The second year is that of other pixels, or the file would compress too well."""
    first = year[:_PIXELS_IN_A_SITE]
    second = year[-_PIXELS_IN_A_SITE:]
    values = np.hstack([first.values, second.values])
    landcover = np.hstack([first.landcover, second.landcover])
    months = np.hstack([first.months, second.months])
    return Series(values, landcover, months, first.latlon)
