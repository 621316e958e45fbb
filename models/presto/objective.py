"""The pre-training loss, optimiser and schedule, as published."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from prestomap.models.presto.config import GROUPS, LANDCOVER_GROUP, LOCATION_GROUP
from prestomap.models.presto.decoder import Autoencoder
from prestomap.models.presto.masking import Draws
from prestomap.models.presto.tokens import Inputs, slot_layout

WINDOW = 12


class Masked(NamedTuple):
    """A batch with its targets: (pixel, step, 17) hidden `values` and (pixel, step) hidden `classes`.

    Only tokens that exist are hidden, so a real gap is never a target. Terrain counts at the first step alone.
    """

    inputs: Inputs
    visible: Tensor
    values: Tensor
    classes: Tensor

    @classmethod
    def of(cls, inputs: Inputs, hidden: Tensor) -> "Masked":
        pixels, steps = inputs.landcover.shape
        group, step = slot_layout(steps).to(hidden.device)
        by_group = hidden.new_zeros(pixels, steps, LOCATION_GROUP + 1)
        by_group[:, step, group] = hidden
        reader = [index for index, bands in enumerate(GROUPS.values()) for _ in bands]
        return cls(inputs, inputs.present() & ~hidden, by_group[..., reader], by_group[..., LANDCOVER_GROUP])

    def take(self, pixels: slice) -> "Masked":
        return Masked(self.inputs.take(pixels), self.visible[pixels], self.values[pixels], self.classes[pixels])

    def targets(self) -> Tensor:
        """How many values are hidden, and how many classes."""
        return torch.stack([self.values.sum(), self.classes.sum()])

    def errors(self, model: Autoencoder) -> Tensor:
        """The sums of squared errors and of cross-entropies. Parts of a batch add up to the whole."""
        values, logits = model(self.inputs, self.visible)
        squares = torch.where(self.values, values - self.inputs.values.nan_to_num(), 0).square().sum()
        targets = torch.where(self.classes, self.inputs.landcover, -100).flatten()
        return torch.stack([squares, functional.cross_entropy(logits.flatten(0, 1), targets, reduction="sum")])


def loss_weights(targets: Tensor) -> Tensor:
    """What turns the two sums of `errors` into the loss of a batch with these `targets`: MSE + w x cross-entropy."""
    values, classes = targets.clamp(min=1)
    return torch.stack([1 / values, (2 * classes / values).clamp(max=1) / classes])


def random_window(inputs: Inputs, draw: Draws) -> Inputs:
    """Twelve steps in a row of each pixel, from a start of its own. A shorter series stays whole."""
    pixels, steps = inputs.landcover.shape
    device = inputs.values.device
    if steps <= WINDOW:
        return inputs
    start = (draw(1) * (steps - WINDOW + 1)).long().clamp(max=steps - WINDOW)
    index = torch.arange(pixels, device=device)[:, None], start + torch.arange(WINDOW, device=device)
    return Inputs(inputs.values[index], inputs.landcover[index], inputs.months[index], inputs.location)


def adamw(model: nn.Module, rate: float, decay: float, betas: tuple[float, float] = (0.9, 0.95)) -> torch.optim.AdamW:
    """Biases and norms do not decay."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, rate, betas, fused=True)


def schedule(step: int, steps: int, warmup: float) -> float:
    """The share of the peak rate: a rise over the first `warmup` of the steps, then a cosine to zero."""
    done = (step + 0.5) / steps
    if done < warmup:
        return done / warmup
    return (1 + math.cos(math.pi * (done - warmup) / (1 - warmup))) / 2
