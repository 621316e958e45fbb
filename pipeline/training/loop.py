"""The training loop that Presto and METEOR share.

`train` runs on the driver and `train_on_worker` on each worker. They talk through files in the run's folder.
"""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, Protocol

import safetensors.numpy
import torch
from torch import Tensor, nn

from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.job.training import Training
from prestomap.pipeline.runtime.progress import tally
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.train import WorkerContext, on_workers
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.records import Records
from prestomap.pipeline.storage.verify import require_whole
from prestomap.pipeline.training import checkpoints
from prestomap.pipeline.training.checkpoints import CHECKPOINT, History, Position
from prestomap.pipeline.training.curves import Curves

log = logging.getLogger(__name__)

PROGRESS = "progress.json"
WEIGHTS = "weights.safetensors"
RESULT = "result.json"
_PROGRESS_SECONDS = 2


class TrainingTask(Protocol):
    """What is to be learnt. Everything random in it follows from the step, so a resumed run repeats the lost one."""

    model: nn.Module
    steps: int
    validate_every: int

    @property
    def optimiser(self) -> torch.optim.Optimizer: ...

    def batches(self, start: int, worker: WorkerContext) -> Iterator[Any]:
        """What this worker needs of each global batch, from a step on."""

    def learn(self, batch: Any, step: int, worker: WorkerContext) -> Tensor:
        """Back-propagate this worker's part of the batch, and return its part of the loss."""

    def learning_rate(self, step: int, history: History) -> float:
        """0 ends the training."""

    def validate(self) -> dict[str, float]:
        """Figures on held-out data, among them `loss`."""

    def files(self) -> dict[str, bytes]:
        """The result: `WEIGHTS`, and any pictures."""


# Makes the task on a device, such as "cpu" or "cuda:0".
TaskFactory = Callable[[str], TrainingTask]


@dataclass(frozen=True)
class TrainingResult:
    """`validation` is the last one. `resumed_from` is the step that this run began at, or None if it was not needed."""

    steps: int
    workers: int
    validation: dict[str, float]
    resumed_from: int | None

    @classmethod
    def read(cls, folder: Output, resumed_from: int | None) -> "TrainingResult | None":
        saved = folder.read_json(RESULT)
        if saved is None:
            return None
        return cls(saved["steps"], saved["workers"], saved["validation"][-1], resumed_from)

    def summary(self) -> dict[str, Any]:
        summary = {
            "steps": self.steps,
            "workers": self.workers,
            "validation": self.validation,
            "trained_now": self.resumed_from is not None,
        }
        if self.resumed_from is not None:
            summary["resumed_from"] = self.resumed_from
        return summary


def train(
    run: Run, stage: str, make_task: TaskFactory, steps: int, settings: Training, folder: Output, data: Records
) -> TrainingResult:
    """Train to the end on Ray Train, from the folder's checkpoint if it has one. `data` lists what it learns from."""
    result = TrainingResult.read(folder, resumed_from=None)
    if result is not None and _has_weights(folder):
        log.info("%s: already done", stage)
        return result
    run.must_make(stage, f"`{stage}`: no model has been trained on this data with these settings")
    require_whole(data)

    folder.remove_file(RESULT)
    start = checkpoints.saved_step(folder)
    folder.remove_file(PROGRESS)
    work = partial(train_on_worker, make_task, folder, settings.checkpoint_seconds)
    with _showing_progress(stage, start, steps, folder):
        on_workers(run, work, settings.workers, folder.below("ray"))

    result = TrainingResult.read(folder, resumed_from=start)
    if result is None:
        raise _divergence_error(stage, folder)
    return result


def _has_weights(folder: Output) -> bool:
    def arrays(content: bytes) -> object:
        try:
            return safetensors.numpy.load(content)
        except safetensors.SafetensorError as error:
            raise ValueError(error) from None

    return folder.load(WEIGHTS, arrays) is not None


def publish(folder: Output, output: Output, name: str) -> bytes:
    """A finished folder's weights, which are also copied to their fixed name in the output."""
    content = folder.read(WEIGHTS) or b""
    if output.read(name) != content:
        output.write(name, content)
    return content


@contextmanager
def _showing_progress(stage: str, start: int, steps: int, folder: Output) -> Iterator[None]:
    """While the body runs, a thread counts the steps that the first worker reports in `PROGRESS`."""
    finished = threading.Event()
    with tally(stage, steps, "steps") as counts:

        def follow() -> None:
            is_last_look = False
            while not is_last_look:
                is_last_look = finished.wait(_PROGRESS_SECONDS)
                with suppress(OSError):
                    progress = folder.read_json(PROGRESS) or {}
                    steps_made = progress.get("step", start) - start
                    counts.add(made=steps_made - counts.made)

        counts.add(kept=start)
        follower = threading.Thread(target=copy_context().run, args=[follow], daemon=True)
        follower.start()
        try:
            yield
        finally:
            finished.set()
            follower.join()


def _divergence_error(stage: str, folder: Output) -> UnfinishedError:
    step = folder.read_json(PROGRESS)["step"]
    kept = f"The last good checkpoint is {folder.url(CHECKPOINT)}" if folder.exists(CHECKPOINT) else "No step was good"
    return UnfinishedError(f"{stage}: the loss was not finite at step {step}. {kept}. Lower `learning_rate`.")


def train_on_worker(make_task: TaskFactory, folder: Output, checkpoint_seconds: float, worker: WorkerContext) -> None:
    """A run whose loss stops being finite ends with no `RESULT`."""
    task = make_task(worker.device)
    position = checkpoints.restore(folder, task.model, task.optimiser)
    recorder = _Recorder(task, position, folder, checkpoint_seconds) if worker.rank == 0 else None

    for batch in task.batches(position.step, worker):
        rate = task.learning_rate(position.step, position.history)
        if rate == 0:
            break
        task.optimiser.zero_grad()
        worker_loss = task.learn(batch, position.step, worker)
        loss = _sum_over_workers(worker_loss, task.model, worker)
        if not math.isfinite(loss):
            if recorder:
                recorder.write_last_step()
            return
        # Saved before the update, since only now are these weights known to be good.
        if recorder:
            recorder.checkpoint_if_due()

        _update(task.optimiser, rate)
        position.step += 1
        figures = {}
        if position.step % task.validate_every == 0 or position.step == task.steps:
            figures = _validate(task, worker)
            position.history.append(figures | {"step": position.step})
        if recorder:
            recorder.note_step(loss, rate, figures)

    if recorder:
        recorder.write_last_step()
        if math.isfinite(position.history[-1]["loss"]):
            recorder.write_result(worker.size)


class _Recorder:
    """Writes all of a run's files. Only the first worker has one."""

    def __init__(self, task: TrainingTask, position: Position, folder: Output, checkpoint_seconds: float) -> None:
        self._task = task
        self._position = position
        self._folder = folder
        self._checkpoint_seconds = checkpoint_seconds
        self._curves = Curves(folder)
        self._checkpoint_time = -math.inf
        self._progress_time = -math.inf

    def checkpoint_if_due(self) -> None:
        if monotonic() - self._checkpoint_time >= self._checkpoint_seconds:
            checkpoints.save(self._folder, self._task.model, self._task.optimiser, self._position)
            self._curves.flush()
            self._checkpoint_time = monotonic()

    def note_step(self, loss: float, rate: float, validation: dict[str, float]) -> None:
        step = self._position.step
        self._curves.add("training/loss", loss, step)
        self._curves.add("training/learning_rate", rate, step)
        for name, value in validation.items():
            self._curves.add(f"validation/{name}", value, step)
        if monotonic() - self._progress_time > _PROGRESS_SECONDS:
            self._folder.write_json(PROGRESS, {"step": step, "loss": loss})
            self._progress_time = monotonic()

    def write_last_step(self) -> None:
        self._folder.write_json(PROGRESS, {"step": self._position.step})

    def write_result(self, workers: int) -> None:
        self._curves.flush()
        for name, content in self._task.files().items():
            self._folder.write(name, content)
        result = {"steps": self._position.step, "workers": workers, "validation": self._position.history}
        self._folder.write_json(RESULT, result)


def _sum_over_workers(loss: Tensor, model: nn.Module, worker: WorkerContext) -> float:
    """Sum the workers' gradients in place, and return the whole loss: NaN if any gradient is not finite.

    DistributedDataParallel cannot do this, as it sees no gradient that comes through `torch.func`.
    """
    parameters = list(model.parameters())
    pieces = []
    for parameter in parameters:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        pieces.append(gradient.flatten())
    # The gradients and then the loss, as one message.
    message = torch.cat([*pieces, loss.detach().reshape(1)])
    if worker.size > 1:
        torch.distributed.all_reduce(message)
    gradients = message[:-1].split([parameter.numel() for parameter in parameters])
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.view_as(parameter)
    return float(message[-1]) if message.isfinite().all() else math.nan


def _update(optimiser: torch.optim.Optimizer, rate: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = rate
    optimiser.step()


def _validate(task: TrainingTask, worker: WorkerContext) -> dict[str, float]:
    """The first worker's figures, so that all change the rate and stop at the same step."""
    message = [task.validate() if worker.rank == 0 else {}]
    if worker.size > 1:
        torch.distributed.broadcast_object_list(message)
    return message[0]
