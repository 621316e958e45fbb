"""The synthetic landscapes that the benchmarks run on, and timing."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from prestomap.pipeline.benchmarks.speed.small_plots import SmallPlots
from prestomap.pipeline.errors import JobError
from prestomap.stac.months import Month

log = logging.getLogger(__name__)

MONTHS = Month(2022, 11).onwards(12)
_MARKER = ".prestomap-bench"
LEFT = 491_520
TOP = 5_427_200
_LABELS = 1000
_COLLECTIONS = {"s2": "sentinel-2-l2a", "s1": "sentinel-1-rtc", "weather": "weather", "dem": "cop-dem-glo-30"}


def own_folder(folder: Path) -> Path:
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise JobError(f"{folder} already holds something else. Name another --folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    return folder


def write_job(folder: Path, side: int, passes: int, series_file: Path | None = None, **settings: Any) -> Path:
    """A job on a square landscape with `passes` of Sentinel-2 a month. Its files are made once, and then reused.

    With a file of real series, it is one of small plots.
    """
    folder = own_folder(folder / f"{side}x{passes}{'-plots' if series_file else ''}")
    if not (folder / "points.csv").exists():
        _write_inputs(folder, side, passes, series_file)
    job = {
        "region": {"file": "region.geojson"},
        "period": {"start": str(MONTHS[0]), "months": len(MONTHS)},
        "sources": {
            kind: {"catalog": "catalog/catalog.json", "collection": name} for kind, name in _COLLECTIONS.items()
        },
        "maps": {"cover": {"task": "classification", "labels": "points.csv", "column": "cover"}},
        "output": "out",
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job | settings))
    return folder / "job.yaml"


def _write_inputs(folder: Path, side: int, passes: int, series_file: Path | None) -> None:
    """The labels come last, so they show that the rest is whole."""
    log.info("bench: generating a synthetic landscape of %d x %d pixels", side, side)
    shape = (side, side)
    land = SmallPlots(shape, series_file, LEFT, TOP) if series_file else Landscape(shape, left=LEFT, top=TOP)
    catalog.write_catalog(folder / "catalog", land, MONTHS, passes, radar_passes=min(2, passes // 2))
    catalog.write_region(folder / "region.geojson", land)
    catalog.write_labels(folder / "points.csv", land, catalog.label_pixels(land, _LABELS))


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The shortest of some runs."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
