"""Adapt METEOR to a few labelled chips: a copy for each class, one against all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from prestomap.models import tensor_file
from prestomap.models.card import METEOR_ARCHITECTURE, Adaptation, ModelCard
from prestomap.models.encoder import usable
from prestomap.models.errors import ModelError
from prestomap.models.meteor.network import SMALLEST_CHIP, Network, Parameters, network_input
from prestomap.models.meteor.objective import stepped, turned
from prestomap.models.meteor.weights import MeteorWeights
from prestomap.models.modules import Precision, mixed, repeatable_convolutions
from prestomap.models.series import RADAR
from prestomap.models.tensor_file import below, nest

UNLABELLED = -1
STEPS = 20
BATCH = 8
# Predictions go in batches of one size, so that no chip's rounding depends on how many came with it.
_CHIPS_AT_ONCE = {"cpu": 4, "cuda": 128}

Activation = Literal["softmax", "sigmoid"]


class Meteor:
    """A meta-trained network, for chips of (chip, band, y, x) in dB and reflectance, with NaN for gaps."""

    def __init__(self, weights: MeteorWeights | str | Path, precision: Precision = "auto", device: str = "cpu") -> None:
        self.weights = weights if isinstance(weights, MeteorWeights) else MeteorWeights.load(weights)
        self.precision = precision
        self.device = usable(device)
        if self.weights.algorithm == "protonet":
            raise ModelError("These weights are a prototypical network's, which cannot adapt. Name METEOR's.")

    def fit(
        self,
        chips: ArrayLike,
        labels: ArrayLike,
        bands: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
        *,
        steps: int = STEPS,
        step_size: float | None = None,
        activation: Activation = "softmax",
        seed: int = 0,
    ) -> "Adapted":
        """Adapt a copy of the network to each class.

        `labels` is each chip's class; or for a segmentation (chip, y, x) indices into `classes`, with -1 unlabelled.
        """
        weights = self.weights.keeping(bands or self.weights.bands)
        inputs = _inputs(chips, weights.bands, self.device)
        names, indices = _indices(np.asarray(labels), classes, inputs)
        network = on_device(weights, self.device)
        copies = []
        for index, name in enumerate(names):
            positive = indices == index
            negative = (indices != index) & (indices >= 0)
            batches = _batches(inputs, positive, negative, np.random.default_rng([seed, index]))
            parameters = network.adaptable()
            for batch, targets, shares in islice(batches, steps):
                with mixed(self.precision, inputs.device), repeatable_convolutions():
                    parameters = stepped(network, parameters, batch, targets, step_size or weights.step_size, shares)
            if not all(parameter.isfinite().all() for parameter in parameters.values()):
                raise ModelError(f"Adapting to {name} diverged. Lower `step_size`.")
            copies.append({key: parameter.cpu().numpy() for key, parameter in parameters.items()})

        dense = indices.ndim == 3
        height, width = inputs.shape[2:]
        card = ModelCard(
            task="segmentation" if dense else "classification",
            classes=names,
            architecture=METEOR_ARCHITECTURE,
            dense=dense,
            adaptation=Adaptation(bands=weights.bands, chip=height if height == width else None, steps=steps),
        )
        return Adapted(weights, card, tuple(copies), activation, self.precision, self.device)


@dataclass
class Adapted:
    """A network's `copies`, one for each class. `extras` are arrays that the caller keeps with it."""

    weights: MeteorWeights
    card: ModelCard
    copies: tuple[tensor_file.Arrays, ...]
    activation: Activation = "softmax"
    precision: Precision = "auto"
    device: str = "cpu"
    extras: tensor_file.Arrays = field(default_factory=dict)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.card.classes

    @property
    def dense(self) -> bool:
        return self.card.dense

    @cached_property
    def _network(self) -> Network:
        return on_device(self.weights, self.device)

    @cached_property
    def _parameters(self) -> list[Parameters]:
        """The copies, on the device."""
        return [{key: _placed(torch.tensor(array), self.device) for key, array in copy.items()} for copy in self.copies]

    @torch.no_grad()
    def outputs(self, chips: ArrayLike) -> NDArray[np.float32]:
        """(chip, class) probabilities, or for a segmentation (chip, class, y, x)."""
        inputs = _inputs(chips, self.weights.bands, self.device)
        batch_size = _CHIPS_AT_ONCE[inputs.device.type]
        parts = []
        for batch in inputs.split(batch_size):
            filled = batch[torch.arange(batch_size) % len(batch)].contiguous(memory_format=torch.channels_last)
            with mixed(self.precision, inputs.device):
                by_class = [self._network.logits(parameters, filled, self.dense) for parameters in self._parameters]
                logits = torch.stack(by_class, dim=1).float()
            probabilities = logits.softmax(1) if self.activation == "softmax" else logits.sigmoid()
            parts.append(probabilities[: len(batch)])
        return torch.cat(parts).cpu().numpy()

    def predict(self, chips: ArrayLike) -> NDArray[np.str_]:
        """The likeliest class of each chip, or of each pixel."""
        return np.asarray(np.array(self.classes)[self.outputs(chips).argmax(1)])

    def to_bytes(self) -> bytes:
        arrays = nest("network", self.weights.arrays) | nest("extras", self.extras)
        for index, copy in enumerate(self.copies):
            arrays |= nest(f"copy{index}", copy)
        description = self.card.to_json() | {"activation": self.activation}
        return tensor_file.pack("adapted network", arrays, description | self.weights.description())

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "Adapted":
        arrays, description = tensor_file.unpack("adapted network", content, name)
        card = ModelCard.of_adapted(description, name)
        # A change map that found no example has its classes, and no copies.
        copies = [below(f"copy{index}", arrays) for index in range(len(card.classes))]
        return cls(
            MeteorWeights.described(below("network", arrays), description),
            card,
            tuple(copy for copy in copies if copy),
            description["activation"],
            extras=below("extras", arrays),
        )


def _batches(
    inputs: Tensor, positive: Tensor, negative: Tensor, rng: np.random.Generator
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Chips, targets and the targets' shares of the loss, without end. The masks are (chip,) or (chip, y, x).

    Half of each batch is positive. Among many classes, a random batch would often have none.
    """
    pools = [np.flatnonzero(mask.reshape(len(mask), -1).any(1).cpu().numpy()) for mask in (positive, negative)]
    while True:
        rows = np.concatenate([np.resize(rng.permutation(pool), BATCH // 2) for pool in pools])
        turn = int(rng.integers(8))
        chips = turned(inputs[rows], turn).contiguous(memory_format=torch.channels_last)
        is_positive = positive[rows]
        is_negative = negative[rows]
        if positive.ndim == 3:
            is_positive = turned(is_positive, turn)
            is_negative = turned(is_negative, turn)
        shares = (is_positive / is_positive.sum() + is_negative / is_negative.sum()) / 2
        yield chips, is_positive.float(), shares


def _placed(tensor: Tensor, device: str) -> Tensor:
    return tensor.to(device, memory_format=torch.channels_last if tensor.ndim == 4 else torch.contiguous_format)


def on_device(weights: MeteorWeights, device: str) -> Network:
    network = weights.network().requires_grad_(False)
    for parameter in network.parameters():
        parameter.data = _placed(parameter.data, device)
    return network


def _inputs(chips: ArrayLike, bands: tuple[str, ...], device: str) -> Tensor:
    if isinstance(chips, list | tuple):
        shapes = {np.shape(chip) for chip in chips}
        if len(shapes) > 1:
            raise ModelError(f"The chips have the shapes {sorted(shapes)}. Make them all alike.")
    array = np.ma.filled(np.ma.asarray(chips, np.float32), np.nan)
    if array.ndim != 4 or not len(array) or array.shape[1] != len(bands) or min(array.shape[2:]) < SMALLEST_CHIP:
        raise ModelError(
            f"The chips have shape {array.shape}. Give (chip, {len(bands)} bands, y, x) of at least {SMALLEST_CHIP} "
            f"pixels across, for {', '.join(bands)}."
        )
    if (array[:, [band not in RADAR for band in bands]] > 10).any():
        raise ModelError(f"The chips reach {np.nanmax(array):.0f}. Give optical bands as reflectance, 0 to 1.")
    return network_input(torch.tensor(array, device=device), bands)


def _indices(labels: NDArray[Any], classes: Sequence[str] | None, inputs: Tensor) -> tuple[tuple[str, ...], Tensor]:
    """The classes, and the index among them of each chip or pixel."""
    if labels.shape not in (inputs.shape[:1], (len(inputs), *inputs.shape[2:])):
        raise ModelError(f"labels has shape {labels.shape}. Give one for each of {len(inputs)} chips, or each pixel.")
    if labels.ndim == 1:
        names = tuple(map(str, np.unique(labels) if classes is None else classes))
        indices = np.array([names.index(label) if label in names else len(names) for label in labels.astype(str)])
    else:
        indices = labels.astype(np.int64)
        names = tuple(map(str, range(indices.max() + 1) if classes is None else classes))
    if len(names) < 2 or indices.max() >= len(names):
        raise ModelError(f"The classes are {', '.join(names)}. Give at least two, and one for every label.")
    absent = [name for index, name in enumerate(names) if index not in indices]
    if absent:
        raise ModelError(f"The class {absent[0]} has no examples. Add some, or leave it out.")
    return names, torch.tensor(indices, device=inputs.device)
