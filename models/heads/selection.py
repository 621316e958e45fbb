"""Choose a head and its features by blocked cross-validation, and score that choice on folds that had no say in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.models.card import Candidate, ModelCard
from prestomap.models.heads.blocks import FOLDS
from prestomap.models.heads.estimators import Examples, Linear, Neighbours, Scaler, Task
from prestomap.models.heads.features import Features
from prestomap.models.heads.forest import TREES, Forest
from prestomap.models.heads.given import Given, name_of
from prestomap.models.heads.head import Estimator, Head, Member
from prestomap.models.heads.out_of_fold import Fit, OutOfFold
from prestomap.models.heads.threads import side_by_side
from prestomap.models.heads.training import TrainingSet

EstimatorKind = Literal["auto", "linear", "forest", "knn"]
FeatureSet = Literal["auto", "embedding", "both", "series"]

# Each task's first penalty is the one used where nothing can be validated.
_PENALTIES = {"classification": (10, 100, 1), "multilabel": (10, 100, 1), "regression": (100, 10_000, 1000, 10, 1)}
_TREES_IN_VALIDATION = 32


class Learner(NamedTuple):
    """A kind of estimator, on the first `columns` features. `given` is a user's own from scikit-learn."""

    kind: str
    columns: int
    penalty: float = 0
    given: Any = None

    def fit(self, data: Examples, rows: Any, trees: int, seed: int) -> Estimator:
        examples = data.take(rows, slice(self.columns))
        if self.given is not None:
            return Given.fit(self.given, examples, seed)
        if self.kind == "linear":
            return Linear.fit(examples, self.penalty)
        if self.kind == "forest":
            return Forest.fit(examples, trees, seed)
        return Neighbours.fit(examples)


# Learners whose outputs are averaged.
_Blend = tuple[Learner, ...]
_Predictions = dict[Learner, Features]


def learners_of(head: Head, given: Any = None) -> list[Learner]:
    """Those that made its members."""
    kinds = head.card.architecture.split(" + ")
    return [
        Learner(kind, member.columns, penalty, given if head.is_given else None)
        for kind, member, penalty in zip(kinds, head.members, head.card.penalties, strict=True)
    ]


def learn(
    training: TrainingSet,
    kind: EstimatorKind | Any = "auto",
    features: FeatureSet = "auto",
    seed: int = 0,
    assess: bool = True,
) -> Fit:
    """The head and its predictions for unseen places. Without `assess` it takes a third of the time.

    `kind` may be a scikit-learn estimator.
    """
    training.check_classes()
    all_features = np.concatenate([training.embeddings, training.series_features], axis=1)
    scaler = Scaler.of(all_features)
    data = Examples(training.task, scaler(all_features), training.targets, training.weights())
    width = training.embeddings.shape[1]
    learners = _learners(training.task, kind, features, width, all_features.shape[1])
    if not training.can_be_validated:
        default, *_ = _blends(learners, dict.fromkeys(learners, 0.0))
        learners = list(default)

    rows = training.validated_rows()
    folds = training.folds(seed)
    blocks = training.blocks.index
    cross_validation = _CrossValidation(data.take(rows), blocks[rows], folds[rows], learners, training.limits(), seed)
    predictions = cross_validation.predict()
    chosen = cross_validation.choose(predictions) if training.can_be_validated else tuple(learners)
    validation = OutOfFold(rows, _blended(predictions, chosen))
    test = None
    every_sample = None
    if assess and training.can_be_validated:
        test = OutOfFold(rows, cross_validation.nested(predictions)) if len(learners) > 1 else validation
        every_sample = np.zeros_like(training.targets)
        every_sample[rows] = validation.outputs
        others = np.setdiff1d(np.arange(len(folds)), rows)
        every_sample[others] = cross_validation.predict_others(chosen, data.features[others], folds[others])

    members = tuple(Member(learner.fit(data, slice(None), TREES, seed), learner.columns) for learner in chosen)
    card = ModelCard(
        task=training.task,
        classes=training.classes,
        architecture=_architecture(chosen),
        features=_feature_set(chosen[0].columns, width),
        feature_count=all_features.shape[1],
        penalties=tuple(learner.penalty for learner in chosen),
    )
    blends = cross_validation.blends(predictions)
    if training.can_be_validated and len(blends) > 1:
        outputs = {blend: OutOfFold(rows, _blended(predictions, blend)) for blend in blends}
        card = card.replace(candidates=[_candidate(blend, outputs[blend], training, chosen) for blend in blends])
    head = Head(card, scaler, members, training.limits())
    return Fit(head, training, folds, validation, test, every_sample=every_sample)


def _architecture(blend: _Blend) -> str:
    return " + ".join(learner.kind for learner in blend)


def _candidate(blend: _Blend, validation: OutOfFold, training: TrainingSet, chosen: _Blend) -> Candidate:
    targets = training.targets[validation.rows]
    squared_errors = ((validation.outputs - targets) ** 2).sum(1)
    accuracy = None
    if training.task == "classification":
        is_right = validation.outputs.argmax(1) == targets.argmax(1)
        accuracy = np.average(is_right, weights=training.land_weights(validation.rows))
    return Candidate(
        architecture=_architecture(blend),
        features=_feature_set(blend[0].columns, training.embeddings.shape[1]),
        error=np.average(squared_errors, weights=training.weights()[validation.rows]) ** 0.5,
        accuracy=accuracy,
        is_chosen=blend == chosen,
    )


def _feature_set(columns: int, width: int) -> Literal["embedding", "both", "series"]:
    """What so many columns hold, with an embedding of this width."""
    if not width:
        return "series"
    return "embedding" if columns == width else "both"


def _learners(
    task: Task, kind: EstimatorKind | Any, features: FeatureSet, width: int, all_columns: int
) -> list[Learner]:
    if features == "embedding":
        column_counts = [width]
    elif features == "auto" and width:
        column_counts = [all_columns, width]
    else:
        column_counts = [all_columns]
    if not isinstance(kind, str):
        return [Learner(name_of(kind), column_counts[0], given=kind)]
    learners = []
    for columns in column_counts:
        learners += [Learner("linear", columns, penalty) for penalty in _PENALTIES[task]]
        learners.append(Learner("forest", columns))
        if kind == "knn" or columns == width:
            learners.append(Learner("knn", columns))
    return [learner for learner in learners if kind in ("auto", learner.kind)]


def _blends(learners: Sequence[Learner], losses: dict[Learner, float]) -> list[_Blend]:
    """For each feature set: the best linear model with the forest, then each kind alone. The first is the default."""
    best: dict[int, dict[str, Learner]] = {}
    for learner in learners:
        by_kind = best.setdefault(learner.columns, {})
        if learner.kind not in by_kind or losses[learner] < losses[by_kind[learner.kind]]:
            by_kind[learner.kind] = learner
    blends: list[_Blend] = []
    for by_kind in best.values():
        if "linear" in by_kind and "forest" in by_kind:
            blends.append((by_kind["linear"], by_kind["forest"]))
        blends += [(learner,) for learner in by_kind.values()]
    return blends


def _blended(predictions: _Predictions, blend: _Blend) -> Features:
    mean: Features = np.mean([predictions[learner] for learner in blend], axis=0)
    return mean


@dataclass
class _CrossValidation:
    data: Examples
    blocks: NDArray[np.intp]
    folds: NDArray[np.intp]
    learners: list[Learner]
    limits: tuple[float, float] | None
    seed: int

    def predict(self) -> _Predictions:
        """Each learner's predictions for every fold, fitted on the others."""
        return self._joined(self._predict_each([(fold,) for fold in range(FOLDS)]))

    def predict_others(self, blend: _Blend, features: Features, folds: NDArray[np.intp]) -> Features:
        """For samples that have no part in the validation, each by the blend fitted without its fold."""
        outputs = np.zeros((len(folds), self.data.targets.shape[1]), np.float32)
        for fold in np.unique(folds):
            in_fold = folds == fold
            by_learner = [self._fit_and_predict(learner, self.folds != fold, features[in_fold]) for learner in blend]
            outputs[in_fold] = np.mean(by_learner, axis=0)
        return outputs

    def blends(self, predictions: _Predictions, rows: Any = slice(None)) -> list[_Blend]:
        """The candidates, of which the first is the default."""
        losses = {learner: self._loss_by_block(predictions, (learner,), rows).sum() for learner in self.learners}
        return _blends(self.learners, losses)

    def choose(self, predictions: _Predictions, rows: Any = slice(None)) -> _Blend:
        """The default, unless another beats it by more than a standard error over blocks."""
        default, *rivals = self.blends(predictions, rows)
        default_losses = self._loss_by_block(predictions, default, rows)
        gains = {rival: default_losses - self._loss_by_block(predictions, rival, rows) for rival in rivals}
        winners = [rival for rival, gain in gains.items() if gain.sum() > gain.std() * len(gain) ** 0.5]
        return max(winners, key=lambda winner: gains[winner].sum(), default=default)

    def nested(self, predictions: _Predictions) -> Features:
        """Each fold's `predictions` by the blend that the other four folds choose among themselves.

        A fit without two folds serves both as an inner fit, so ten fits do the work of twenty.
        """
        pairs = list(combinations(range(FOLDS), 2))
        by_pair = dict(zip(pairs, self._predict_each(pairs), strict=True))
        outputs = np.zeros_like(self.data.targets)
        for fold in range(FOLDS):
            inner = self._joined([of_pair for pair, of_pair in by_pair.items() if fold in pair])
            in_fold = self.folds == fold
            chosen = self.choose(inner, ~in_fold)
            outputs[in_fold] = _blended(predictions, chosen)[in_fold]
        return outputs

    def _predict_each(self, left_out: Sequence[tuple[int, ...]]) -> list[_Predictions]:
        """A user's own estimator may not be safe in threads."""
        if any(learner.given is not None for learner in self.learners):
            return [self._predict_folds(*folds) for folds in left_out]
        return side_by_side(lambda folds: self._predict_folds(*folds), left_out)

    def _predict_folds(self, *folds: int) -> _Predictions:
        """Each learner's predictions for some folds, fitted on the others; zeros elsewhere."""
        in_folds = np.isin(self.folds, folds)
        predictions = {learner: np.zeros_like(self.data.targets) for learner in self.learners}
        if in_folds.all() or not in_folds.any():
            return predictions
        for learner in self.learners:
            predictions[learner][in_folds] = self._fit_and_predict(learner, ~in_folds, self.data.features[in_folds])
        return predictions

    def _fit_and_predict(self, learner: Learner, train: NDArray[np.bool_], features: Features) -> Features:
        estimator = learner.fit(self.data, train, _TREES_IN_VALIDATION, self.seed)
        outputs = estimator.predict(features[:, : learner.columns], self.data.task)
        return outputs.clip(*self.limits) if self.limits else outputs

    def _loss_by_block(self, predictions: _Predictions, blend: _Blend, rows: Any) -> NDArray[Any]:
        _, block = np.unique(self.blocks[rows], return_inverse=True)
        errors = _blended(predictions, blend) - self.data.targets
        losses = (errors**2).sum(1) * self.data.weights
        return np.bincount(block, losses[rows])

    def _joined(self, parts: Sequence[_Predictions]) -> _Predictions:
        return {learner: np.sum([part[learner] for part in parts], axis=0) for learner in self.learners}
