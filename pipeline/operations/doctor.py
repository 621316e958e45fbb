"""`doctor`: try everything that a job depends on, and say what to mend."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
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
from prestomap.pipeline.runtime.progress import counted
from prestomap.pipeline.runtime.run import Result, Run
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output
from prestomap.stac.privacy import public_url, redact
from prestomap.stac.probe import probe

_ATTEMPTS = 3
# It returns what it found, or raises.
Trial = Callable[[], str]


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    finding: str

    def __str__(self) -> str:
        return f"{'ok  ' if self.ok else 'FAIL'}  {self.name:<10}  {self.finding}"


def doctor(job: JobLike) -> list[Check]:
    """One check for each source and label file, then the output, the weights and Ray. A failure stops no other.

    What works here is tried again by a worker, whose machine may have other credentials, routes and disks.
    """
    job = as_job(job)
    region = read_region(job)
    network = job.network.model_copy(update={"attempts": min(job.network.attempts, _ATTEMPTS)})
    sources: dict[str, Trial] = {
        kind: partial(probe, source, region, job.period.each_month, network, resolution=job.grid.resolution)
        for kind, source in job.located_sources().items()
    }
    trials = sources | {
        f"maps.{name}": partial(_labels, job, name) for name, spec in job.maps.items() if spec.labels or spec.series
    }
    trials |= {"output": partial(_output, job), "weights": partial(_weights, job)}
    checks = {name: _attempt(name, trial) for name, trial in trials.items()}
    working = {name: trial for name, trial in sources.items() if checks[name].ok}
    with closing(Cluster(job.compute)) as cluster:
        checks["ray"] = _attempt("ray", partial(_ray, job, cluster, working, checks["output"].ok))
        if checks["ray"].ok and job.compute.gpu is not False and (job.compute.gpu or cluster.total("GPU")):
            checks["gpu"] = _attempt("gpu", partial(_gpu, cluster))
    return list(checks.values())


def _attempt(name: str, trial: Trial) -> Check:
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
    with _trial_file(output) as (folder, name):
        _answer(folder, name)
    return f"{output.root} can be written"


@contextmanager
def _trial_file(output: Output) -> Iterator[tuple[Output, str]]:
    """Its folder and name. On a disk it goes in the nearest folder that there is, so that none is left behind."""
    if output.is_local:
        output = Output(str(next(path for path in (Path(output.root), *Path(output.root).parents) if path.exists())))
    name = f"{names.MARKER}.{uuid.uuid4().hex}"
    output.write(name, b"trial")
    try:
        yield output, name
    finally:
        output.remove_file(name)


def _answer(folder: Output, name: str) -> str:
    if folder.read(name) != b"trial":
        raise JobError(
            f"{folder.root} does not give back what was written to it. "
            "Check its permissions, and that every node has it."
        )
    folder.write(name, b"answer")
    return "it can be written"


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
class _TrialTask(Task[None, list[Check]]):
    trials: Mapping[str, Trial]

    def describe(self, result: str) -> str:
        return "A worker"

    def run(self, shared: None) -> list[Check]:
        return [_attempt(name, trial) for name, trial in self.trials.items()]


def _ray(job: Job, cluster: Cluster, sources: Mapping[str, Trial], with_output: bool) -> str:
    output = Output(job.locate(job.output))
    run = Run(job, output, grid_of(job), cluster, Result(output.root))
    step = Step("doctor", 1, "task", quiet=True, work=Work.ON_RAY, advice="Install this release on every node.")
    checks: list[Check] = []
    with ExitStack() as stack:
        trials = dict(sources)
        if with_output:
            trials["output"] = partial(_answer, *stack.enter_context(_trial_file(output)))
        run_tasks(run, step, [_TrialTask(trials)], collect=lambda _, found: checks.extend(found))
    failures = [f"{check.name} works here but not on a worker: {check.finding}" for check in checks if not check.ok]
    if failures:
        raise JobError(" ".join(failures))
    size = f"{cluster.total('CPU'):g} CPUs and {cluster.total('GPU'):g} GPUs"
    return f"a worker tried {', '.join(trials) or 'nothing'} too; the cluster has {size}"


def _gpu(cluster: Cluster) -> str:
    gpu = cluster.gpu
    if gpu is None:
        return "it cannot be used, so CPUs do its work"
    feeders = counted(gpu.feeders(cluster.cores_per_gpu), "core")
    return f"{gpu.name} ran the encoder at {gpu.pixels_per_second:,.0f} pixels a second, and will be fed by {feeders}"
