"""How well predictions match (sample, output) targets, and how sure that is."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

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
    said: NDArray[np.bool_] | None = None,
) -> dict[str, Any]:
    """`said` has the (sample, class) decisions, if they are not simply the likeliest.

    `confusion` counts samples, with a row for each true class and a column for each predicted one.
    """
    weights = np.ones(len(targets)) if weights is None else weights
    weights = weights / weights.sum()
    if task == "regression":
        return _value_scores(predicted[:, 0].astype(np.float64), targets[:, 0].astype(np.float64), weights)
    truth = targets > 0.5
    said = decide(task, predicted, plain_thresholds(task, truth.shape[1])) if said is None else said
    hits = weights @ (said & truth)
    support = weights @ truth
    claims = weights @ said
    f1 = 2 * hits / np.maximum(support + claims, 1e-300)
    result = {
        "accuracy": float(weights @ (said == truth).all(1)),
        "macro_f1": float(f1[support + claims > 0].mean()),
        "weighted_f1": float(f1 @ support / max(support.sum(), 1e-300)),
        "classes": {
            name: {
                "precision": float(hits[index] / claims[index]) if claims[index] else None,
                "recall": float(hits[index] / support[index]) if support[index] else None,
                "f1": float(f1[index]),
                "support": int(truth[:, index].sum()),
            }
            for index, name in enumerate(classes)
        },
    }
    if task == "classification":
        confidence = (predicted * said).sum(1)
        result["confusion"] = (truth.T.astype(int) @ said).tolist()
        result["calibration_error"] = _calibration_error(confidence, (said & truth).sum(1), weights)
    return result


def _value_scores(predicted: NDArray[Any], truth: NDArray[Any], weights: NDArray[Any]) -> dict[str, Any]:
    errors = predicted - truth
    variance = weights @ (truth - weights @ truth) ** 2
    return {
        "rmse": float(np.sqrt(weights @ errors**2)),
        "mae": float(weights @ np.abs(errors)),
        "bias": float(weights @ errors),
        "r2": float(1 - weights @ errors**2 / variance) if np.ptp(truth) else None,
    }


def _calibration_error(stated: NDArray[Any], happened: NDArray[Any], weights: NDArray[Any]) -> float:
    bins = (stated * _BINS).astype(int).clip(0, _BINS - 1)
    return float(np.abs(np.bincount(bins, weights * (stated - happened))).sum())


def class_calibration(
    probabilities: Features, truth: NDArray[np.bool_], said: NDArray[np.bool_], weights: NDArray[Any]
) -> dict[str, float | None]:
    """For one class: its share of the land three ways, and its mean probability where it is predicted."""
    return {
        "true_share": float(np.average(truth, weights=weights)),
        "mean_probability": float(np.average(probabilities, weights=weights)),
        "predicted_share": float(np.average(said, weights=weights)),
        "stated": float(np.average(probabilities[said], weights=weights[said])) if said.any() else None,
    }


def intervals(
    task: Task,
    predicted: NDArray[Any],
    targets: Features,
    weights: NDArray[Any],
    blocks: NDArray[Any],
    groups: int,
) -> dict[str, list[float]]:
    """95% intervals, from resampling whole blocks. For classes, `predicted` holds the decisions.

    The percentiles are widened for few blocks (Hesterberg, 2015). An accuracy's lower end also allows for a kind of
    field that none of so many `groups` happened to be.
    """
    block = np.unique(blocks, return_inverse=True)[1]
    count = int(block.max()) + 1
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)

    def resampled(values: NDArray[Any]) -> NDArray[Any]:
        """(resample, ...) weighted sums."""
        sums = np.zeros((count, *values.shape[1:]))
        np.add.at(sums, block, (values.T * weights).T)
        return np.asarray(draws @ sums)

    total = resampled(np.ones(len(weights)))
    if task == "regression":
        figures = {"rmse": np.sqrt(resampled((predicted - targets)[:, 0] ** 2) / total)}
    else:
        truth = targets > 0.5
        either = resampled(truth) + resampled(predicted)
        f1 = 2 * resampled(predicted & truth) / np.maximum(either, 1e-300)
        scored = (either > 0) & truth.any(0)
        figures = {
            "accuracy": resampled((predicted == truth).all(1)) / total,
            "macro_f1": (f1 * scored).sum(1) / np.maximum(scored.sum(1), 1),
        }
    freedom = max(count - 1, 1)
    tail = ndtr(-stdtrit(freedom, 0.975) * (count / freedom) ** 0.5)
    found = {name: np.quantile(values, [tail, 1 - tail]).tolist() for name, values in figures.items()}
    if "accuracy" in found:
        found["accuracy"][0] = min(found["accuracy"][0], 0.025 ** (1 / groups))
    return found
