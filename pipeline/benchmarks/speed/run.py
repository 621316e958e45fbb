"""Run the benchmarks, and put their figures together."""

import logging
import platform
import shutil
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from threadpoolctl import threadpool_limits

from prestomap.models.presto.weights import Weights, resolve_weights
from prestomap.models.series import Series
from prestomap.models.simd.cpus import host_kinds
from prestomap.pipeline.benchmarks.speed import encoder, ingest
from prestomap.pipeline.benchmarks.speed.commands import command_times
from prestomap.pipeline.benchmarks.speed.feeding import feeding_rates
from prestomap.pipeline.benchmarks.speed.gpu import gpu_rates
from prestomap.pipeline.benchmarks.speed.loader import loader_rates
from prestomap.pipeline.benchmarks.speed.meteor import adaptation_rates
from prestomap.pipeline.benchmarks.speed.scene import write_job
from prestomap.pipeline.benchmarks.speed.small_plots import series_at_hand
from prestomap.pipeline.benchmarks.speed.timing import timed_command
from prestomap.pipeline.benchmarks.speed.traffic import traffic_ratios
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.load import load_job
from prestomap.pipeline.runtime.in_process import threads_restored
from prestomap.pipeline.runtime.journal import past_runs
from prestomap.pipeline.storage.output import Output

log = logging.getLogger(__name__)

PARTS = (
    "encoder",
    "pretraining",
    "loader",
    "ingest",
    "traffic",
    "exact",
    "fast",
    "commands",
    "meteor",
    "feeding",
    "gpu",
)
_OF_THE_AUDIT = ("agreement_alone", "agreement", "lower_bound", "exact_share", "accuracy_loss")


def bench(
    only: Collection[str] = (), side: int = 1024, weights: str = "presto", folder: Path | None = None
) -> dict[str, Any]:
    """`side` is that of the landscape for ingest and exact mode; the others follow from it. `folder` keeps them."""
    unknown = set(only) - set(PARTS)
    if unknown:
        raise JobError(f"--only is {min(unknown)}. Use {', '.join(PARTS)}.")
    parts = set(only or PARTS)
    if not only and not torch.cuda.is_available():
        parts.remove("gpu")
    if parts & {"exact", "fast"}:  # Their baseline is the plain encoder.
        parts.add("encoder")
    model = Weights.untrained() if weights == "random" else resolve_weights(weights)
    machine = _machine()
    figures: dict[str, Any] = {"machine": machine, "data": "synthetic"}
    with tempfile.TemporaryDirectory(prefix="prestomap-") as scratch:
        folder = (folder or Path(scratch)).resolve()
        series = _some_series(write_job(folder, 256, 3))
        weights_file = Path(scratch, "weights.safetensors")
        model.save(weights_file)
        for part in sorted(parts, key=PARTS.index):
            log.info("bench: %s", part)
            if part == "ingest":
                figures[part] = ingest.ingest_rates(write_job(folder, side, 6), machine["cores"])
            elif part == "traffic":
                figures[part] = traffic_ratios(folder, 4 * side)
            elif part == "commands":
                figures[part] = command_times(folder, side * 5 // 8, weights_file)
            elif part in ("exact", "fast"):
                size, passes, crops = (side, 6, None) if part == "exact" else (2 * side, 2, series_at_hand())
                settings: dict[str, Any] = {"inference": {"mode": part}, "model": {"weights": str(weights_file)}}
                job = write_job(folder, size, passes, crops, **settings)
                plain = figures["encoder"]["pixels_per_second"]["plain float32"]
                landscape = {"landscape": "small plots of real series" if crops else "fields of invented covers"}
                figures[part] = landscape | _whole_job(job, size**2, machine["cores"], plain)
            elif part == "loader":
                figures[part] = loader_rates(series)
            elif part == "feeding":
                figures[part] = feeding_rates(write_job(folder, 2 * side, 2, series_at_hand()), machine["cores"])
            elif part == "gpu":
                figures[part] = gpu_rates(model, series)
            else:
                figures[part] = _on_one_core(part, model, series)
            log.info("bench: %s gave %s", part, figures[part])
    return figures


def _machine() -> dict[str, Any]:
    features = torch.cpu.get_capabilities()
    cores = len(psutil.Process().cpu_affinity()) if sys.platform == "linux" else psutil.cpu_count()
    return {
        "cpu": features.get("cpu_name", platform.machine()),
        "cores": cores,
        "runs": [cpu.name for cpu in host_kinds()],
    }


def _on_one_core(part: str, weights: Weights, series: Series) -> dict[str, Any]:
    with threads_restored():
        torch.set_num_threads(1)
        threadpool_limits(1)
        if part == "pretraining":
            return encoder.pretraining_rates(series)
        return encoder.encoder_rates(weights, series) if part == "encoder" else adaptation_rates()


def _some_series(job_file: Path) -> Series:
    job = load_job(job_file)
    cube = ingest.cube_without_store(job.only(job.sources.model_copy(update={"weather": None}), job.period))
    tile = next(cube.tiles([next(cube.run.grid.each_tile())]))
    series = cube.reader.read(tile.source, *tile.tile.pixels(tile.clipped.mask())).series()
    series.values[..., 12:14] = 285, 0.002  # Weather would need a cluster, and its values cost no time.
    return series[np.random.default_rng(0).permutation(len(series))[:4096]]


def _whole_job(job: Path, pixels: int, cores: int, plain: float) -> dict[str, Any]:
    """`map` is timed from the command's start to its end: Ray, fitting, any distilling, and overviews included."""
    shutil.rmtree(job.parent / "out", ignore_errors=True)
    cube = timed_command("cube", job)
    mapped = timed_command("map", job)
    _, account = next(past_runs(Output(str(job.parent / "out"))))
    stages = mapped.result["stages"]
    audit = stages["map"].get("fast", {}).get("cover", {})
    return {
        "pixels": pixels,
        "seconds": {"cube": cube.seconds, "map": mapped.seconds},
        "seconds_of_steps": {step: tally["seconds"] for step, tally in account["progress"].items() if tally["made"]},
        "pixels_per_second": round(pixels / mapped.seconds),
        "ratio": round(pixels / mapped.seconds / (cores * plain), 2),
        "core_hours_per_1000_km2": round((cube.seconds + mapped.seconds) * cores / 3600 * 1e7 / pixels, 3),
        "peak_megabytes": {key: max(peak, mapped.peak_megabytes[key]) for key, peak in cube.peak_megabytes.items()},
        "head": stages["fit"]["cover"]["head"],
        **{key: round(audit[key], 5) for key in _OF_THE_AUDIT if key in audit},
    }
