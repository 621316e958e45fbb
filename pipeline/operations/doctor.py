"""`doctor`: try everything that a job depends on, and say what to mend."""

import tempfile
import uuid
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from prestomap.errors import PrestomapError
from prestomap.pipeline import wording
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.load import JobLike, as_job
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.of_map import labels_of_map
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.labels.region import grid_of, read_region
from prestomap.pipeline.labels.values import SEVERAL
from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.run import Result, Run
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output
from prestomap.stac.privacy import public_url, redact
from prestomap.stac.probe import probe

_ATTEMPTS = 3


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    finding: str

    def __str__(self) -> str:
        return f"{'ok  ' if self.ok else 'FAIL'}  {self.name:<10}  {self.finding}"


def doctor(job: JobLike) -> list[Check]:
    """One check for each source and label file, then the output, the weights and Ray. A failure stops no other."""
    job = as_job(job)
    region = read_region(job)
    network = job.network.model_copy(update={"attempts": min(job.network.attempts, _ATTEMPTS)})
    trials: dict[str, Callable[[], str]] = {
        kind: partial(probe, source, region, job.period.each_month, network, resolution=job.grid.resolution)
        for kind, source in job.located_sources().items()
    }
    trials |= {
        f"maps.{name}": partial(_labels, job, name) for name, spec in job.maps.items() if spec.labels or spec.series
    }
    trials |= {"output": partial(_output, job), "weights": partial(_weights, job), "ray": partial(_ray, job)}
    return [_attempt(name, trial) for name, trial in trials.items()]


def _attempt(name: str, trial: Callable[[], str]) -> Check:
    try:
        return Check(name, True, trial())
    except PrestomapError as error:
        return Check(name, False, str(error))
    except Exception as error:  # Storage clients and Ray each have their own, and the other checks are still wanted.
        return Check(name, False, f"{type(error).__name__}: {redact(error)}. Check its address and credentials.")


def _labels(job: Job, name: str) -> str:
    labels = labels_of_map(name, job, grid_of(job), output=None)
    finding = f"{len(labels.pixels):,} labelled pixels"
    if labels.classes:
        finding += f" of {len(labels.classes)} classes"
    lone_classes = _classes_in_one_field(labels) if name in job.pixel_maps else []
    if lone_classes:
        finding += (
            f". Only one field or place has {wording.some(lone_classes)}. Such a class is mapped, but cannot be "
            "validated: label it in several places."
        )
    return finding


def _classes_in_one_field(labels: Labels) -> list[str]:
    if not labels.classes:
        return []
    pixels = labels.pixels[["value", "group"]].drop_duplicates()
    if labels.task == "multilabel":
        pixels = pixels.assign(value=pixels["value"].str.split(SEVERAL)).explode("value")
    fields = pixels.groupby("value")["group"].nunique()
    return [name for name in labels.classes if fields[name] == 1]


def _output(job: Job) -> str:
    output = Output(job.locate(job.output))
    output.format_version()
    if output.is_local:  # The trial is to leave no folder behind.
        nearest = next(folder for folder in (Path(output.root), *Path(output.root).parents) if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    else:
        name = f"{names.MARKER}.{uuid.uuid4().hex}"
        output.write(name, b"trial")
        content = output.read(name)
        output.remove_file(name)
        if content != b"trial":
            raise JobError(f"{output.root} does not give back what is written to it. Check its permissions.")
    return f"{output.root} can be written"


def _weights(job: Job) -> str:
    from prestomap.pipeline.methods.meteor.method import MeteorMethod  # These import torch.
    from prestomap.pipeline.training.weights import load_weights

    MeteorMethod(job, {})
    if job.maps and not job.may_use_encoder:
        return "METEOR's are in order" if job.meteor_maps else "none are needed: the maps use no encoder"
    if job.model.encoder:
        return f"none are needed: the job has its own encoder, of width {job.model.encoder.width}"
    written = job.pretrain.start_from if job.model.weights == "pretrain" else job.model.weights
    if written is None:
        return "none are needed: the job pre-trains its own from scratch"
    config = load_weights(job, written).config
    return f"{public_url(written)}: {config.depth} blocks of width {config.width}"


@dataclass(frozen=True)
class _TrialTask(Task[Job, None]):
    def describe(self, result: str) -> str:
        return "A worker"

    def run(self, shared: Job) -> None:
        for source in shared.located_sources().values():
            if source.catalog and "://" not in source.catalog:
                Path(source.catalog).stat()


def _ray(job: Job) -> str:
    advice = "Install this release on every node, and keep the sources and the output where all can reach them."
    output = Output(job.locate(job.output))
    with closing(Cluster(job.compute)) as cluster:
        run = Run(job, output, grid_of(job), cluster, Result(output.root))
        run_tasks(run, Step("doctor", 1, "task", quiet=True, work=Work.ON_RAY, advice=advice), [_TrialTask()], job)
        return f"a task ran; the cluster has {cluster.total('CPU'):g} CPUs and {cluster.total('GPU'):g} GPUs"
