"""Sentinel-2 composites against odc-stac with xarray, and against themselves over a slow connection."""

import importlib
import importlib.util
import multiprocessing
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import pystac

from prestomap.pipeline.bench.scene import seconds
from prestomap.pipeline.job.load import load_job
from prestomap.pipeline.job.schema import Sources
from prestomap.pipeline.stages.plan import Plan, check, make_plan
from prestomap.pipeline.stages.units import Unit, compute_together
from prestomap.stac.bands import OPTICAL, SCL
from prestomap.stac.settings import OpticalSource
from prestomap.stac.sources.optical import NOT_CLEAR

_DELAY = 0.05


def ingest_rates(job_file: Path, cores: int) -> dict[str, Any]:
    """Seconds to composite a year, without writing it. Every contender has the same cores."""
    folder = job_file.parent / "catalog"
    plan, ours = _plan(job_file, str(folder)), list[Any]()
    times = {"prestomap": seconds(lambda: ours.append(_composite(plan, cores)), 2)}
    result: dict[str, Any] = {}
    if importlib.util.find_spec("odc") and importlib.util.find_spec("odc.stac"):
        theirs: list[Any] = []
        times["odc-stac"] = seconds(lambda: theirs.append(_odc(folder, cores)))
        box = next(iter(plan.grid.blocks[0].each_tile())).box
        same = theirs[0]["B11"].sel(
            x=(np.arange(box.west, box.east) + 0.5) * 10,
            y=(np.arange(box.north, box.south, -1) - 0.5) * 10,
            method="nearest",
        )
        mine = np.stack([month[0]["B11"] for month in ours[0]])
        result |= {
            "ratio": round(times["odc-stac"] / times["prestomap"], 2),
            "largest_difference": round(
                float(np.nanmax(abs(np.where(mine == 65535, np.nan, mine) / 1e4 - same.values))), 6
            ),
        }
    for name, delay in (("over HTTP", 0), ("with 50 ms a request", _DELAY)):
        with _served(folder, delay) as url:
            remote = _plan(job_file, url)
            times[name] = seconds(lambda: _composite(remote, cores), 2)  # noqa: B023
    return result | {
        "seconds": {name: round(each, 2) for name, each in times.items()},
        "latency_ratio": round(times["over HTTP"] / times["with 50 ms a request"], 2),
    }


def _plan(job_file: Path, catalog: str) -> Plan:
    source = OpticalSource(catalog=f"{catalog}/catalog.json", collection="sentinel-2-l2a")
    job = load_job(job_file)
    job = job.only(Sources(s2=source, s1=None, weather=None, dem=None), job.period).model_copy(
        update={"output": "ingest"}
    )
    (checked := check(job, with_model=False)).output.adopt()
    return make_plan(checked, "always")


def _composite(plan: Plan, cores: int) -> list[Any]:
    by_month: dict[object, list[Unit]] = {}
    for unit in (unit for block in plan.grid.blocks for _, units in plan.units.of_block(block) for unit in units):
        by_month.setdefault(unit.month, []).append(unit)
    with ThreadPoolExecutor(cores) as pool:
        return list(pool.map(lambda units: list(compute_together(units, plan.job.network)), by_month.values()))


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
        clear = bands.astype("float32").where(~scenes[SCL].isin(NOT_CLEAR) & (bands > 0))
        return (
            ((clear.resample(time="MS").median() - 1000) / 1e4).clip(0).compute(scheduler="threads", num_workers=cores)
        )


def _serve(folder: Path, delay: float, port: Any) -> None:
    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            time.sleep(delay)
            if (
                not (path := (folder / self.path.lstrip("/")).resolve()).is_relative_to(folder.resolve())
                or not path.is_file()
            ):
                return self.send_error(404)
            size, wanted = path.stat().st_size, self.headers.get("Range")
            first, last = map(int, wanted.removeprefix("bytes=").split("-")) if wanted else (0, size)
            count = min(last + 1, size) - first
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(count))
            self.send_header("Content-Range", f"bytes {first}-{first + count - 1}/{size}")
            self.end_headers()
            if self.command == "GET":
                with path.open("rb") as file:
                    self.connection.sendfile(file, first, count)
            return None

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_: Any) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 512
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        port.put(server.server_port)
        server.serve_forever()


@contextmanager
def _served(folder: Path, delay: float) -> Iterator[str]:
    context = multiprocessing.get_context("spawn")
    (server := context.Process(target=_serve, args=(folder, delay, port := context.Queue()), daemon=True)).start()
    try:
        yield f"http://127.0.0.1:{port.get(timeout=60)}"
    finally:
        server.kill()
