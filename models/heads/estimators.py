"""Scaling, linear models and nearest neighbours as plain arrays, so that they are stored without pickle."""

from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from prestomap.models.heads.features import Features
from prestomap.models.heads.logistic import logistic

Task = Literal["classification", "multilabel", "regression"]

# A feature further than this many deviations from the labels' mean counts as this far. One that hardly varied among
# the labels would otherwise decide the whole prediction wherever it does vary.
REACH = 8.0
NEIGHBOURS = 5
_MOST_EXAMPLES = 5000
_PIXELS_AT_ONCE = 512


@dataclass(frozen=True)
class ArrayRecord:
    """A part of a head whose every field is an array."""

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class Scaler(ArrayRecord):
    """Standardises features. A missing one takes the labels' mean."""

    centre: Features
    inverse_scale: Features

    @classmethod
    def of(cls, features: Features) -> "Scaler":
        known = np.isfinite(features)
        count = np.maximum(known.sum(0), 1)
        centre = np.where(known, features, 0).sum(0, dtype=np.float64) / count
        scale = np.sqrt((np.where(known, features - centre, 0) ** 2).sum(0) / count)
        varies = scale > 1e-5 * np.maximum(np.abs(centre), 1)
        return cls(centre.astype(np.float32), (varies / np.where(varies, scale, 1)).astype(np.float32))

    def __call__(self, features: Features) -> Features:
        scaled: Features = features - self.centre
        scaled *= self.inverse_scale
        np.copyto(scaled, 0, where=np.isnan(scaled))
        return scaled.clip(-REACH, REACH, out=scaled)


@dataclass(frozen=True)
class Examples:
    """Standardised (sample, feature) features with (sample, output) targets: one-hot, many-hot or one value."""

    task: Task
    features: Features
    targets: Features
    weights: NDArray[np.float64]

    def take(self, rows: Any, columns: slice = slice(None)) -> "Examples":
        return Examples(self.task, self.features[rows, columns], self.targets[rows], self.weights[rows])


def activate(scores: Features, task: Task) -> Features:
    """Probabilities from (sample, class) log odds. A regression's values stay as they are."""
    if task == "regression":
        return scores
    if task == "multilabel":
        return np.asarray((np.tanh(scores / 2) + 1) / 2)
    odds = np.exp(scores - scores.max(1, keepdims=True))
    probabilities: Features = odds / odds.sum(1, keepdims=True)
    return probabilities


@dataclass(frozen=True)
class Linear(ArrayRecord):
    """`weight` is (feature, output)."""

    weight: Features
    bias: Features

    @classmethod
    def fit(cls, data: Examples, penalty: float) -> "Linear":
        from sklearn.linear_model import Ridge

        features = data.features.astype(np.float64)
        if data.task == "regression":
            ridge = Ridge(penalty).fit(features, data.targets[:, 0], data.weights)
            return cls(ridge.coef_[:, None].astype(np.float32), np.array([ridge.intercept_], np.float32))

        if data.task == "multilabel":
            absent_or_present = [
                logistic(features, column.astype(int), 2, data.weights, penalty) for column in data.targets.T
            ]
            table = np.hstack([np.diff(pair) for pair in absent_or_present])
        else:
            table = logistic(features, data.targets.argmax(1), data.targets.shape[1], data.weights, penalty)
        return cls(table[:-1].astype(np.float32), table[-1].astype(np.float32))

    def predict(self, features: Features, task: Task) -> Features:
        return activate(features @ self.weight + self.bias, task)


@dataclass(frozen=True)
class Neighbours(ArrayRecord):
    """The mean target of the nearest examples, of which at most 5,000 are kept so that mapping stays quick."""

    examples: Features
    targets: Features

    @classmethod
    def fit(cls, data: Examples) -> "Neighbours":
        kept = np.random.default_rng(0).permutation(len(data.targets))[:_MOST_EXAMPLES]
        return cls(data.features[kept], data.targets[kept])

    def predict(self, features: Features, task: Task) -> Features:
        count = min(NEIGHBOURS, len(self.targets))
        half_squared_lengths = (self.examples**2).sum(1) / 2
        nearest = []
        for batch in np.array_split(features, len(features) // _PIXELS_AT_ONCE + 1):
            # These rank the examples as their distances from each pixel do.
            remoteness = half_squared_lengths - batch @ self.examples.T
            nearest.append(np.argpartition(remoteness, count - 1)[:, :count])
        mean: Features = self.targets[np.vstack(nearest)].mean(1)
        return mean
