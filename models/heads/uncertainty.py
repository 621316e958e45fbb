"""How far to trust a prediction. Everything here is fitted on predictions for places that the head had not seen."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.models.heads.estimators import Arrays, Scaler
from prestomap.models.heads.features import Features

COVERAGE = 0.9
_MOST_REFERENCES = 768
_SAMPLES_PER_KNOT = 150


@dataclass(frozen=True)
class Interval(Arrays):
    """A conformal interval, whose half-width follows the size of the errors at each level of the prediction."""

    levels: Features
    widths: Features

    @classmethod
    def of(cls, predicted: Features, truth: Features) -> "Interval | None":
        """None if there are too few errors to bound."""
        errors, rank = np.abs(predicted - truth), math.ceil((len(truth) + 1) * COVERAGE)
        if rank > len(errors):
            return None
        parts = np.array_split(np.argsort(predicted), int(np.clip(len(errors) // _SAMPLES_PER_KNOT, 1, 5)))
        levels, typical = np.array([(predicted[part].mean(), errors[part].mean() + 1e-12) for part in parts]).T
        stretch = np.sort(errors / np.interp(predicted, levels, typical))[rank - 1]
        return cls(levels.astype(np.float32), (typical * stretch).astype(np.float32))

    def __call__(self, predicted: Features) -> tuple[Features, Features]:
        width = np.interp(predicted, self.levels, self.widths).astype(np.float32)
        return predicted - width, predicted + width


@dataclass(frozen=True)
class Applicability(Arrays):
    """The area of applicability of Meyer and Pebesma (2021).

    A pixel's dissimilarity is its distance to the nearest label, in standardised features weighted by importance. The
    unit is the threshold: the upper whisker of that distance between labels of different folds. Above 1 is outside.
    """

    centre: Features
    inverse_scale: Features
    weights: Features
    references: Features

    @classmethod
    def of(
        cls, features: Features, importances: Features, folds: NDArray[Any], strata: NDArray[Any]
    ) -> "Applicability":
        scaler, rng = Scaler.of(features), np.random.default_rng(0)
        weights = np.sqrt(importances)
        points = scaler(features) * weights
        # Where labels are many, a sample stands for them, in which no class is lost.
        order = rng.permutation(len(points))
        share = np.empty(len(points))
        for stratum in np.unique(strata):
            own = order[strata[order] == stratum]
            share[own] = np.arange(len(own)) / len(own) ** 0.5
        kept = np.argsort(share, kind="stable")[:_MOST_REFERENCES]
        tried = order[: 8 * _MOST_REFERENCES]
        gaps = np.concatenate(
            [
                _nearest(points[tried[folds[tried] == fold]], points[kept[folds[kept] != fold]])
                for fold in np.unique(folds)
            ]
        )
        low, high = np.quantile(gaps, [0.25, 0.75])
        threshold = np.float32(max(gaps[gaps <= high + 1.5 * (high - low)].max(), 1e-3))
        return cls(
            scaler.centre, scaler.inverse_scale, (weights / threshold).astype(np.float32), points[kept] / threshold
        )

    def __call__(self, features: Features) -> Features:
        return _nearest(Scaler(self.centre, self.inverse_scale)(features) * self.weights, self.references)


def _nearest(points: Features, references: Features) -> Features:
    lengths, squares = (references**2).sum(1, keepdims=True), np.einsum("ij,ij->i", points, points)
    doubled = -2 * references
    for start in range(0, len(points), 256):
        cross = doubled @ points[start : start + 256].T
        cross += lengths
        squares[start : start + 256] += cross.min(0)
    distances: Features = np.sqrt(np.maximum(squares, 0))
    return distances
