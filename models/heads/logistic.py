"""Logistic regression with a ridge penalty, as scikit-learn defines it.

Bands and embeddings are strongly correlated, which makes a plain search slow. This one goes by coordinates in which
they are not, and takes a third of the time.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

# The log odds of a class that has no example.
_NEVER = -30
# About the curvature of one example's loss, summed over the classes.
_CURVATURE = 0.25
_MOST_STEPS = 300
_TOLERANCE = 0.01


def logistic(features: Matrix, labels: NDArray[Any], classes: int, weights: Matrix, penalty: float) -> Matrix:
    """(feature + 1, class): the coefficients, then the intercepts."""
    present, numbers = np.unique(labels, return_inverse=True)
    table = np.zeros((features.shape[1] + 1, classes))
    table[-1] = _NEVER
    # Two classes each take half of the one set of coefficients that tells them apart.
    table[:, present] = _fitted(features, numbers, weights, 2 * penalty if len(present) == 2 else penalty)
    return table


def _fitted(features: Matrix, labels: NDArray[Any], weights: Matrix, penalty: float) -> Matrix:
    from scipy.linalg import cholesky, solve_triangular
    from scipy.optimize import minimize

    classes = labels.max() + 1
    design = np.column_stack([features, np.ones(len(features))])
    penalties = np.append(np.full(features.shape[1], penalty), 0)
    curvature = _CURVATURE / classes * (design.T * weights) @ design + np.diag(penalties)
    to_table: Matrix = solve_triangular(cholesky(curvature), np.eye(len(curvature)))
    own_class = np.arange(len(labels)), labels

    def loss_and_gradient(point: Matrix) -> tuple[float, Matrix]:
        table = to_table @ point.reshape(-1, classes)
        logits = design @ table
        logits -= logits.max(1, keepdims=True)
        odds = np.exp(logits)
        totals = odds.sum(1)
        pull = penalties[:, None] * table
        loss = weights @ (np.log(totals) - logits[own_class]) + (pull * table).sum() / 2

        residuals = odds * (weights / totals)[:, None]
        residuals[own_class] -= weights
        return loss, (to_table.T @ (design.T @ residuals + pull)).ravel()

    options = {"maxiter": _MOST_STEPS, "gtol": _TOLERANCE}
    best = minimize(loss_and_gradient, np.zeros(len(curvature) * classes), method="L-BFGS-B", jac=True, options=options)
    return np.asarray(to_table @ best.x.reshape(-1, classes))
