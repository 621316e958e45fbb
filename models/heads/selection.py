"""Choose a head and its features by blocked cross-validation, and score that choice on folds that had no say in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.models.errors import ModelError
from prestomap.models.heads.blocks import FEWEST_BLOCKS, FOLDS, Blocks
from prestomap.models.heads.estimators import Estimator, Examples, Forest, Linear, Neighbours, Scaler, Task
from prestomap.models.heads.features import Features
from prestomap.models.heads.head import Head, Member
from prestomap.models.heads.scores import scores
from prestomap.models.heads.uncertainty import Applicability, Interval, best_power, sharpen

Kind = Literal["auto", "linear", "forest", "knn"]
FeatureSet = Literal["auto", "embedding", "both"]

# Each task's first penalty is the one used where nothing can be validated.
_PENALTIES = {"classification": (10, 100, 1), "multilabel": (10, 100, 1), "regression": (100, 10_000, 1000, 10, 1)}
_TREES, _TRIAL_TREES = 100, 32
_MOST_VALIDATED = 4000
_FEWEST_BALANCED = 10


@dataclass(frozen=True)
class Training:
    """Labelled samples. `targets` is (sample, output): one-hot, many-hot or one value."""

    task: Task
    classes: tuple[str, ...]
    embeddings: Features
    series: Features
    targets: Features
    blocks: Blocks

    @property
    def strata(self) -> NDArray[np.intp]:
        return self.targets.argmax(1) if self.task == "classification" else np.zeros(len(self.targets), np.intp)

    def weights(self) -> NDArray[np.float64]:
        """Classes are balanced, as in the paper, but a handful of labels does not get the weight of a whole class."""
        weights = 1 / np.maximum(np.bincount(self.strata), _FEWEST_BALANCED)[self.strata]
        return np.asarray(weights / weights.mean())


class _Learner(NamedTuple):
    kind: str
    columns: int
    penalty: float = 0

    def fit(self, data: Examples, rows: Any, trees: int, seed: int) -> Estimator:
        own = data.take(rows, slice(self.columns))
        if self.kind == "linear":
            return Linear.fit(own, self.penalty)
        return Forest.fit(own, trees, seed) if self.kind == "forest" else Neighbours.fit(own)


Predictions = dict[_Learner, Features]


def fit_head(
    training: Training, kind: Kind = "auto", features: FeatureSet = "auto", seed: int = 0, assess: bool = True
) -> Head:
    """The head, with `about["accuracy"]` unless `assess` is off, which takes a third of the time."""
    task, width = training.task, training.embeddings.shape[1]
    if task != "regression" and (
        absent := [name for name, count in zip(training.classes, training.targets.sum(0), strict=True) if not count]
    ):
        raise ModelError(f"There is no example of {', '.join(absent)}. Add labels, or leave the class out.")
    both = np.concatenate([training.embeddings, training.series], axis=1)
    scaler = Scaler.of(both)
    data = Examples(task, scaler(both), training.targets, training.weights())
    widths = {"auto": (both.shape[1], width), "both": (both.shape[1],), "embedding": (width,)}[features]
    learners = [
        learner
        for columns in widths
        for learner in (
            *(_Learner("linear", columns, penalty) for penalty in _PENALTIES[task]),
            _Learner("forest", columns),
            _Learner("knn", columns),
        )
        if kind == learner.kind or (kind == "auto" and (learner.kind != "knn" or columns == width))
    ]
    head = Head(task, training.classes, scaler, ())
    if len(training.blocks) < FEWEST_BLOCKS:
        chosen = _candidates(learners, dict.fromkeys(learners, 0.0))[0]
        head.about["accuracy"] = too_few_blocks(training.blocks)
    else:
        rows, folds = _subsample(training), training.blocks.folds(training.strata, seed)
        trial = _Trial(data.take(rows), training.blocks.index[rows], folds[rows], learners, seed)
        unseen = trial.cross_predict()
        chosen, head = trial.choose(unseen), replace(head, about={})
        predicted = np.mean([unseen[learner] for learner in chosen], axis=0)
        head = replace(head, power=1 if task == "regression" else best_power(predicted, trial.data.targets, task))
        if assess:
            head = with_assessment(head, training, rows, folds, trial.nested(unseen), seed)
    members = tuple(Member(learner.fit(data, slice(None), _TREES, seed), learner.columns) for learner in chosen)
    names = {
        "head": " + ".join(learner.kind for learner in chosen),
        "features": "embedding" if chosen[0].columns == width else "both",
    }
    return replace(head, members=members, about=head.about | names)


def too_few_blocks(blocks: Blocks) -> dict[str, str]:
    return {
        "statement": f"The labels lie in only {len(blocks)} blocks of {blocks.metres} m, and an honest accuracy needs "
        f"{FEWEST_BLOCKS}. Spread more labels over the region."
    }


def with_assessment(
    head: Head, training: Training, rows: NDArray[np.intp], folds: NDArray[np.intp], predicted: Features, seed: int
) -> Head:
    """Add accuracy, the raw-band forest's, an interval and an area of applicability, from honest `predicted` `rows`."""
    raw = Examples(training.task, Scaler.of(training.series)(training.series), training.targets, training.weights())
    pool, baseline, importances = _subsample(training), np.zeros_like(predicted), []
    for fold in np.unique(folds[rows]):
        forest = Forest.fit(raw.take(pool[folds[pool] != fold]), _TREES, seed, classic=True)
        baseline[folds[rows] == fold] = forest.predict(raw.features[rows[folds[rows] == fold]], training.task)
        importances.append(forest.importances)
    targets = training.targets[rows]
    accuracy = {
        "blocks": len(training.blocks),
        "block_metres": training.blocks.metres,
        "folds": len(importances),
        "samples": len(rows),
        "scores": scores(training.task, predicted, targets, training.classes),
        "raw_band_forest": scores(training.task, baseline, targets, training.classes),
    }
    return replace(
        head,
        interval=Interval.of(predicted[:, 0], targets[:, 0]) if training.task == "regression" else None,
        applicability=Applicability.of(training.series, np.mean(importances, axis=0), folds, training.strata),
        about=head.about | {"accuracy": accuracy},
    )


def _subsample(training: Training) -> NDArray[np.intp]:
    """The samples that validation uses: all, or a fixed share that has every block and class."""
    order = np.random.default_rng(0).permutation(len(training.targets))
    firsts = [order[np.unique(key[order], return_index=True)[1]] for key in (training.blocks.index, training.strata)]
    return np.unique(np.concatenate([order[:_MOST_VALIDATED], *firsts]))


def _candidates(learners: Sequence[_Learner], losses: dict[_Learner, float]) -> list[tuple[_Learner, ...]]:
    """For each feature set: the best linear model blended with the forest, then each kind alone. The first is the
    default.
    """
    candidates: list[tuple[_Learner, ...]] = []
    for columns in dict.fromkeys(learner.columns for learner in learners):
        own = [learner for learner in learners if learner.columns == columns]
        best = {
            kind: min((each for each in own if each.kind == kind), key=losses.__getitem__)
            for kind in dict.fromkeys(each.kind for each in own)
        }
        candidates += [(best["linear"], best["forest"])] if {"linear", "forest"} <= best.keys() else []
        candidates += [(learner,) for learner in best.values()]
    return candidates


@dataclass
class _Trial:
    data: Examples
    blocks: NDArray[np.intp]
    folds: NDArray[np.intp]
    learners: list[_Learner]
    seed: int

    def _without(self, *folds: int) -> Predictions:
        """Each learner's predictions for some folds, fitted on the others; zeros elsewhere."""
        held, predictions = np.isin(self.folds, folds), {}
        for learner in self.learners:
            predictions[learner] = np.zeros_like(self.data.targets)
            estimator = learner.fit(self.data, ~held, _TRIAL_TREES, self.seed)
            predictions[learner][held] = estimator.predict(self.data.features[held, : learner.columns], self.data.task)
        return predictions

    def cross_predict(self) -> Predictions:
        parts = [self._without(fold) for fold in range(FOLDS)]
        return {learner: np.sum([part[learner] for part in parts], axis=0) for learner in self.learners}

    def choose(self, predictions: Predictions, rows: Any = slice(None)) -> tuple[_Learner, ...]:
        """The default, unless another beats it by more than a standard error over blocks."""

        def by_block(members: Sequence[_Learner]) -> NDArray[Any]:
            errors = np.mean([predictions[each] for each in members], axis=0) - self.data.targets
            index = np.unique(self.blocks[rows], return_inverse=True)[1]
            return np.bincount(index, ((errors**2).sum(1) * self.data.weights)[rows])

        default, *others = _candidates(self.learners, {each: by_block([each]).sum() for each in self.learners})
        gains = {other: by_block(default) - by_block(other) for other in others}
        clear = [other for other, gain in gains.items() if gain.sum() > gain.std() * len(gain) ** 0.5]
        return max(clear, key=lambda other: gains[other].sum(), default=default)

    def nested(self, unseen: Predictions) -> Features:
        """Each fold as predicted by the head that the other four folds choose and calibrate among themselves.

        A fit without two folds serves both as an inner fit, so ten fits do the work of twenty.
        """
        pairs = {pair: self._without(*pair) for pair in combinations(range(FOLDS), 2)}
        task, honest = self.data.task, np.zeros_like(self.data.targets)
        for fold in range(FOLDS):
            inner = {
                each: np.sum([own[each] for pair, own in pairs.items() if fold in pair], axis=0)
                for each in self.learners
            }
            chosen = self.choose(inner, others := self.folds != fold)
            tried, outer = (np.mean([source[each] for each in chosen], axis=0) for source in (inner, unseen))
            power = 1 if task == "regression" else best_power(tried[others], self.data.targets[others], task)
            honest[~others] = sharpen(outer[~others], power, task)
        return honest
