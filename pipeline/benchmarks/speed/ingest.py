"""Sentinel-2 composites against odc-stac with xarray, and against themselves over a slow connection."""

import importlib
import importlib.util
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pystac

from prestomap.pipeline.benchmarks.speed.scene import seconds
from prestomap.pipeline.benchmarks.speed.server import served
from prestomap.pipeline.cube.composite import Composite, make_together
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.job.load import load_job
from prestomap.pipeline.job.schema import Compute, Job, Sources
from prestomap.pipeline.labels.region import grid_of
from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.run import Result, Run
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.output import Output
from prestomap.stac.bands import OPTICAL, SCL
from prestomap.stac.errors import ReadError
from prestomap.stac.settings import Network, OpticalSource
from prestomap.stac.sources.optical import CLEAR

_DELAY = 0.05


def ingest_rates(job_file: Path, cores: int) -> dict[str, Any]:
    """Seconds to composite a year, without writing it. Every contender has the same cores, and is warm."""
    folder = job_file.parent / "catalog"
    ours: list[Any] = []
    theirs: list[Any] = []
    with closing(Cluster(Compute(address="local"))) as cluster:
        local = _optical_cube(job_file, str(folder), cluster)
        times = {"prestomap": seconds(lambda: ours.append(_composite(local)), 3)}
        for name, delay in (("over HTTP", 0), ("with 50 ms a request", _DELAY)):
            with served(folder, delay) as server:
                times[name] = seconds(partial(_composite, _optical_cube(job_file, server.url, cluster)), 2)
    comparison = {}
    if importlib.util.find_spec("odc") and importlib.util.find_spec("odc.stac"):
        times["odc-stac"] = seconds(lambda: theirs.append(_odc(folder, cores)), 2)
        centres = next(local.run.grid.each_tile()).pixel_grid()
        difference = np.nanmax(abs(ours[0] - theirs[0]["B11"].reindex(x=centres.x, y=centres.y).values))
        comparison = {
            "ratio": round(times["odc-stac"] / times["prestomap"], 2),
            "largest_difference": round(float(difference), 6),
        }
    return comparison | {
        "seconds": {name: round(duration, 2) for name, duration in times.items()},
        "latency_ratio": round(times["over HTTP"] / times["with 50 ms a request"], 2),
    }


def cube_without_store(job: Job, cluster: Cluster | None = None) -> Cube:
    """Of a job that keeps none, freshly searched."""
    output = Output(job.locate(job.output))
    output.mark()
    return Cube(Run(job, output, grid_of(job), cluster or Cluster(job.compute), Result(output.root)), "always")


def _optical_cube(job_file: Path, catalog: str, cluster: Cluster) -> Cube:
    source = OpticalSource(catalog=f"{catalog}/catalog.json", collection="sentinel-2-l2a")
    job = load_job(job_file).model_copy(update={"output": "ingest"})
    cube = cube_without_store(job.only(Sources(s2=source, s1=None, weather=None, dem=None), job.period), cluster)
    cube.reader  # noqa: B018  (the search is no part of what is timed)
    return cube


@dataclass(frozen=True)
class _MonthTask(Task[Network, Any]):
    composites: Sequence[Composite]

    def describe(self, result: str) -> str:
        return str(self.composites[0])

    def run(self, shared: Network) -> Any:
        first, *_ = make_together(self.composites, shared)
        if isinstance(first, ReadError):
            raise first
        numbers = first.packed["B11"]
        return np.where(numbers == 65535, np.nan, numbers / 1e4)


def _composite(cube: Cube) -> Any:
    """Every band of every tile. It returns one band of the first tile, to compare."""
    by_month = defaultdict(list)
    for tile in cube.tiles(list(cube.run.grid.each_tile())):
        for composite in tile.composites:
            by_month[composite.month].append(composite)
    bands = dict.fromkeys(by_month)
    run_tasks(
        cube.run,
        Step("ingest", len(by_month), "months", cpus=cube.scenes.cpus, quiet=True),
        map(_MonthTask, by_month.values()),
        cube.run.job.network,
        collect=lambda task, band: bands.update({task.composites[0].month: band}),
    )
    return np.array(list(bands.values()), float)


def _odc(folder: Path, cores: int) -> Any:
    items = [pystac.Item.from_file(path) for path in sorted(folder.glob("sentinel-2-l2a/S2_*.json"))]
    for item in items:
        item.make_asset_hrefs_absolute()
    types = {"*": {"assets": {"*": {"data_type": "uint16", "nodata": 0}, SCL: {"data_type": "uint8", "nodata": 0}}}}
    with warnings.catch_warnings(action="ignore"):
        load = importlib.import_module("odc.stac").load
        scenes = load(
            items, [*OPTICAL, SCL], crs="EPSG:32631", resolution=10, chunks={"x": 2048, "y": 2048}, stac_cfg=types
        )
        bands = scenes[list(OPTICAL)]
        clear = bands.astype("float32").where(scenes[SCL].isin(CLEAR) & (bands > 0))
        return (
            ((clear.resample(time="MS").median() - 1000) / 1e4).clip(0).compute(scheduler="threads", num_workers=cores)
        )
