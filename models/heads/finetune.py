"""Fine-tune the whole of Presto with a linear layer, stopping early on held-out places."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from prestomap.models.card import ModelCard
from prestomap.models.errors import ModelError
from prestomap.models.heads.blocks import FOLDS
from prestomap.models.heads.estimators import Linear, Scaler, activate
from prestomap.models.heads.features import Features
from prestomap.models.heads.head import Head, Member
from prestomap.models.heads.out_of_fold import Fit, OutOfFold
from prestomap.models.heads.training import TrainingSet
from prestomap.models.modules import arrays_of, mixed, torch_threads
from prestomap.models.presto.embed import PrestoEncoder
from prestomap.models.presto.objective import adamw
from prestomap.models.presto.tokens import Inputs
from prestomap.models.presto.weights import Weights
from prestomap.models.series import Series

_RATE = 3e-4
_DECAY = 0.05
_BATCH = 64
_PATIENCE = 10
_MOST_EPOCHS = 60
_LONGEST_EPOCH = 8192
_MOST_VALIDATED = 2048
_IMAGES_IN_A_BATCH = 16
_PIXELS_OF_AN_IMAGE = 16
# Embeddings end in a norm. They are shrunk by this, so that the scaler's limit never cuts them.
_SHRINKING = 16


def finetune(presto: PrestoEncoder, series: Series, training: TrainingSet, seed: int = 0, assess: bool = True) -> Fit:
    """`series` has a pixel for each sample, or for images the same number of pixels for each, image after image.

    It is calibrated on the fold that stopped it. Its accuracy is that of a second encoder, fine-tuned without one
    more fold and scored on that.
    """
    if len(training.blocks) < FOLDS:
        raise ModelError(
            f"Fine-tuning stops on held-out places, and the labels lie in only {len(training.blocks)} blocks. "
            "Spread more labels over the region, or use `head: auto`."
        )
    training.check_classes()
    folds = training.folds(seed) if training.can_be_validated else training.blocks.folds(training.strata, seed)
    trainer = _Trainer(presto, series, training, seed)
    is_assessed = assess and training.can_be_validated
    networks = trainer.train_each([folds > 0, folds > 1] if is_assessed else [folds > 0], validation=folds == 0)
    head = trainer.head(networks[0])
    validation = trainer.predict(networks[0], folds == 0)
    if not is_assessed:
        return Fit(head, training, folds, validation)
    return Fit(head, training, folds, validation, trainer.predict(networks[1], folds <= 1), scored_folds=(1,))


class _PrestoWithLinear(nn.Module):
    """For samples of so many `pixels` each. Of an image, the linear layer reads the embeddings' mean and deviation."""

    def __init__(self, weights: Weights, outputs: int, pixels: int) -> None:
        super().__init__()
        self.encoder = weights.encoder()
        self.pixels = pixels
        self.linear = nn.Linear(weights.config.width * (1 if pixels == 1 else 2), outputs)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, inputs: Inputs, samples: Tensor, pixels: Tensor | None = None) -> Tensor:
        """(sample, output) for some samples of the inputs, from all of their pixels or from some."""
        if pixels is None:
            pixels = torch.arange(self.pixels, device=samples.device)
        batch = inputs.take((samples[:, None] * self.pixels + pixels).flatten())
        tokens, _, real = self.encoder.padded(batch, batch.present())
        mean_token = (tokens * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        embeddings = self.encoder.norm(mean_token).float()
        if self.pixels > 1:
            variance, mean = torch.var_mean(embeddings.unflatten(0, (-1, len(pixels))), dim=1, correction=0)
            embeddings = torch.cat([mean, (variance + 1e-10).sqrt()], dim=1)
        with torch.autocast(samples.device.type, enabled=False):
            outputs: Tensor = self.linear(embeddings)
        return outputs


class _Trainer:
    """Holds the samples on the device. A regression's targets are standardised there."""

    def __init__(self, presto: PrestoEncoder, series: Series, training: TrainingSet, seed: int) -> None:
        self.presto = presto
        self.training = training
        self.seed = seed
        self._is_unwanted = False
        self.inputs = Inputs.of(series, presto.device)
        self.device = self.inputs.values.device
        self.pixels = len(series) // len(training.targets)
        is_regression = training.task == "regression"
        self.centre = float(training.targets.mean()) if is_regression else 0
        self.scale = float(training.targets.std()) if is_regression else 1
        self.targets = torch.tensor((training.targets - self.centre) / self.scale, device=self.device)
        self.sample_weights = torch.tensor(training.weights(), dtype=torch.float32, device=self.device)

    def train_each(self, trains: Sequence[NDArray[np.bool_]], validation: NDArray[np.bool_]) -> list[_PrestoWithLinear]:
        """On a CPU they are trained side by side, and share its threads."""
        at_once = len(trains) if self.device.type == "cpu" else 1
        with torch_threads(at_once, each=max(1, torch.get_num_threads() // at_once)) as pool:
            try:
                return list(pool.map(partial(self._train, validation=validation), trains))
            finally:
                self._is_unwanted = True  # After Ctrl-C, the threads must not train on.

    def _train(self, train: NDArray[np.bool_], validation: NDArray[np.bool_]) -> _PrestoWithLinear:
        """The network at the epoch where it did best on the `validation` samples."""
        rng = np.random.default_rng(self.seed)
        network = _PrestoWithLinear(self.presto.weights, self.targets.shape[1], self.pixels).to(self.device)
        # The running mean of the weights is what is validated and kept: it is far less noisy than the last step's.
        averaged: Any = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        optimiser = adamw(network, _RATE, _DECAY, (0.9, 0.999))
        validation_rows = rng.permutation(np.flatnonzero(validation))[:_MOST_VALIDATED]
        batch_size = _BATCH if self.pixels == 1 else _IMAGES_IN_A_BATCH

        best = network
        lowest_loss = np.inf
        epochs_since_best = 0
        for _ in range(_MOST_EPOCHS):
            rows = rng.permutation(np.flatnonzero(train))[:_LONGEST_EPOCH]
            for batch in torch.tensor(rows, device=self.device).split(batch_size):
                if self._is_unwanted:
                    return best
                pixels = torch.tensor(rng.permutation(self.pixels)[:_PIXELS_OF_AN_IMAGE], device=self.device)
                with mixed(self.presto.precision, self.device):
                    outputs = network(self.inputs, batch, pixels)
                optimiser.zero_grad()
                self._loss(outputs, batch).backward()
                optimiser.step()
                averaged.update_parameters(network)

            loss = float(self._loss(self._outputs(averaged.module, validation_rows), validation_rows))
            epochs_since_best += 1
            if loss < lowest_loss:
                best = copy.deepcopy(averaged.module)
                lowest_loss = loss
                epochs_since_best = 0
            if epochs_since_best == _PATIENCE:
                break
        return best

    def predict(self, network: _PrestoWithLinear, chosen: NDArray[np.bool_]) -> OutOfFold:
        rows = np.flatnonzero(chosen)
        in_target_units = self._outputs(network, rows).cpu().numpy() * self.scale + self.centre
        outputs = activate(in_target_units, self.training.task)
        limits = self.training.limits()
        return OutOfFold(rows, outputs.clip(*limits) if limits else outputs)

    def head(self, network: _PrestoWithLinear) -> Head:
        """The network as a head with its own encoder. Its linear layer gives the targets' own units."""
        training = self.training
        layer: dict[str, Features] = arrays_of(network.linear)
        linear = Linear(layer["weight"].T * self.scale * _SHRINKING, layer["bias"] * self.scale + self.centre)
        width = len(linear.weight)
        columns = width + training.series_features.shape[1]
        scaler = Scaler(np.zeros(columns, np.float32), np.full(columns, 1 / _SHRINKING, np.float32))
        card = ModelCard(
            task=training.task,
            classes=training.classes,
            architecture="finetune",
            features="embedding",
            feature_count=columns,
        )
        finetuned = Weights(self.presto.weights.config, arrays_of(network.encoder))
        return Head(card, scaler, (Member(linear, width),), training.limits(), finetuned=finetuned)

    @torch.no_grad()
    def _outputs(self, network: nn.Module, rows: NDArray[np.intp]) -> Tensor:
        batches = torch.tensor(rows, device=self.device).split(_BATCH)
        with mixed(self.presto.precision, self.device):
            return torch.cat([network(self.inputs, batch) for batch in batches])

    def _loss(self, outputs: Tensor, rows: Any) -> Tensor:
        targets = self.targets[rows]
        if self.training.task == "classification":
            losses = functional.cross_entropy(outputs, targets, reduction="none")
        elif self.training.task == "regression":
            losses = functional.huber_loss(outputs, targets, reduction="none").mean(1)
        else:
            losses = functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none").mean(1)
        return (losses * self.sample_weights[rows]).mean()
