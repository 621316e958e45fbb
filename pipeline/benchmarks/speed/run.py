"""Run the benchmarks, and put their figures together."""

import json
import logging
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from threadpoolctl import threadpool_limits

from prestomap.models.presto.weights import Weights, resolve_weights
from prestomap.models.series import Series
from prestomap.pipeline.benchmarks.speed import encoder, ingest
from prestomap.pipeline.benchmarks.speed.gpu import gpu_rates
from prestomap.pipeline.benchmarks.speed.loader import loader_rate
from prestomap.pipeline.benchmarks.speed.meteor import adaptation_rates
from prestomap.pipeline.benchmarks.speed.scene import write_job
from prestomap.pipeline.errors import JobError, UnfinishedError
from prestomap.pipeline.job.load import load_job

log = logging.getLogger(__name__)

PARTS = ("encoder", "pretraining", "ingest", "exact", "fast", "meteor", "gpu")


def bench(
    only: Collection[str] = (), side: int = 1024, weights: str = "presto", folder: Path | None = None
) -> dict[str, Any]:
    """`side` is that of the landscape for ingest and exact mode; fast mode's is twice that. `folder` keeps them."""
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
            elif part in ("exact", "fast"):
                size, passes = (side, 6) if part == "exact" else (2 * side, 2)
                job = write_job(folder, size, passes, inference={"mode": part}, model={"weights": str(weights_file)})
                plain = figures["encoder"]["pixels_per_second"]["plain float32"]
                figures[part] = _whole_job(job, size**2, machine["cores"], plain)
            elif part == "gpu":
                figures[part] = gpu_rates(model, series)
            else:
                figures[part] = _on_one_core(part, model, series)
    return figures


def _machine() -> dict[str, Any]:
    features = torch.cpu.get_capabilities()
    cores = len(psutil.Process().cpu_affinity()) if sys.platform == "linux" else psutil.cpu_count()
    instructions = {name: bool(features.get(name)) for name in ("amx_bf16", "avx512_bf16")}
    return {"cpu": features.get("cpu_name", platform.machine()), "cores": cores} | instructions


def _on_one_core(part: str, weights: Weights, series: Series) -> dict[str, Any]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            if part == "pretraining":
                return encoder.pretraining_rates(series) | {"loader_samples_per_second": loader_rate(series)}
            return encoder.encoder_rates(weights, series) if part == "encoder" else adaptation_rates()
    finally:
        torch.set_num_threads(threads)


def _some_series(job_file: Path) -> Series:
    job = load_job(job_file)
    cube = ingest.cube_without_store(job.only(job.sources.model_copy(update={"weather": None}), job.period))
    tile = next(cube.tiles())
    series = cube.reader.read(tile.source, *tile.tile.pixels(tile.clipped.mask())).series()
    series.values[..., 12:14] = 285, 0.002  # Weather would need a cluster, and its values cost no time.
    return series[np.random.default_rng(0).permutation(len(series))[:4096]]


def _whole_job(job: Path, pixels: int, cores: int, plain: float) -> dict[str, Any]:
    """`map` is timed from the command's start to its end: Ray, fitting, any distilling, and overviews included."""
    shutil.rmtree(job.parent / "out", ignore_errors=True)
    cube = _command("cube", job)
    mapped = _command("map", job)
    return {
        "pixels": pixels,
        "seconds": {"cube": cube["seconds"], "map": mapped["seconds"]},
        "pixels_per_second": round(pixels / mapped["seconds"]),
        "ratio": round(pixels / mapped["seconds"] / (cores * plain), 2),
        "core_hours_per_1000_km2": round((cube["seconds"] + mapped["seconds"]) * cores / 3600 * 1e7 / pixels, 3),
        "peak_megabytes": {key: max(cube[key], mapped[key]) for key in ("driver", "worker")},
        "head": mapped["stages"]["fit"]["cover"]["head"],
        **{
            key: audit[key]
            for audit in mapped["stages"]["map"].get("fast", {}).values()
            for key in ("agreement", "lower_bound", "exact_share")
        },
    }


def _command(name: str, job: Path) -> dict[str, Any]:
    """The command's JSON result, its wall time, and the peak resident memory of its driver and its largest worker."""
    began = time.perf_counter()
    peaks = {"driver": 0, "worker": 0}
    with tempfile.TemporaryFile() as printed:
        process = psutil.Popen(
            [sys.executable, "-m", "prestomap.pipeline", name, str(job), "--json"],
            stdout=printed,
            stdin=subprocess.DEVNULL,
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                peaks["driver"] = max(peaks["driver"], process.memory_info().rss // 2**20)
                for child in process.children(recursive=True):
                    if child.name().startswith("ray::"):
                        peaks["worker"] = max(peaks["worker"], child.memory_info().rss // 2**20)
            time.sleep(0.25)
        if process.returncode:
            raise UnfinishedError(f"`prestomap {name} {job}` failed, as it says above.")
        printed.seek(0)
        return dict(json.load(printed), seconds=round(time.perf_counter() - began, 1), **peaks)
