"""`submit`: send a job and its local files to a cluster."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.load import JobLike, as_job
from prestomap.pipeline.job.schema import Job, Sources
from prestomap.pipeline.job.yaml_file import as_yaml
from prestomap.pipeline.labels.region import grid_of
from prestomap.pipeline.methods.choice import methods_of
from prestomap.pipeline.operations.workflow import COMMANDS
from prestomap.pipeline.runtime.jobs import Submission, send

log = logging.getLogger(__name__)

_MOST_BYTES = 480 * 2**20
# Where the job file can name a file that only the driver reads.
_SHIPPED = (
    "region.file", "model.weights", "samples.zones", "pretrain.start_from", "metatrain.chips",
    "mask.file", "maps.*.fitted", "maps.*.weights", "maps.*.labels", "maps.*.series", "maps.*.test",
)  # fmt: skip
# Where it can name what every node reads in place.
_SHARED = (
    "output",
    "mask.raster",
    "mask.map",
    "mask.landcover.catalog",
    "samples.landcover.catalog",
    "sources.*.catalog",
    "sources.*.zarr",
    "sources.*.pattern",
)
_WORDS = ("presto", "pretrain", "metatrain")


def submit(
    job: JobLike, address: str, command: str = "run", follow: bool = False, env: Sequence[str] = ()
) -> Submission:
    """The job is checked here first. `env` names variables of this environment to give it, such as storage keys."""
    job = as_job(job)
    if command not in COMMANDS:
        raise JobError(f"--command is {command}. Give a stage, such as run, cube or pretrain.")
    absent = [name for name in env if name not in os.environ]
    if absent:
        raise JobError(f"--env is {absent[0]}, which is not set here. Give the name of a variable, not its value.")
    if job.model.encoder or type(job.sources) is not Sources or any(spec.has_given_head for spec in job.maps.values()):
        raise JobError(
            "An encoder, sensor or head from Python cannot be submitted. Run the job with `compute.address`."
        )
    grid = grid_of(job)
    if COMMANDS[command].uses_models:
        methods_of(job, grid, output=None)
    with tempfile.TemporaryDirectory(prefix="prestomap-") as folder:
        package(job, Path(folder))
        return send(
            address, Path(folder), f"prestomap {command} job.yaml", {name: os.environ[name] for name in env}, follow
        )


def package(job: Job, folder: Path) -> None:
    """Write the job into a folder with its files, so that it runs from there."""
    content = job.model_dump(mode="json", exclude_unset=True)
    if job.period.last:
        content["period"] = {"last": job.period.last, "lag": job.period.lag}
    content.get("compute", {}).pop("address", None)
    for section, key in _places(content, _SHARED):
        section[key] = job.locate(section[key])
        if "://" not in section[key]:
            log.warning("%s is not shipped. Every node must see it at that path.", section[key])

    size = 0
    for number, (section, key) in enumerate(_places(content, _SHIPPED)):
        location = job.locate(section[key])
        if "://" in location or section[key] in _WORDS:
            continue
        if key == "chips":
            section[key] = location
            continue
        path = Path(location)
        files = _files_of(path)
        size += sum(file.stat().st_size for file in files)
        if size > _MOST_BYTES:
            raise JobError(
                f"With {path}, the job's files pass {_MOST_BYTES // 2**20} MB, the most that Ray ships. "
                "Cut them to the region."
            )
        for file in files:
            target = folder / "files" / str(number) / file.relative_to(path.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        section[key] = f"files/{number}/{path.name}"
    (folder / "job.yaml").write_text(as_yaml(content), encoding="utf-8")


def _files_of(path: Path) -> list[Path]:
    """A Shapefile is several files, and a raster may have some beside it too."""
    if path.suffix.lower() in (".shp", ".tif", ".tiff", ".img"):
        candidates = [sibling for sibling in path.parent.iterdir() if sibling.name.startswith(f"{path.stem}.")]
    else:
        candidates = list(path.rglob("*")) if path.is_dir() else [path]
    return [candidate for candidate in candidates if candidate.is_file()]


def _places(section: Any, patterns: Sequence[str]) -> Iterator[tuple[dict[str, Any], str]]:
    """The section and key of each value that the job gives at some dotted paths."""
    if not isinstance(section, dict):
        return
    for pattern in patterns:
        first, _, rest = pattern.partition(".")
        for key in [key for key, value in section.items() if value and first in ("*", key)]:
            if rest:
                yield from _places(section[key], [rest])
            elif isinstance(section[key], list):
                yield from ((entry, "file") for entry in section[key])
            else:
                yield section, key
