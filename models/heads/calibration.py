"""Probabilities that mean what they say, and thresholds under which the classes keep their shares.

Both are fitted on predictions for places that the head had not seen. `weights` says how much land each sample stands
for, and sums to the number of independent samples that they are worth: few samples move little.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_softmax, logsumexp

from prestomap.models.heads.estimators import ArrayRecord, Task, activate
from prestomap.models.heads.features import Features

_FLOOR = 1e-3
_LEAST_POWER = 0.25
MOST_POWER = 4.0
# How many samples' evidence it takes to move a bias or threshold by a factor of e, and a class's power from the rest.
_PENALTY = 0.5
_SPREAD_PENALTY = 10.0
# Shares are matched as if each decision were this uncertain, in log odds. That makes the problem smooth.
_SOFTNESS = 0.2


@dataclass(frozen=True)
class Calibration(ArrayRecord):
    """Each class's log probability is multiplied by its power, and its bias is added."""

    powers: Features
    biases: Features

    @classmethod
    def fit(
        cls,
        task: Task,
        outputs: Features,
        targets: Features,
        weights: NDArray[Any],
        expected_biases: NDArray[Any],
        most_power: float = MOST_POWER,
    ) -> "Calibration":
        """By greatest likelihood, under which each class's mean probability is its share of the weights.

        `expected_biases` would undo the balancing of a perfect model. A class without a sample keeps its own.
        """
        logits = _logits(outputs, task).astype(np.float64)
        powers = np.ones(outputs.shape[1])
        biases = expected_biases.astype(np.float64)
        if task == "multilabel":
            for index, truth in enumerate(targets.T):
                halves = np.outer(logits[:, index], [-0.5, 0.5])
                two_powers, two_biases = _likeliest(halves, _as_two_classes(truth), weights, np.zeros(2), most_power)
                powers[index] = two_powers.mean()
                biases[index] = two_biases[1] - two_biases[0]
        else:
            present = targets.any(0)
            fitted_powers, fitted_biases = _likeliest(
                logits[:, present], targets[:, present], weights, biases[present], most_power
            )
            powers[:] = fitted_powers.mean()
            powers[present] = fitted_powers
            biases[present] = fitted_biases
        return cls(powers.astype(np.float32), biases.astype(np.float32))

    def __call__(self, outputs: Features, task: Task) -> Features:
        return activate(_logits(outputs, task) * self.powers + self.biases, task)


def _logits(outputs: Features, task: Task) -> Features:
    logits: Features = np.log(outputs + _FLOOR)
    return logits - np.log(1 - outputs + _FLOOR) if task == "multilabel" else logits


def _as_two_classes(chance: Features) -> Features:
    """One class of a multi-label task, as two: absent and present."""
    return np.column_stack([1 - chance, chance])


def _likeliest(
    logits: NDArray[Any], targets: Features, weights: NDArray[Any], expected: NDArray[Any], most_power: float
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The powers and biases under which the targets are likeliest."""
    from scipy.optimize import minimize

    def loss(parameters: NDArray[Any]) -> tuple[float, NDArray[Any]]:

        powers, biases = np.split(parameters, 2)
        log_probabilities = log_softmax(logits * powers + biases, axis=1)
        residuals = (np.exp(log_probabilities) - targets) * weights[:, None]
        spread = powers - powers.mean()
        sharpened = powers.mean() - 1
        shifted = biases - expected
        value = -weights @ (targets * log_probabilities).sum(1)
        value += (_SPREAD_PENALTY * spread @ spread + _PENALTY * sharpened**2 + _PENALTY * shifted @ shifted) / 2
        by_power = (residuals * logits).sum(0) + _SPREAD_PENALTY * spread + _PENALTY * sharpened / len(powers)
        by_bias = residuals.sum(0) + _PENALTY * shifted
        return value, np.concatenate([by_power, by_bias])

    classes = len(expected)
    bounds = [(_LEAST_POWER, most_power)] * classes + [(None, None)] * classes
    start = np.concatenate([np.ones(classes), expected])
    best = minimize(loss, start, jac=True, bounds=bounds, method="L-BFGS-B").x
    return best[:classes], best[classes:]


def matched_thresholds(task: Task, probabilities: Features, targets: Features, weights: NDArray[Any]) -> Features:
    """The thresholds under which `decide` gives each class the share of the weights that it truly has.

    Taking the likeliest class would give a rare class that overlaps another less than its share, or nothing.
    """
    if task == "multilabel":
        pairs = zip(probabilities.T, targets.T, strict=True)
        boosts = np.array(
            [_boosts(_as_two_classes(chance), _as_two_classes(truth), weights) for chance, truth in pairs]
        )
        return np.asarray(expit(boosts[:, 0] - boosts[:, 1]), np.float32)
    present = targets.any(0)
    boosts = np.zeros(targets.shape[1], np.float32)
    boosts[present] = _boosts(probabilities[:, present], targets[:, present], weights)
    return np.asarray(activate(-boosts[None], task)[0], np.float32)


def _boosts(probabilities: Features, targets: Features, weights: NDArray[Any]) -> NDArray[np.float64]:
    """What to add to each class's log probability. It is the dual of sharing the samples out at the least cost."""
    from scipy.optimize import minimize

    log_probabilities = np.log(probabilities.astype(np.float64) + 1e-12)
    shares = weights @ targets

    def loss(boosts: NDArray[Any]) -> tuple[float, NDArray[Any]]:

        scores = (log_probabilities + boosts) / _SOFTNESS
        totals = logsumexp(scores, axis=1)
        predicted_shares = weights @ np.exp(scores - totals[:, None])
        value = _SOFTNESS * weights @ totals - shares @ boosts + _PENALTY * boosts @ boosts / 2
        return value, predicted_shares - shares + _PENALTY * boosts

    return np.asarray(minimize(loss, np.zeros(len(shares)), jac=True, method="L-BFGS-B").x)
