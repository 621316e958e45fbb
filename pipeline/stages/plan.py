"""Plan: check all that can be checked, cut the region into tiles, and search the sources."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import shapely

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Grid
from prestomap.pipeline.job.region import read_region
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.read import Labels, read_labels
from prestomap.pipeline.progress import counted
from prestomap.pipeline.stages import search
from prestomap.pipeline.stages.units import Units
from prestomap.pipeline.stores.cube import CUBE
from prestomap.pipeline.stores.output import FORMAT_VERSION, Output
from prestomap.stac.network import redact

if TYPE_CHECKING:
    from prestomap.models.weights import Weights

log = logging.getLogger(__name__)

_PLAN = "plan/plan.json"
_GRID = "grid.json"
DIRECTIONS = "s1_directions"


@dataclass(frozen=True)
class Checked:
    """A job whose own files have all been read and found sound. Nothing has been written or searched yet."""

    job: Job
    output: Output
    grid: Grid
    labels: dict[str, Labels]
    weights: "Weights | None"


@dataclass(frozen=True)
class Plan(Checked):
    units: Units

    def summary(self) -> dict[str, Any]:
        return {
            "period": [str(self.units.months[0]), str(self.units.months[-1])],
            "tiles": len(self.grid),
            "tile_size": self.grid.size,
            "zones": [zone.name for zone in self.grid.extents],
            "sources": self.units.searches.found,
            "labelled_pixels": {name: len(labels.pixels) for name, labels in self.labels.items()},
        }


def check(job: Job, with_model: bool) -> Checked:
    output = Output(job.locate(job.output))
    output.check()
    grid = Grid(read_region(job), job.grid.tile)
    _check_same_grid(output, grid)
    maps = job.maps if with_model else {}
    labels = {name: read_labels(Path(job.locate(spec.labels)), spec, grid) for name, spec in maps.items()}
    return Checked(job, output, grid, labels, load_weights(job) if with_model and (maps or job.embeddings) else None)


def make_plan(checked: Checked, refresh: search.Refresh) -> Plan:
    job, grid, output = checked.job, checked.grid, checked.output
    log.info(
        "plan: %s of %d pixels in %s",
        counted(len(grid), "tile"),
        grid.size,
        ", ".join(zone.name for zone in grid.extents),
    )
    searches = search.search(job, grid, output, refresh)
    search.report(searches.found)
    kept = (output.read_json(f"{CUBE}/zarr.json") or {}).get("attributes", {}).get(DIRECTIONS, {})
    directions = kept["squares"] if kept.get("source") == radar_identity(job) else {}
    plan = Plan(**vars(checked), units=Units(job, grid, searches, directions))
    plan.units.weather_cells  # noqa: B018  Raises now, not after the cube, if the weather misses the region.
    output.write_json(
        _PLAN,
        {"format_version": FORMAT_VERSION, **plan.summary(), "job": _without_secrets(job.model_dump(mode="json"))},
    )
    return plan


def radar_identity(job: Job) -> str:
    """Directions that were chosen from another collection, or that the job had forced, are chosen anew."""
    source = job.sources.s1
    return fingerprint(source and (source.collection, source.direction))


def load_weights(job: Job) -> "Weights":
    from prestomap.models.weights import Weights  # Importing torch takes seconds, and the cube has no need of it.

    if job.model.weights == "pretrain":
        raise JobError("`model.weights` is pretrain, and this release cannot pre-train. Use `presto`, or a path.")
    weights = (
        Weights.published() if job.model.weights == "presto" else Weights.load(Path(job.locate(job.model.weights)))
    )
    if not weights.trained:
        log.warning("%s is an untrained encoder. For real maps, use `weights: presto`.", job.model.weights)
    return weights


def remember_grid(plan: Plan) -> None:
    plan.output.write_json(_GRID, {"tile": plan.grid.size, "region": plan.grid.region.wkt})


def _check_same_grid(output: Output, grid: Grid) -> None:
    """Stores can grow with the region. Anything else would throw away what they hold."""
    if (held := output.read_json(_GRID)) is None or not any(name.endswith(".zarr") for name in output.children()):
        return
    if held["tile"] != grid.size:
        raise JobError(
            f"{output.root} holds tiles of {held['tile']} pixels, and `grid.tile` is {grid.size}. "
            "Set it back, or choose another `output`."
        )
    region = shapely.from_wkt(held["region"])
    if not (region.equals_exact(grid.region, 1e-9) or grid.region.buffer(1e-7).covers(region)):
        raise JobError(
            f"{output.root} holds another region, within [{', '.join(f'{edge:.6g}' for edge in region.bounds)}], and "
            "this job's does not cover it. A region can only grow: choose another `output`."
        )


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(entry) for key, entry in value.items()}
    return redact(value) if isinstance(value, str) and "://" in value else value
