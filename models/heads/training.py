"""Labelled samples as a head learns from them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prestomap.models.errors import ModelError
from prestomap.models.heads.blocks import FEWEST_BLOCKS, FOLDS, Blocks
from prestomap.models.heads.estimators import Task
from prestomap.models.heads.features import Features

_FEWEST_BALANCED = 10
_MOST_VALIDATED = 4000
_FEWEST_VALIDATED_OF_A_CLASS = 100


def balanced_weights(strata: NDArray[np.intp]) -> NDArray[np.float64]:
    """For learning, classes are balanced, but a handful of labels does not get the weight of a whole class."""
    weights = 1 / np.maximum(np.bincount(strata), _FEWEST_BALANCED)[strata]
    return np.asarray(weights / weights.mean())


@dataclass(frozen=True)
class TrainingSet:
    """Labelled samples.

    Attributes:
        targets: (sample, output): one-hot, many-hot or one value.
        land: How much of the map each sample stands for, in any unit. Without it, all count the same.
    """

    task: Task
    classes: tuple[str, ...]
    embeddings: Features
    series_features: Features
    targets: Features
    blocks: Blocks
    land: NDArray[np.float64] | None = None

    @property
    def strata(self) -> NDArray[np.intp]:
        return self.targets.argmax(1) if self.task == "classification" else np.zeros(len(self.targets), np.intp)

    @property
    def can_be_validated(self) -> bool:
        return len(self.blocks) >= FEWEST_BLOCKS

    def check_classes(self) -> None:
        absent = [name for name, members in zip(self.classes, self.targets.T, strict=False) if not members.any()]
        if absent:
            raise ModelError(f"There is no example of {', '.join(absent)}. Add labels, or leave the class out.")

    def limits(self) -> tuple[float, float] | None:
        """The lowest and highest value of a regression."""
        return (float(self.targets.min()), float(self.targets.max())) if self.task == "regression" else None

    def weights(self) -> NDArray[np.float64]:
        return balanced_weights(self.strata)

    def land_weights(self, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        """For calibrating and scoring on some rows: among them, each class has the share that it has of all the land.

        They sum to what the rows are worth as independent samples, which lies between their groups and their number.
        """
        land = np.ones(len(self.targets)) if self.land is None else self.land
        strata = self.strata[rows]
        land_of_class = np.bincount(self.strata, land)
        land_of_class_in_rows = np.bincount(strata, land[rows])
        weights = land[rows] * land_of_class[strata] / land_of_class_in_rows[strata]
        worth = (len(rows) * len(np.unique(self.blocks.groups[rows]))) ** 0.5
        return np.asarray(weights * worth / weights.sum())

    def priors(self) -> NDArray[np.float64]:
        """Each class's share of the land."""
        return np.asarray(np.average(self.targets, axis=0, weights=self.land), np.float64)

    def balancing(self) -> NDArray[np.float64]:
        """The logarithm of each class's prior over its share of the `weights`."""
        return np.asarray(np.log(self.priors() / np.average(self.targets, axis=0, weights=self.weights())))

    def in_one_block(self) -> NDArray[np.bool_]:
        """(class,): those that cannot be validated, since no head can both learn them and meet them in a new place."""
        return np.array([len(np.unique(self.blocks.index[members])) < 2 for members in self.targets.T > 0.5])

    def scorable(self) -> NDArray[np.bool_]:
        """(sample,): those that are of no such class."""
        if self.task == "regression":
            return np.ones(len(self.targets), bool)
        return np.asarray(~self.targets[:, self.in_one_block()].any(1))

    def folds(self, seed: int) -> NDArray[np.intp]:
        """Each sample's fold: that of its block.

        Samples that cannot be validated so are cut into runs, one for each fold. They calibrate, and are never scored.
        """
        folds = np.zeros(len(self.targets), np.intp)
        by_block = np.zeros(len(self.targets), bool)
        if self.can_be_validated:
            folds = self.blocks.folds(self.strata, seed)
            by_block = self.scorable()
        rest = np.flatnonzero(~by_block)
        kinds = self.strata[rest]
        if self.task == "multilabel":
            kinds = np.unique(self.targets[rest], axis=0, return_inverse=True)[1]
        for kind in np.unique(kinds):
            rows = rest[kinds == kind]
            folds[rows] = (np.arange(len(rows)) * FOLDS // len(rows) + kind) % FOLDS
        return folds

    def validated_rows(self) -> NDArray[np.intp]:
        """All, or a fixed share that has every block and enough of each rare class."""
        order = np.random.default_rng(0).permutation(len(self.targets))
        _, first_of_each_block = np.unique(self.blocks.index[order], return_index=True)
        one_of_each_block = order[first_of_each_block]
        strata = np.unique(self.strata)
        fewest = min(_FEWEST_VALIDATED_OF_A_CLASS, _MOST_VALIDATED // (2 * len(strata)) + 1)
        of_each_class = [order[self.strata[order] == stratum][:fewest] for stratum in strata]
        return np.unique(np.concatenate([order[:_MOST_VALIDATED], one_of_each_block, *of_each_class]))
