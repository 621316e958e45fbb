"""How well predictions match (sample, output) targets, and how sure that is."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from prestomap.models.card import ClassScores, Intervals, Scores
from prestomap.models.heads.decision import decide, plain_thresholds
from prestomap.models.heads.estimators import Task
from prestomap.models.heads.features import Features

_RESAMPLES = 2000
_BINS = 10


def scores(
    task: Task,
    predicted: Features,
    targets: Features,
    classes: tuple[str, ...] = (),
    weights: NDArray[Any] | None = None,
    decisions: NDArray[np.bool_] | None = None,
) -> Scores:
    """`decisions` is (sample, class), for when they are not simply the likeliest classes."""
    from sklearn import metrics

    if weights is None:
        weights = np.ones(len(targets))
    weights = weights / weights.sum()
    if task == "regression":
        return _value_scores(predicted[:, 0].astype(np.float64), targets[:, 0].astype(np.float64), weights)

    truth = targets > 0.5
    if decisions is None:
        decisions = decide(task, predicted, plain_thresholds(task, truth.shape[1]))
    # scikit-learn reads a single column as two classes, of which the second is ours.
    columns = range(truth.shape[1]) if truth.shape[1] > 1 else [1]
    precision, recall, f1, true_shares = metrics.precision_recall_fscore_support(
        truth, decisions, labels=list(columns), average=None, sample_weight=weights, zero_division=np.nan
    )
    is_true_or_predicted = np.isfinite(f1)
    f1 = np.nan_to_num(f1)
    by_class = {
        name: ClassScores(
            precision=_or_none(precision[index]),
            recall=_or_none(recall[index]),
            f1=f1[index],
            support=int(truth[:, index].sum()),
        )
        for index, name in enumerate(classes)
    }
    result = Scores(
        accuracy=metrics.accuracy_score(truth, decisions, sample_weight=weights),
        macro_f1=f1[is_true_or_predicted].mean(),
        weighted_f1=f1 @ true_shares / max(true_shares.sum(), 1e-300),
        classes=by_class,
    )
    if task == "multilabel":
        return result
    confidence = (predicted * decisions).sum(1)
    is_right = (decisions & truth).sum(1)
    return result.replace(
        confusion=(truth.T.astype(int) @ decisions).tolist(),
        calibration_error=_calibration_error(confidence, is_right, weights),
    )


def _or_none(score: float) -> float | None:
    return None if np.isnan(score) else score


def _value_scores(predicted: NDArray[Any], truth: NDArray[Any], weights: NDArray[Any]) -> Scores:
    from sklearn import metrics

    return Scores(
        rmse=metrics.root_mean_squared_error(truth, predicted, sample_weight=weights),
        mae=metrics.mean_absolute_error(truth, predicted, sample_weight=weights),
        bias=weights @ (predicted - truth),
        r2=metrics.r2_score(truth, predicted, sample_weight=weights) if np.ptp(truth) else None,
    )


def _calibration_error(confidence: NDArray[Any], is_right: NDArray[Any], weights: NDArray[Any]) -> float:
    bins = (confidence * _BINS).astype(int).clip(0, _BINS - 1)
    return float(np.abs(np.bincount(bins, weights * (confidence - is_right))).sum())


def with_calibration(
    class_scores: Scores,
    probabilities: Features,
    targets: Features,
    decisions: NDArray[np.bool_],
    weights: NDArray[Any],
) -> Scores:
    """With each labelled class's share of the land three ways, and its mean probability where it is predicted."""
    by_class = dict(class_scores.classes)
    for index, name in enumerate(class_scores.classes):
        is_true = targets[:, index] > 0.5
        is_predicted = decisions[:, index]
        if not is_true.any():
            continue
        stated = None
        if is_predicted.any():
            stated = float(np.average(probabilities[is_predicted, index], weights=weights[is_predicted]))
        by_class[name] = by_class[name].replace(
            true_share=float(np.average(is_true, weights=weights)),
            mean_probability=float(np.average(probabilities[:, index], weights=weights)),
            predicted_share=float(np.average(is_predicted, weights=weights)),
            stated=stated,
        )
    return class_scores.replace(classes=by_class)


def intervals(
    task: Task,
    predicted: NDArray[Any],
    targets: Features,
    weights: NDArray[Any],
    blocks: NDArray[Any],
    groups: int,
) -> Intervals:
    """95% intervals, from resampling whole blocks. For classes, `predicted` holds the decisions.

    The percentiles are widened for few blocks (Hesterberg, 2015). An accuracy's lower end also allows for a kind of
    field that none of so many `groups` happened to be.
    """
    _, block = np.unique(blocks, return_inverse=True)
    block_count = int(block.max()) + 1
    draws = np.random.default_rng(0).multinomial(block_count, np.full(block_count, 1 / block_count), _RESAMPLES)
    freedom = max(block_count - 1, 1)
    tail = ndtr(-stdtrit(freedom, 0.975) * (block_count / freedom) ** 0.5)

    def resampled(values: NDArray[Any]) -> NDArray[Any]:
        """(resample, ...) weighted sums."""
        sums = np.zeros((block_count, *values.shape[1:]))
        np.add.at(sums, block, (values.T * weights).T)
        return np.asarray(draws @ sums)

    def ends(values: NDArray[Any]) -> tuple[float, float]:
        low, high = np.quantile(values, [tail, 1 - tail]).tolist()
        return low, high

    total = resampled(np.ones(len(weights)))
    if task == "regression":
        squared_errors = (predicted - targets)[:, 0] ** 2
        return Intervals(rmse=ends(np.sqrt(resampled(squared_errors) / total)))

    truth = targets > 0.5
    true_or_predicted = resampled(truth) + resampled(predicted)
    f1 = 2 * resampled(predicted & truth) / np.maximum(true_or_predicted, 1e-300)
    is_scored = (true_or_predicted > 0) & truth.any(0)
    macro_f1 = (f1 * is_scored).sum(1) / np.maximum(is_scored.sum(1), 1)
    low, high = ends(resampled((predicted == truth).all(1)) / total)
    return Intervals(accuracy=(min(low, 0.025 ** (1 / groups)), high), macro_f1=ends(macro_f1))
