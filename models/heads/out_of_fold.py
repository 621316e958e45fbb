"""What a fit predicts for the places that it left out. Heads are calibrated and scored on that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prestomap.models.heads.blocks import FOLDS
from prestomap.models.heads.calibration import MOST_POWER, Calibration, matched_thresholds
from prestomap.models.heads.features import Features
from prestomap.models.heads.head import Head
from prestomap.models.heads.training import TrainingSet


@dataclass(frozen=True)
class OutOfFold:
    """Outputs for some rows, before calibration, each from a model that had not learnt that row's fold."""

    rows: NDArray[np.intp]
    outputs: Features

    def calibration(self, training: TrainingSet) -> Calibration:
        # Where folds share blocks, predictions look surer than they are, so they are not to be sharpened.
        most_power = MOST_POWER if training.can_be_validated else 1
        targets = training.targets[self.rows]
        weights = training.land_weights(self.rows)
        return Calibration.fit(training.task, self.outputs, targets, weights, training.balancing(), most_power)


@dataclass(frozen=True)
class Fit:
    """A head that is not calibrated yet.

    Attributes:
        folds: Of every sample.
        validation: To calibrate on.
        test: To score on, in `scored_folds`: no choice was made on these either. None if it is not to be scored.
        every_sample: (sample, output), each by a model that had not learnt its fold.
    """

    head: Head
    training: TrainingSet
    folds: NDArray[np.intp]
    validation: OutOfFold
    test: OutOfFold | None = None
    scored_folds: tuple[int, ...] = tuple(range(FOLDS))
    every_sample: Features | None = None

    def required_test(self) -> OutOfFold:
        assert self.test is not None, "Only heads that were fitted with `assess` are scored"
        return self.test

    def out_of_fold(self) -> Features | None:
        """Every sample's calibrated outputs, and NaN for those of a class that cannot be validated."""
        if self.every_sample is None:
            return None
        training = self.training
        outputs = self.every_sample
        if training.task != "regression":
            outputs = self.validation.calibration(training)(outputs, training.task)
        return np.where(training.scorable()[:, None], outputs, np.float32(np.nan))

    def is_scored(self) -> NDArray[np.bool_]:
        """(sample,): those that are in a scored fold, and of a class that can be validated."""
        return self.training.scorable() & np.isin(self.folds, self.scored_folds)


@dataclass(frozen=True)
class Pooled:
    """The same rows as several heads predicted them, head after head, each with that head's share of the map."""

    rows: NDArray[np.intp]
    outputs: Features
    shares: NDArray[np.float64]

    @classmethod
    def of(cls, rows: NDArray[np.intp], outputs: Sequence[Features], shares: Sequence[float]) -> "Pooled":
        return cls(np.tile(rows, len(outputs)), np.vstack(outputs), np.repeat(shares, len(rows)))

    def __getitem__(self, chosen: NDArray[np.bool_]) -> "Pooled":
        return Pooled(self.rows[chosen], self.outputs[chosen], self.shares[chosen])

    def weights(self, training: TrainingSet) -> NDArray[np.float64]:
        rows, position = np.unique(self.rows, return_inverse=True)
        return np.asarray(training.land_weights(rows)[position] * self.shares)

    def thresholds(self, training: TrainingSet) -> Features:
        return matched_thresholds(training.task, self.outputs, training.targets[self.rows], self.weights(training))
