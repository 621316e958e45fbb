"""The commands as functions. Each stage runs what it needs first, and skips what is current."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.fields import VectorFile
from prestomap.pipeline.job.load import JobLike, as_job, checked
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.region import grid_of
from prestomap.pipeline.operations.currency import beside, check_fitted, cube_of, current_maps, quiet
from prestomap.pipeline.operations.estimate import estimate, estimate_sites
from prestomap.pipeline.operations.execution import execute
from prestomap.pipeline.operations.redo import RedoRequest
from prestomap.pipeline.runtime.run import Result

if TYPE_CHECKING:
    import pandas as pd

    from prestomap.pipeline.results.change.summary import Change
    from prestomap.pipeline.results.comparing.comparison import Comparison
    from prestomap.pipeline.results.exporting.run import Export
    from prestomap.pipeline.results.parcels.run import Parcels
    from prestomap.pipeline.results.review import Review


def plan(job: JobLike, search: bool = True) -> Result:
    """Check the job, search its sources, and estimate its cost. Without `search`, nothing is asked or written."""
    job = as_job(job)
    is_only_sites = job.samples.sites and not job.makes_maps
    if search and not is_only_sites:
        return execute(job, "plan")
    grid = grid_of(job)
    summary = (
        {"estimate": estimate_sites(job)} if is_only_sites else {"tiles": len(grid), "estimate": estimate(job, grid)}
    )
    return Result(job.locate(job.output), complete=True, stages={"plan": summary})


def cube(job: JobLike) -> Result:
    """Build `cube.zarr`."""
    return execute(as_job(job), "cube")


def samples(job: JobLike) -> Result:
    """Build the pre-training set in `samples/`."""
    return execute(as_job(job), "samples")


def pretrain(job: JobLike) -> Result:
    """Pre-train an encoder on the job's samples, into `pretrain/encoder.safetensors`."""
    return execute(as_job(job), "pretrain")


def metatrain(job: JobLike) -> Result:
    """Meta-train METEOR, into `metatrain/meteor.safetensors`."""
    return execute(as_job(job), "metatrain")


def fit(job: JobLike) -> Result:
    """Fit each map's head. Of the cube, only the tiles under the labels are built."""
    return execute(as_job(job), "fit")


def map(job: JobLike) -> Result:
    """Make the maps, from the scenes that the last search found."""
    return execute(as_job(job), "map")


def report(job: JobLike) -> Result:
    """Write `report.html`."""
    return execute(as_job(job), "report")


def run(job: JobLike, redo: str | None = None, month: str | None = None, verify: bool = False) -> Result:
    """Every stage that the job needs and that is not current.

    Args:
        redo: A stage to do again although it is current, with all that follows from it.
        month: With `redo="cube"`, the only month to read again.
        verify: Whether to hold every stored file against its record, and make again what is lost.
    """
    job = as_job(job)
    return execute(job, "run", RedoRequest.of(job, redo, month), verify)


def assess(
    job: JobLike,
    name: str | None = None,
    *,
    reference: str | Path | None = None,
    design: str | None = None,
    legend: str | None = None,
    zones: str | Path | None = None,
    zone_column: str | None = None,
    encoding: str | None = None,
    suggest: int | None = None,
    size: int = 500,
    seed: int = 0,
    out: str | Path | None = None,
    as_stored: bool = False,
) -> dict[str, Any]:
    """With none of `reference`, `zones` and `suggest`, draw a sample of `size` points to be labelled.

    Maps that are out of date raise `StaleError`, unless they are asked for `as_stored`.
    """
    from prestomap.pipeline.results.assessment.run import Request, assess_map

    request = Request(reference, design, legend, zones, zone_column, encoding, suggest, size, seed, out)
    with current_maps(as_job(job), as_stored) as maps:
        return assess_map(maps, maps.choose(name), request)


def parcels(
    job: JobLike,
    name: str | None = None,
    *,
    parcels: str | Path,
    declared: str | None = None,
    to: str | Path | None = None,
    layer: str | None = None,
    crs: str | None = None,
    encoding: str | None = None,
) -> "Parcels":
    """A file of polygons with each one's class, and whether that disputes the column `declared`."""
    from prestomap.pipeline.results.assessment.subject import Subject
    from prestomap.pipeline.results.parcels.run import Request, class_of_parcels

    settings = checked(VectorFile, layer=layer, crs=crs, encoding=encoding)
    request = Request(Path(parcels), settings, declared, Path(to) if to else None)
    with current_maps(as_job(job), as_stored=None) as maps:
        return class_of_parcels(Subject(maps, maps.layer(maps.choose(name))), request, lambda: cube_of(maps))


def review(job: JobLike, name: str | None = None, *, to: str | Path | None = None) -> "Review":
    """Each label of a map beside the prediction of a head that never saw it. The head must be fitted."""
    from prestomap.pipeline.results.review import review_labels

    job = as_job(job)
    name = _fitted_map(job, name)
    check_fitted(job)
    with beside(job) as run, quiet():
        return review_labels(run, name, Path(to) if to else None)


def compare(job: JobLike, name: str | None = None, *, last: int = 5) -> "Comparison":
    """The `last` so many fits of a map, on the same folds. The job's present settings must have been fitted."""
    from prestomap.pipeline.results.comparing.run import compare_fits

    job = as_job(job)
    name = _fitted_map(job, name)
    check_fitted(job)
    with beside(job) as run:
        return compare_fits(run, name, max(1, last))


def _fitted_map(job: Job, name: str | None) -> str:
    """One whose head the job fits itself."""
    names = [name for name, spec in job.pixel_maps.items() if not spec.fitted]
    if (name in job.maps and name not in names) or (job.maps and not names):
        raise JobError(
            f"{name or min(job.maps)} has no head that this job fits to labels: it is METEOR's, or `fitted` elsewhere."
        )
    if name not in names and (name or len(names) != 1):
        raise JobError(f"Choose with --map. The maps whose heads the job fits are: {', '.join(names) or 'none'}.")
    return name or names[0]


def extract(
    job: JobLike,
    places: "str | Path | pd.DataFrame",
    *,
    date_column: str | None = None,
    layer: str | None = None,
    crs: str | None = None,
    encoding: str | None = None,
) -> "pd.DataFrame":
    """The series at a label file's places, with its columns: a row for each pixel and month."""
    from prestomap.pipeline.operations import extract as extracting

    settings: dict[str, object] = {"date_column": date_column, "layer": layer, "crs": crs, "encoding": encoding}
    return extracting.extract(as_job(job), places, settings)


def export(
    job: JobLike,
    to: str | Path | None = None,
    layers: Sequence[str] = (),
    crs: str | None = None,
    as_stored: bool = False,
) -> "Export":
    """Write GeoTIFFs and a STAC collection. Maps that are out of date raise `StaleError`, unless `as_stored`."""
    from prestomap.pipeline.results.exporting.run import export_maps

    with current_maps(as_job(job), as_stored) as maps:
        return export_maps(maps, to, layers, crs)


def change(
    job: JobLike,
    name: str | None = None,
    *,
    since: str | int | Path,
    to: str | Path | None = None,
    as_stored: bool = False,
) -> "Change":
    """What has changed in a map since an earlier period: GeoTIFFs of where, and hectares of how much.

    Args:
        since: A period of the job's output, its first month or its year; or another job's file or output.
        to: A folder or URL. By default the files go below `change/` in the job's output.
        as_stored: Take the present maps even if they are out of date. The earlier ones are always taken so.
    """
    from prestomap.pipeline.results.change.run import find_change

    with current_maps(as_job(job), as_stored) as maps:
        return find_change(maps, maps.choose(name), str(since), to)
