"""How well a head does in places that it has not seen, beside a forest on the raw bands."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.models.card import Accuracy, Scores
from prestomap.models.heads.blocks import FEWEST_BLOCKS
from prestomap.models.heads.decision import decide
from prestomap.models.heads.estimators import Examples, Scaler
from prestomap.models.heads.features import Features
from prestomap.models.heads.forest import TREES, Forest
from prestomap.models.heads.out_of_fold import Fit, OutOfFold, Pooled
from prestomap.models.heads.scores import intervals, scores, with_calibration
from prestomap.models.heads.threads import side_by_side


class Baseline(NamedTuple):
    """A forest's outputs for a fit's test rows, and the importance that it gives each feature of the series."""

    outputs: Features
    importances: Features


def why_no_accuracy(fit: Fit) -> str | None:
    training = fit.training
    if not training.can_be_validated:
        return (
            f"The labels lie in only {len(training.blocks)} blocks of {training.blocks.metres} m, and an honest "
            f"accuracy needs {FEWEST_BLOCKS}. Spread more labels over the region."
        )
    if training.task == "classification" and (~training.in_one_block()).sum() < 2:
        return "Fewer than two classes have labels in more than one place. Label each class in several places."
    if not fit.is_scored().any():
        return "Every held-out label is of a class that lies in one place. Label each class in several places."
    return None


def raw_band_forest(fit: Fit, seed: int) -> Baseline:
    """A random forest on the series alone, in the fit's own folds."""
    training = fit.training
    scaled = Scaler.of(training.series_features)(training.series_features)
    examples = Examples(training.task, scaled, training.targets, training.weights())
    rows = training.validated_rows()
    test_rows = fit.required_test().rows
    outputs = np.zeros_like(training.targets[test_rows])
    importances = []

    def forest_without(fold: int) -> Forest:
        return Forest.fit(examples.take(rows[fit.folds[rows] != fold]), TREES, seed, classic=True)

    for fold, forest in zip(fit.scored_folds, side_by_side(forest_without, fit.scored_folds), strict=True):
        in_fold = fit.folds[test_rows] == fold
        outputs[in_fold] = forest.predict(scaled[test_rows[in_fold]], training.task)
        importances.append(forest.importances)
    return Baseline(outputs, np.mean(importances, axis=0))


def measure_accuracy(fits: Sequence[Fit], baselines: Sequence[Baseline], shares: Sequence[float]) -> Accuracy:
    """Of the heads together, each weighted by its share of the map."""
    first = fits[0]
    training = first.training
    task = training.task
    pooled = Pooled.of(first.required_test().rows, [fit.required_test().outputs for fit in fits], shares)
    is_scored = first.is_scored()[pooled.rows]
    decisions = None
    if task != "regression":
        probabilities, all_decisions = _cross_calibrated(fits, shares)
        pooled = replace(pooled, outputs=probabilities)
        decisions = all_decisions[is_scored]

    pooled = pooled[is_scored]
    targets = training.targets[pooled.rows]
    weights = pooled.weights(training)
    baseline_outputs = np.vstack([baseline.outputs for baseline in baselines])[is_scored]
    head_scores = scores(task, pooled.outputs, targets, training.classes, weights, decisions)
    baseline_scores = scores(task, baseline_outputs, targets, training.classes, weights)
    not_validated = tuple(name for index, name in enumerate(training.classes) if not targets[:, index].any())
    if decisions is not None:
        head_scores = with_calibration(head_scores, pooled.outputs, targets, decisions, weights)
        head_scores = _tidied(head_scores, not_validated, len(fits))
        baseline_scores = _tidied(baseline_scores, not_validated, len(fits))

    fields = len(np.unique(training.blocks.groups[pooled.rows]))
    blocks = training.blocks.index[pooled.rows]
    predicted = pooled.outputs if decisions is None else decisions
    return Accuracy(
        blocks=len(training.blocks),
        scored_blocks=len(np.unique(blocks)),
        block_metres=training.blocks.metres,
        folds=len(first.scored_folds),
        samples=len(np.unique(pooled.rows)),
        fields=fields,
        scores=head_scores,
        intervals=intervals(task, predicted, targets, weights, blocks, fields),
        not_validated=not_validated,
        raw_band_forest=baseline_scores,
    )


def _cross_calibrated(fits: Sequence[Fit], shares: Sequence[float]) -> tuple[Features, NDArray[np.bool_]]:
    """Pooled probabilities and decisions. Each fold has the calibration and thresholds that the other folds give."""
    first = fits[0]
    training = first.training
    rows = first.required_test().rows
    shape = (len(fits) * len(rows), len(training.classes))
    probabilities = np.zeros(shape, np.float32)
    decisions = np.zeros(shape, bool)
    for fold in first.scored_folds:
        elsewhere = first.folds[rows] != fold
        calibrated = []
        for fit in fits:
            outputs = fit.required_test().outputs
            calibration = OutOfFold(rows[elsewhere], outputs[elsewhere]).calibration(training)
            calibrated.append(calibration(outputs, training.task))
        pooled = Pooled.of(rows, calibrated, shares)
        in_fold = first.folds[pooled.rows] == fold
        thresholds = pooled[~in_fold].thresholds(training)
        probabilities[in_fold] = pooled.outputs[in_fold]
        decisions[in_fold] = decide(training.task, pooled.outputs[in_fold], thresholds)
    return probabilities, decisions


def _tidied(pooled_scores: Scores, not_validated: tuple[str, ...], heads: int) -> Scores:
    """A class that cannot be validated gets no score, and a label counts once however many heads predicted it."""
    by_class = {}
    for name, of_class in pooled_scores.classes.items():
        by_class[name] = of_class.replace(support=of_class.support // heads)
        if name in not_validated:
            by_class[name] = by_class[name].replace(precision=None, recall=None, f1=None)
    f1 = [of_class.f1 for of_class in by_class.values() if of_class.f1 is not None]
    tidied = pooled_scores.replace(classes=by_class, macro_f1=float(np.mean(f1)) if f1 else None)
    if tidied.confusion is None:
        return tidied
    return tidied.replace(confusion=np.rint(np.divide(tidied.confusion, heads)).astype(int).tolist())
