"""Metatrain: teach METEOR to adapt, on tasks drawn from a set of chips."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from prestomap.models.meteor import objective
from prestomap.models.meteor.network import network_input
from prestomap.models.meteor.weights import MeteorWeights
from prestomap.models.modules import arrays_of
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.job.training import Metatrain
from prestomap.pipeline.runtime.train import WorkerContext
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.training import loop
from prestomap.pipeline.training.checkpoints import History
from prestomap.pipeline.training.chip_sets import ChipSet, make_chip_set

log = logging.getLogger(__name__)

_VALIDATION_BATCHES = 8
_REMOTE_READERS = 16
# A square has this many flips and rotations.
_ORIENTATIONS = 8


class _Split(IntEnum):
    """The number is part of each task's seed."""

    TRAINING = 0
    VALIDATION = 1


def metatrain(cube: Cube) -> MeteorWeights:
    run = cube.run
    settings = run.job.metatrain
    chips = make_chip_set(cube)
    inputs = {
        "the chips": chips.fingerprint,
        "`metatrain`": settings.model_dump(exclude={"workers", "checkpoint_seconds", "chips"}),
    }
    folder = run.output.below(f"metatrain/{Provenance.of(inputs, redone=run.redo.mark('metatrain')).fingerprint}")
    make_task = partial(Metatraining, settings, chips)
    result = loop.train(run, "metatrain", make_task, settings.iterations, settings, folder, chips.records)

    content = loop.publish(folder, run.output, names.METATRAINED)
    log.info("metatrain: on held-out tasks the loss is %.3f", result.validation["loss"])
    run.result.stages["metatrain"] = result.summary() | {
        "folder": folder.root,
        "network": run.output.url(names.METATRAINED),
        "chips": chips.table["label"].value_counts().to_dict(),
    }
    return MeteorWeights.from_bytes(content, folder.url(loop.WEIGHTS))


class Metatraining:
    """The `loop.TrainingTask`. A task follows from its step and number, so it is the same for any number of workers."""

    def __init__(self, settings: Metatrain, chips: ChipSet, device: str) -> None:
        self.settings = settings
        self.chips = chips
        self.device = device
        self.network = MeteorWeights.untrained(settings.seed, chips.bands, settings.width).network()
        self.model: nn.Module = self.network.to(device)
        self.steps = settings.iterations
        self.validate_every = settings.cycle
        # A task takes `shots` chips of a class to adapt on, and as many to be tested on.
        self.chips_per_class = 2 * settings.shots
        self.regions = {split: chips.regions(split is _Split.VALIDATION, self.chips_per_class) for split in _Split}

    @cached_property
    def optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.model.parameters(), self.settings.learning_rate, fused=True)

    def learning_rate(self, step: int, history: History) -> float:
        losses = [validation["loss"] for validation in history]
        return self.settings.learning_rate * objective.schedule(losses)

    def batches(self, start: int, worker: WorkerContext) -> Iterator[int]:
        """Only the steps: each worker draws its own tasks."""
        return iter(range(start, self.steps))

    def learn(self, batch: int, step: int, worker: WorkerContext) -> Tensor:
        task_numbers = range(worker.rank, self.settings.tasks, worker.size)
        total = torch.zeros((), device=self.device)
        for loss in self._losses(_Split.TRAINING, step, task_numbers):
            share = loss / self.settings.tasks
            share.backward()
            total += share.detach()
        return total

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        losses = []
        for step in range(_VALIDATION_BATCHES):
            for loss in self._losses(_Split.VALIDATION, step, range(self.settings.tasks)):
                losses.append(float(loss))
        return {"loss": float(np.mean(losses))}

    def files(self) -> dict[str, bytes]:
        settings = self.settings
        weights = MeteorWeights(arrays_of(self.network), self.chips.bands, settings.algorithm, settings.step_size)
        return {loop.WEIGHTS: weights.to_bytes()}

    def _losses(self, split: _Split, step: int, task_numbers: range) -> Iterator[Tensor]:
        """The next tasks are read while this one is learnt."""
        algorithm = self.settings.algorithm
        second_order = algorithm == "maml" and split is _Split.TRAINING
        with ThreadPoolExecutor(1 if self.chips.folder.is_local else _REMOTE_READERS) as readers:
            for task in readers.map(partial(self._draw_task, split, step), task_numbers):
                if algorithm == "protonet":
                    yield objective.prototype_loss(self.network, task)
                else:
                    yield objective.maml_loss(self.network, task, self.settings.step_size, second_order)

    def _draw_task(self, split: _Split, step: int, number: int) -> objective.Task:
        """Chips of up to `ways` classes, all from one region."""
        rng = np.random.default_rng([self.settings.seed, split.value, step, number])
        regions = self.regions[split]
        files_by_class = regions[rng.integers(len(regions))]
        chips = []
        for class_index in rng.permutation(len(files_by_class))[: self.settings.ways]:
            files = files_by_class[class_index]
            for file_index in rng.choice(len(files), self.chips_per_class, replace=False):
                chips.append(self._random_view(files[file_index], rng))
        inputs = network_input(torch.stack(chips).to(self.device), self.chips.bands)
        support, query = inputs.unflatten(0, (-1, 2, self.settings.shots)).unbind(1)
        return objective.Task(support, query)

    def _random_view(self, file: str, rng: np.random.Generator) -> Tensor:
        """(band, y, x): a square from anywhere in a chip, in any orientation."""
        pixels = torch.from_numpy(self.chips.read(file))
        _, height, width = pixels.shape
        side = min(self.settings.chip or height, height, width)
        row, column = rng.integers([height - side + 1, width - side + 1])
        square = pixels[:, row : row + side, column : column + side]
        return objective.turned(square, int(rng.integers(_ORIENTATIONS)))
