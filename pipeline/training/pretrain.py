"""Pretrain: Presto's masked autoencoding on a sample set."""

import logging
import math
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from prestomap.models.errors import ModelError
from prestomap.models.fusing import unfused
from prestomap.models.modules import arrays_of, loaded, mixed, seeded, to_device
from prestomap.models.presto import objective
from prestomap.models.presto.config import INPUTS, EncoderConfig
from prestomap.models.presto.decoder import Autoencoder
from prestomap.models.presto.masking import Draws, hide
from prestomap.models.presto.objective import Masked
from prestomap.models.presto.tokens import Inputs
from prestomap.models.presto.weights import Weights
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import divide_up
from prestomap.pipeline.job.training import Pretrain
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.train import WorkerContext
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.training import loop, shards
from prestomap.pipeline.training.checkpoints import History
from prestomap.pipeline.training.pools import PoolKey, Pools, Share
from prestomap.pipeline.training.sample_set import SampleSet
from prestomap.pipeline.training.samples import make_samples
from prestomap.pipeline.training.shards import Rows
from prestomap.pipeline.training.weights import load_weights

log = logging.getLogger(__name__)

_ATTENTION_HEAD_WIDTH = 16
# A batch goes through in parts: small enough for a CPU's cache, and for a GPU's memory.
_PART_SIZE = {"cpu": 64, "cuda": 4096}
_VALIDATION_SIZE = {"cpu": 1024, "cuda": 32_768}
_MOST_VALIDATIONS = 20
_FEWEST_STEPS_TO_FUSE = {"cpu": math.inf, "cuda": 4000}
# Seeds the validation batch's masks. No training step has this number.
_VALIDATION_STEP = -1
_PICTURED_CHANNELS = ("VV", "B04", "B08", "B11", "NDVI")
_PICTURED_PIXELS = 5


def pretrain(cube: Cube) -> Weights:
    return pretrain_on(cube.run, make_samples(cube))


def pretrain_on(run: Run, samples: SampleSet) -> Weights:
    """Each set of samples and settings has a folder of its own, so that a change of mind loses no training."""
    settings = run.job.pretrain
    start = load_weights(run.job, settings.start_from) if settings.start_from else None
    inputs = {
        "the samples": samples.manifest["fingerprint"],
        "`pretrain`": settings.model_dump(exclude={"workers", "checkpoint_seconds", "start_from"}),
        "`pretrain.start_from`": start.fingerprint() if start else None,
    }
    folder = run.output.below(f"pretrain/{Provenance.of(inputs, redone=run.redo.mark('pretrain')).fingerprint}")
    make_task = partial(Pretraining, settings, start, samples)
    result = loop.train(run, "pretrain", make_task, make_task("cpu").steps, settings, folder, samples.records)

    content = loop.publish(folder, run.output, names.PRETRAINED)
    log.info(
        "pretrain: on held-out sites the squared error is %.4f; filling with the mean gives %.4f",
        result.validation["mse"],
        result.validation["mean_fill_mse"],
    )
    run.result.stages["pretrain"] = result.summary() | {
        "folder": folder.root,
        "encoder": run.output.url(names.PRETRAINED),
    }
    return Weights.from_bytes(content, folder.url(loop.WEIGHTS))


class DecodedRows(NamedTuple):
    """Samples on a device, with the fields and units of a `Series`."""

    values: Tensor
    landcover: Tensor
    months: Tensor
    latlon: Tensor


def decode(rows: Rows, device: torch.device) -> DecodedRows:
    """Samples go to the device packed, and are decoded there."""
    packed = to_device(rows["values"], torch.int16, device)
    values = packed * to_device(shards.SCALES, torch.float32, device)
    values.masked_fill_(packed == shards.MISSING, torch.nan)
    landcover = to_device(rows["landcover"], torch.int16, device).long()
    # January is 1 in a file, and 0 in a series.
    first_month = to_device(rows["first_month"], torch.int16, device) - 1
    months = (first_month[:, None] + torch.arange(values.shape[1], device=device)) % 12
    latlon = np.column_stack([rows["latitude"], rows["longitude"]])
    return DecodedRows(values, landcover, months, to_device(latlon, torch.float64, device))


class _PoolSteps(NamedTuple):
    """The steps whose batches come from one pool."""

    key: PoolKey
    steps: range


class Pretraining:
    """The `loop.TrainingTask`."""

    def __init__(self, settings: Pretrain, start: Weights | None, samples: SampleSet, device: str) -> None:
        self.settings = settings
        self.samples = samples
        self.device = torch.device(device)
        self.config = _encoder_config(settings, start)
        self.network = _initial_network(self.config, settings, start)
        self.model: nn.Module = self.network.to(self.device)
        self.pools = samples.pools("training", settings.seed)
        self.schedule = _schedule(self.pools, settings)
        self.steps = self.schedule[-1].steps.stop
        validations = min(settings.epochs, _MOST_VALIDATIONS)
        self.validate_every = divide_up(self.steps, validations)
        if self.steps >= _FEWEST_STEPS_TO_FUSE[self.device.type]:
            self.network.fuse()

    @cached_property
    def optimiser(self) -> torch.optim.Optimizer:
        return objective.adamw(self.model, self.settings.learning_rate, self.settings.weight_decay)

    def learning_rate(self, step: int, history: History) -> float:
        return self.settings.learning_rate * objective.schedule(step, self.steps, self.settings.warmup)

    def batches(self, start: int, worker: WorkerContext) -> Iterator[Share]:
        remaining = [pool for pool in self.schedule if pool.steps.stop > start]
        shares = self.pools.stream([pool.key for pool in remaining], worker)
        for pool, share in zip(remaining, shares, strict=True):
            already_learnt = max(0, start - pool.steps.start)
            yield from islice(share.split(len(pool.steps)), already_learnt, None)

    def learn(self, batch: Share, step: int, worker: WorkerContext) -> Tensor:
        """Masks and weights are those of the global batch, so the update does not depend on the number of workers."""
        masked = self._masked(batch, step)
        targets = masked.targets()
        if worker.size > 1:
            torch.distributed.all_reduce(targets)
        loss_weights = objective.loss_weights(targets)
        total = torch.zeros((), device=self.device)
        for part in self._parts(len(batch.rows)):
            with mixed(self.settings.precision, self.device):
                errors = masked.take(part).errors(self.network)
                loss = (errors * loss_weights).sum()
            loss.backward()
            total += loss.detach()
        return total

    @torch.no_grad()
    @unfused()
    def validate(self) -> dict[str, float]:
        batch = self._validation_batch
        with mixed(self.settings.precision, self.device):
            part_errors = [batch.take(part).errors(self.network) for part in self._parts(len(batch.visible))]
            errors = torch.stack(part_errors).sum(0)
        terms = errors * objective.loss_weights(batch.targets())
        return {"loss": float(terms.sum()), "mse": float(terms[0]), "mean_fill_mse": self._mean_fill_mse}

    def files(self) -> dict[str, bytes]:
        weights = Weights(self.config, arrays_of(self.network.encoder), decoder=arrays_of(self.network.decoder))
        return {loop.WEIGHTS: weights.to_bytes(), "reconstructions.png": self._draw_reconstructions()}

    def _inputs(self, rows: Rows) -> Inputs:
        return Inputs.from_physical(*decode(rows, self.device))

    def _masked(self, batch: Share, step: int) -> Masked:
        seed = int(fingerprint(self.settings.seed, step)[:15], 16)
        generator = torch.Generator(self.device).manual_seed(seed)
        draws = Draws(generator, batch.size, to_device(batch.places, torch.int64, self.device))
        inputs = objective.random_window(self._inputs(batch.rows), draws)
        months = inputs.values.shape[1]
        hidden = hide(inputs.present(), months, draws, self.settings.mask_ratio, self.settings.strategies)
        return Masked.of(inputs, hidden)

    def _parts(self, rows: int) -> Iterator[slice]:
        size = _PART_SIZE[self.device.type]
        for first in range(0, rows, size):
            yield slice(first, first + size)

    def _first_rows(self, pools: Pools) -> Rows:
        return pools.load(PoolKey(epoch=0, number=0)).rows[: _VALIDATION_SIZE[self.device.type]]

    @cached_property
    def _validation_batch(self) -> Masked:
        rows = self._first_rows(self.samples.pools("validation"))
        return self._masked(Share.whole(rows), _VALIDATION_STEP)

    @cached_property
    def _mean_fill_mse(self) -> float:
        """The error of filling the validation batch with each channel's training mean."""
        training_values = self._inputs(self._first_rows(self.pools)).values
        channel_means = training_values.nanmean((0, 1)).nan_to_num()
        batch = self._validation_batch
        errors = batch.inputs.values - channel_means
        return float(errors[batch.values].square().mean())

    @torch.no_grad()
    @unfused()
    def _draw_reconstructions(self) -> bytes:
        from prestomap.pipeline.training.pictures import draw_reconstructions

        batch = self._validation_batch.take(slice(_PICTURED_PIXELS))
        predicted, _ = self.network(batch.inputs, batch.visible)
        columns = [INPUTS.index(name) for name in _PICTURED_CHANNELS]
        return draw_reconstructions(
            truth=batch.inputs.values[..., columns].cpu().numpy(),
            predicted=predicted[..., columns].cpu().numpy(),
            hidden=batch.values[..., columns].cpu().numpy(),
            channels=_PICTURED_CHANNELS,
        )


def _encoder_config(settings: Pretrain, start: Weights | None) -> EncoderConfig:
    if start:
        return start.config
    return EncoderConfig(settings.width, settings.depth, settings.width // _ATTENTION_HEAD_WIDTH)


def _initial_network(config: EncoderConfig, settings: Pretrain, start: Weights | None) -> Autoencoder:
    """Random, but for what `start` holds: an encoder, and perhaps a decoder."""
    with seeded(settings.seed):
        network = Autoencoder(config, settings.decoder_depth)
    if not start:
        return network
    loaded(network.encoder, start.arrays)
    if start.decoder:
        if start.decoder.keys() != network.decoder.state_dict().keys():
            raise ModelError(
                f"`pretrain.decoder_depth` is {settings.decoder_depth}, and the decoder in `start_from` has "
                f"another. Make them equal."
            )
        loaded(network.decoder, start.decoder)
    return network


def _schedule(pools: Pools, settings: Pretrain) -> list[_PoolSteps]:
    """Every pool of every epoch, in order."""
    schedule = []
    first_step = 0
    for epoch in range(settings.epochs):
        for number, rows in enumerate(pools.sizes(epoch)):
            batches = max(1, round(rows / settings.batch))
            schedule.append(_PoolSteps(PoolKey(epoch, number), range(first_step, first_step + batches)))
            first_step += batches
    return schedule
