"""The step that adapts a network, and the losses that meta-train it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from prestomap.models.meteor.network import Network, Parameters

_PLATEAU, _PATIENCE = 20, 40


class Task(NamedTuple):
    """Network inputs of (class, chip, band, y, x). The first class is the positive one."""

    support: Tensor
    query: Tensor


def stepped(
    network: Network,
    parameters: Parameters,
    chips: Tensor,
    targets: Tensor,
    size: float,
    shares: Tensor | None = None,
    second_order: bool = False,
) -> Parameters:
    """The parameters after a step of gradient descent on binary cross-entropy.

    `targets` is (chip,) or (chip, y, x). `shares` weights them, and sums to 1.
    """

    def loss(own: Parameters) -> Tensor:
        logits = network.logits(own, chips, dense=targets.ndim == 3)
        return functional.binary_cross_entropy_with_logits(
            logits, targets, shares, reduction="mean" if shares is None else "sum"
        )

    with torch.set_grad_enabled(second_order):
        gradients = torch.func.grad(loss)(parameters)
    return {key: each.sub(gradients[key], alpha=size) for key, each in parameters.items()}


def _positive(chips: Tensor) -> Tensor:
    return (torch.arange(len(chips), device=chips.device) == 0).repeat_interleave(chips.shape[1]).to(chips.dtype)


def maml_loss(network: Network, task: Task, size: float, second_order: bool = True) -> Tensor:
    """The loss on the query chips after one step on the support chips."""
    adapted = stepped(
        network, network.adaptable(), task.support.flatten(0, 1), _positive(task.support), size, None, second_order
    )
    logits = network.logits(adapted, task.query.flatten(0, 1))
    return functional.binary_cross_entropy_with_logits(logits, _positive(task.query))


def prototype_loss(network: Network, task: Task) -> Tensor:
    """A prototypical network's: each query chip is to lie nearest to the mean of its own class's support."""
    support, query = (network.features(chips.flatten(0, 1)).mean((2, 3)) for chips in task)
    distances = (query[:, None] - support.unflatten(0, task.support.shape[:2]).mean(1)).square().sum(2)
    classes = torch.arange(len(task.query), device=query.device).repeat_interleave(task.query.shape[1])
    return functional.cross_entropy(-distances, classes)


def schedule(losses: Sequence[float]) -> float:
    """The share of the first rate, after these validations: a tenth for every 20 in a row that were not the best.

    After 40 in a row it is 0.
    """
    share, best, stale = 1.0, math.inf, 0
    for loss in losses:
        best, stale = (loss, 0) if loss < best else (best, stale + 1)
        if stale and stale % _PLATEAU == 0:
            share *= 0.1 * (stale < _PATIENCE)
    return share


def turned(chips: Tensor, turn: int) -> Tensor:
    """One of the eight flips and rotations of (..., y, x). Oblong chips are only flipped."""
    chips = chips.flip([axis for bit, axis in ((1, -1), (2, -2)) if turn & bit])
    return chips.transpose(-1, -2) if turn & 4 and chips.shape[-1] == chips.shape[-2] else chips
