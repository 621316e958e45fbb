"""Fit a linear head, with its penalty chosen by cross-validation."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold

from prestomap.models.errors import ModelError
from prestomap.models.heads import Head, Scaler

_PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1)
_UNVALIDATED_PENALTY = 10.0
_FOLDS = 5


def fit_head(
    features: NDArray[np.float32], targets: NDArray[Any], groups: NDArray[Any], classes: tuple[str, ...] = ()
) -> Head:
    """Logistic regression where there are `classes`, which `targets` then indexes, and ridge regression otherwise.

    Pixels that share a value in `groups` are near copies, such as those of one field, and stay in one fold.
    """
    if classes and (absent := [name for index, name in enumerate(classes) if index not in targets]):
        raise ModelError(f"There is no example of {', '.join(absent)}. Add labels, or leave the class out.")
    scaler = Scaler.of(features)
    scaled = scaler(features).astype(np.float64)
    model = _fit(scaled, targets, _choose_penalty(scaled, targets, groups, len(classes)), len(classes))
    weight, bias = np.atleast_2d(model.coef_).T, np.atleast_1d(model.intercept_)
    if len(classes) == 2:  # scikit-learn keeps only the second class's log odds.
        weight, bias = np.hstack([np.zeros_like(weight), weight]), np.hstack([0, bias])
    return Head(scaler, weight.astype(np.float32), bias.astype(np.float32), classes)


def _fit(features: NDArray[np.float64], targets: NDArray[Any], penalty: float, classes: int) -> Any:
    model = LogisticRegression(C=1 / penalty, max_iter=1000, tol=1e-5) if classes else Ridge(alpha=penalty)
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        return model.fit(features, targets)


def _choose_penalty(features: NDArray[np.float64], targets: NDArray[Any], groups: NDArray[Any], classes: int) -> float:
    if len(np.unique(groups)) < _FOLDS:
        return _UNVALIDATED_PENALTY
    folds = list(GroupKFold(_FOLDS, shuffle=True, random_state=0).split(features, groups=groups))
    if classes:
        folds = [(train, test) for train, test in folds if len(np.unique(targets[train])) > 1]

    def loss(penalty: float) -> float:
        total = 0.0
        for train, test in folds:
            model = _fit(features[train], targets[train], penalty, classes)
            if classes:  # The Brier score, which unlike log loss survives a class that a fold never saw.
                residual = np.eye(classes)[targets[test]]
                residual[:, model.classes_] -= model.predict_proba(features[test])
            else:
                residual = targets[test] - model.predict(features[test])
            total += float((residual**2).sum())
        return total

    return min(_PENALTIES, key=loss)
