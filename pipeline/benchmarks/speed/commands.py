"""Every command and its Python function, on a small landscape and on one a hundred times as large."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import shapely
import yaml

from prestomap import pipeline
from prestomap.models.series import RADAR
from prestomap.pipeline.benchmarks.demo.landscape import NAMES
from prestomap.pipeline.benchmarks.speed.scene import LEFT, MONTHS, TOP, seconds, write_job
from prestomap.pipeline.benchmarks.speed.timing import timed_command
from prestomap.pipeline.grid import DEFAULT_METRES
from prestomap.pipeline.runtime.journal import past_runs
from prestomap.pipeline.storage.output import Output

log = logging.getLogger(__name__)

_PARCEL_PIXELS = 5
_COVER = {"task": "classification", "labels": "labels.csv", "column": "cover", "smooth": 20}
_PARTS_OF_MAP = ("smooth", "overviews")


@dataclass(frozen=True)
class _Size:
    """`scale` multiplies the labels. Samples and steps of training grow with the area."""

    side: int
    scale: int


@dataclass(frozen=True)
class _Case:
    """A command on the job with some `settings` changed. One without a `name` only prepares for the next."""

    name: str
    command: str
    options: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)


def _cases(size: _Size, folder: Path) -> list[_Case]:
    """In order: each finds the output as those before it have left it."""
    earlier = {"period": {"start": str(MONTHS[0]), "months": 6}, "output": "earlier"}
    training = {
        "maps": {},
        "samples": {"pixels": 400, "landcover": None},
        "pretrain": {"epochs": 1, "batch": 256},
    }
    meteor = {"method": "meteor", "weights": "meteor.safetensors", "chip": 16}
    # Untrained weights can learn this, and no cloud hides it.
    water = {"classes": {name: "land" for name in NAMES if name != "water"}, "month": str(MONTHS[8]), "bands": [*RADAR]}
    few_labels = {"task": "classification", "labels": "few.csv", "column": "cover"}
    return [
        _Case("plan", "plan"),
        _Case("cube", "cube"),
        _Case("fit", "fit"),
        _Case("map", "map"),
        _Case("report", "report"),
        _Case("run, with nothing to do", "run"),
        _Case("export", "export"),
        _Case("assess", "assess", {"size": 100}),
        _Case("assess --suggest", "assess", {"suggest": 20}),
        _Case("parcels", "parcels", {"parcels": folder / "parcels.gpkg", "to": folder / "judged.gpkg"}),
        _Case("review", "review", {"to": folder / "review.gpkg"}),
        _Case("extract", "extract", {"places": folder / "labels.csv"}),
        _Case("", "map", settings=earlier | {"maps": {"cover": _COVER | {"features": "series", "head": "linear"}}}),
        _Case("change", "change", {"since": folder / "earlier"}),
        _Case("", "fit", settings={"maps": {"cover": _COVER | {"head": "linear"}}}),
        _Case("compare", "compare", settings={"maps": {"cover": _COVER | {"head": "linear"}}}),
        _Case("fine-tuning", "fit", settings={"maps": {"tuned": few_labels | {"head": "finetune"}}}),
        _Case("samples", "samples", settings=training),
        _Case("pretrain", "pretrain", settings=training),
        _Case("METEOR's map", "map", settings={"maps": {"chips": few_labels | meteor | water}}),
    ]


def command_times(folder: Path, side: int, weights_file: Path) -> dict[str, Any]:
    """Seconds. Python's are in this process, whose imports are done."""
    figures: dict[str, dict[str, float]] = {}
    for size in (_Size(max(32, side // 10), 1), _Size(side, 10)):
        inputs = write_job(folder, size.side, 2, model={"weights": str(weights_file)})
        for way in ("command", "Python"):
            work = inputs.parent / "commands"
            job = _prepare(inputs, work, size)
            for case in _cases(size, work):
                if way == "command" and case.command == "extract":  # It is a function alone.
                    continue
                log.info("bench: %s, %d pixels across, by %s", case.name or case.command, size.side, way)
                for name, duration in _times(case, job, work, way).items():
                    figures.setdefault(name, {})[f"{size.side} {way}"] = round(duration, 1)
                    log.info("bench: %s took %.1f s", name, duration)
    return figures


def _times(case: _Case, job: Mapping[str, Any], folder: Path, way: str) -> dict[str, float]:
    job_file = folder / "job.yaml"
    job_file.write_text(yaml.safe_dump({**job, **case.settings}))
    if way == "command":
        options = [word for key, value in case.options.items() for word in (f"--{key}", value)]
        duration = timed_command(case.command, job_file, *options).seconds
    else:
        duration = seconds(partial(getattr(pipeline, case.command), job_file, **case.options))
    times = {case.name: duration} if case.name else {}
    if case.name == "map":
        _, account = next(past_runs(Output(str(folder / "out"))))
        times |= {f"of that, {part}": account["progress"][part]["seconds"] for part in _PARTS_OF_MAP}
    return times


def _prepare(inputs: Path, folder: Path, size: _Size) -> dict[str, Any]:
    """A fresh folder with the labels, parcels and weights that the cases need. It returns their job, of six months."""
    from prestomap.models import MeteorWeights

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    lines = (inputs.parent / "points.csv").read_text().splitlines(keepends=True)
    (folder / "labels.csv").write_text("".join(lines[: 1 + 100 * size.scale]))
    (folder / "few.csv").write_text("".join(lines[: 1 + 40 * size.scale]))
    MeteorWeights.untrained(width=16).save(folder / "meteor.safetensors")

    metres = _PARCEL_PIXELS * DEFAULT_METRES
    across, down = np.indices((size.side // _PARCEL_PIXELS,) * 2).reshape(2, -1) * metres
    squares = shapely.box(LEFT + across, TOP - down - metres, LEFT + across + metres, TOP - down)
    gpd.GeoSeries(squares, crs=32631).to_file(folder / "parcels.gpkg")

    job: dict[str, Any] = yaml.safe_load(inputs.read_text())
    for source in job["sources"].values():
        source["catalog"] = f"../{source['catalog']}"
    return job | {
        "region": {"file": "../region.geojson"},
        "period": {"start": str(MONTHS[6]), "months": 6},
        "maps": {"cover": _COVER},
    }
