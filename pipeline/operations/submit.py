"""`submit`: send a job and its local files to a cluster."""

import logging
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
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
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output

log = logging.getLogger(__name__)

# Ray's dashboard takes 100 MiB. The archive is not compressed, and this leaves room for its headers.
_MOST_BYTES = 99 * 2**20
# They read finished maps, and are no stage.
_ON_MAPS = ("export", "assess")
_SHIPPED_OPTIONS = ("--reference", "--zones")
_WRITTEN_OPTIONS = ("--out", "--to")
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
    job: JobLike,
    address: str,
    command: str = "run",
    follow: bool = False,
    env: Sequence[str] = (),
    options: Sequence[str] = (),
) -> Submission:
    """The job is checked here first.

    Args:
        env: Names of variables of this environment to give it, such as storage keys.
        options: The command's own, as on the command line.
    """
    job = as_job(job)
    if command not in (*COMMANDS, *_ON_MAPS):
        raise JobError(f"--command is {command}. Give a stage such as run, cube or pretrain, or export or assess.")
    absent = [name for name in env if name not in os.environ]
    if absent:
        raise JobError(f"--env is {absent[0]}, which is not set here. Give the name of a variable, not its value.")
    if job.model.encoder or type(job.sources) is not Sources or any(spec.has_given_head for spec in job.maps.values()):
        raise JobError(
            "An encoder, sensor or head from Python cannot be submitted. Run the job with `compute.address`."
        )
    grid = grid_of(job)
    if command in _ON_MAPS or COMMANDS[command].uses_models:
        methods_of(job, grid, output=None)
    with tempfile.TemporaryDirectory(prefix="prestomap-") as folder:
        words = ["prestomap", command, "job.yaml", *package(job, Path(folder), _with_out(job, command, options))]
        return send(address, Path(folder), shlex.join(words), {name: os.environ[name] for name in env}, follow)


def _with_out(job: Job, command: str, options: Sequence[str]) -> list[str]:
    """Each option and its value as two words. What `assess` puts beside the job file would go with the cluster."""
    words = [part for word in options for part in (word.split("=", 1) if word.startswith("--") else [word])]
    if command != "assess" or {"--reference", "--out"} & set(words):
        return words
    file = f"{names.ASSESSMENTS}/submitted/{datetime.now(UTC):%Y%m%dT%H%M%S}.csv"
    return [*words, "--out", Output(job.locate(job.output)).url(file)]


@dataclass
class _Shipment:
    """The files that go with a job, each in a folder of its own."""

    folder: Path
    count: int = 0
    size: int = 0

    def add(self, path: Path) -> str:
        """Its name from the job's folder."""
        files = _files_of(path)
        self.size += sum(file.stat().st_size for file in files)
        if self.size > _MOST_BYTES:
            raise JobError(
                f"With {path}, the job's files pass {_MOST_BYTES // 2**20} MB, the most that Ray takes. "
                "Cut them to the region, or put them at a path that the cluster's head can read and run the job there."
            )
        own_folder = f"files/{self.count}"
        self.count += 1
        for file in files:
            target = self.folder / own_folder / file.relative_to(path.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        return f"{own_folder}/{path.name}"


def package(job: Job, folder: Path, options: Sequence[str] = ()) -> list[str]:
    """Write the job into a folder with its files, so that it runs from there. It returns the options to give there."""
    content = job.model_dump(mode="json", exclude_unset=True)
    if job.period.last:
        content["period"] = {"last": job.period.last, "lag": job.period.lag}
    content.get("compute", {}).pop("address", None)
    for section, key in _places(content, _SHARED):
        section[key] = job.locate(section[key])
        if "://" not in section[key]:
            log.warning("%s is not shipped. Every node must see it at that path.", section[key])

    shipment = _Shipment(folder)
    for section, key in _places(content, _SHIPPED):
        location = job.locate(section[key])
        if "://" not in location and section[key] not in _WORDS:
            section[key] = location if key == "chips" else shipment.add(Path(location))
    (folder / "job.yaml").write_text(as_yaml(content), encoding="utf-8")
    return [_as_sent(option, word, shipment) for option, word in pairwise(["", *options])]


def _as_sent(option: str, word: str, shipment: _Shipment) -> str:
    """A word of the options, after the one before it."""
    if option in _SHIPPED_OPTIONS:
        if not Path(word).exists():
            raise JobError(f"{option} is {word}, and there is no such file.")
        return shipment.add(Path(word).resolve())
    if option in _WRITTEN_OPTIONS and "://" not in word:
        log.warning("%s is written on the cluster. Every node must see it at that path.", word)
        return Path(word).resolve().as_posix()
    return word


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
