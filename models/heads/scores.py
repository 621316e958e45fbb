"""How well predictions match (sample, output) targets."""

from typing import Any

import numpy as np

from prestomap.models.heads.estimators import Task
from prestomap.models.heads.features import Features


def scores(task: Task, predicted: Features, targets: Features, classes: tuple[str, ...] = ()) -> dict[str, Any]:
    """`confusion` has a row for each true class, and a column for each predicted one."""
    if task == "regression":
        errors = (predicted - targets).astype(np.float64)
        return {
            "rmse": float(np.sqrt((errors**2).mean())),
            "mae": float(np.abs(errors).mean()),
            "bias": float(errors.mean()),
            "r2": float(1 - (errors**2).mean() / targets.var()) if targets.var() else None,
        }
    truth = targets > 0.5
    said = predicted > 0.5 if task == "multilabel" else np.arange(truth.shape[1]) == predicted.argmax(1)[:, None]
    hits, support, claims = (said & truth).sum(0), truth.sum(0), said.sum(0)
    f1 = 2 * hits / np.maximum(support + claims, 1)
    result = {
        "accuracy": float((said == truth).all(1).mean()),
        "macro_f1": float(f1[support + claims > 0].mean()),
        "weighted_f1": float(f1 @ support / max(support.sum(), 1)),
        "classes": {
            name: {
                "precision": float(hits[index] / claims[index]) if claims[index] else None,
                "recall": float(hits[index] / support[index]) if support[index] else None,
                "f1": float(f1[index]),
                "support": int(support[index]),
            }
            for index, name in enumerate(classes)
        },
    }
    if task == "classification":
        confidence = predicted.max(1)
        gaps = np.bincount((confidence * 10).astype(int).clip(0, 9), confidence - (said & truth).any(1))
        result |= {
            "confusion": (truth.T.astype(int) @ said).tolist(),
            "calibration_error": float(np.abs(gaps).sum() / len(truth)),
        }
    return result
