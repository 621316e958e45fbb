"""Bytes fetched against bytes needed, for a region that lies askew to its scenes' blocks."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from prestomap.pipeline.benchmarks.speed.scene import LEFT, MONTHS, own_folder
from prestomap.pipeline.benchmarks.speed.server import served
from prestomap.pipeline.benchmarks.speed.timing import timed_command
from prestomap.pipeline.grid import DEFAULT_METRES

# The scenes reach so many pixels beyond the region on every side. It is about half a block at 20 m.
_MARGIN = 600
# With `LEFT`, the corner of a spread. A large region is mostly whole spreads.
_TOP = 5_447_680
_SOURCES = {"s2": "sentinel-2-l2a", "s1": "sentinel-1-rtc"}


def traffic_ratios(folder: Path, side: int) -> dict[str, Any]:
    """Of one clear scene of each sensor. What is needed is the region's share of each file."""
    folder = own_folder(folder / f"traffic{side}")
    if not (folder / "points.csv").exists():
        _write_inputs(folder, side)
    share = (side / (side + 2 * _MARGIN)) ** 2
    figures: dict[str, Any] = {}
    for sensor, collection in _SOURCES.items():
        needed = share * sum(file.stat().st_size for file in folder.glob(f"catalog/{collection}/*/*.tif"))
        for name, keep in (("with a cube", True), ("with none", False)):
            with served(folder / "catalog", delay=0) as server:
                job = _write_job(folder, sensor, server.url, keep)
                if not keep:  # The labels are no part of the count.
                    timed_command("fit", job)
                server.counts[:] = [0, 0]
                timed_command("cube" if keep else "map", job)
                requests, sent = server.counts[:]
            figures[f"{sensor} {name}"] = {"ratio": round(sent / needed, 2), "requests": requests}
    return figures


def _write_inputs(folder: Path, side: int) -> None:
    margin = _MARGIN * DEFAULT_METRES
    scenes = Landscape((side + 2 * _MARGIN,) * 2, left=LEFT - margin, top=_TOP + margin)
    catalog.write_catalog(folder / "catalog", scenes, MONTHS[:1], 1, 1, is_clear=True)
    catalog.write_region(folder / "region.geojson", scenes, _MARGIN)
    rows, columns = catalog.label_pixels(Landscape((256, 256)), 200)
    catalog.write_labels(folder / "points.csv", scenes, (rows + _MARGIN, columns + _MARGIN))


def _write_job(folder: Path, sensor: str, url: str, keep: bool) -> Path:
    shutil.rmtree(folder / "out", ignore_errors=True)
    source = {"catalog": f"{url}/catalog.json", "collection": _SOURCES[sensor]}
    cover = {
        "task": "classification",
        "labels": "points.csv",
        "column": "cover",
        "features": "series",
        "head": "linear",
    }
    job = {
        "region": {"file": "region.geojson"},
        "period": {"start": str(MONTHS[0]), "months": 1},
        "sources": {"s2": None, "s1": None, "weather": None, "dem": None, sensor: source},
        "cube": {"keep": keep},
        "maps": {"cover": cover},
        "output": "out",
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"
