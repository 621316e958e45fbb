"""A scikit-learn estimator that a user gives as a head. It is fitted and run, and never stored."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.models.errors import ModelError
from prestomap.models.heads.estimators import Examples, Task, activate
from prestomap.models.heads.features import Features

NEVER_STORED = "A scikit-learn estimator is never stored. Give it to the job as the map's `head`, with its labels."


def name_of(estimator: Any) -> str:
    return type(estimator).__name__


def fingerprint_of(estimator: Any) -> str:
    """Of its class and parameters, and not of anything that it has learnt."""
    import joblib
    from sklearn.base import clone

    with _explaining(estimator):
        return hashlib.sha256(joblib.hash(clone(estimator)).encode()).hexdigest()[:20]


def check_estimator(estimator: Any, task: str) -> None:
    from sklearn.base import is_classifier, is_regressor

    if isinstance(estimator, type):
        raise ModelError(f"`head` is the class {estimator.__name__}. Give an instance: {estimator.__name__}().")
    if not all(hasattr(estimator, method) for method in ("fit", "predict", "get_params")):
        raise ModelError(f"`head` is a {name_of(estimator)}. Give a name, or a scikit-learn estimator.")
    is_other_kind = is_classifier if task == "regression" else is_regressor
    if hasattr(estimator, "__sklearn_tags__") and is_other_kind(estimator):
        needed = "regressor" if task == "regression" else "classifier"
        raise ModelError(f"`head` is a {name_of(estimator)}, and a {task} needs a {needed}.")


@dataclass(frozen=True)
class Given:
    """The fitted estimator; or for `multilabel` one for each class. One that was read from a file has none."""

    fitted: tuple[Any, ...] = ()
    outputs: int = 0

    @classmethod
    def fit(cls, template: Any, data: Examples, seed: int) -> "Given":
        if data.task == "classification":
            columns = [data.targets.argmax(1)]
        elif data.task == "multilabel":
            columns = list(data.targets.T.astype(int))
        else:
            columns = [data.targets[:, 0]]
        return cls(tuple(_fitted_copy(template, data, column, seed) for column in columns), data.targets.shape[1])

    def predict(self, features: Features, task: Task) -> Features:
        if not self.fitted:
            raise ModelError(NEVER_STORED)
        with _explaining(self.fitted[0]):
            if task == "regression":
                return np.asarray(self.fitted[0].predict(features), np.float32).reshape(-1, 1)
            if task == "multilabel":
                return np.column_stack([_probabilities(estimator, features, 2)[:, 1] for estimator in self.fitted])
            return _probabilities(self.fitted[0], features, self.outputs)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {}


def _fitted_copy(template: Any, data: Examples, labels: NDArray[Any], seed: int) -> Any:
    """It is seeded, so that a run that is resumed maps with the same model."""
    from sklearn.base import clone
    from sklearn.dummy import DummyClassifier
    from sklearn.utils.validation import has_fit_parameter

    if data.task != "regression" and len(np.unique(labels)) == 1:
        return DummyClassifier().fit(data.features, labels)
    with _explaining(template):
        estimator = clone(template)
        parameters = estimator.get_params()
        unseeded = [name for name in parameters if name.endswith("random_state") and parameters[name] is None]
        estimator.set_params(**dict.fromkeys(unseeded, seed))
        weights = {"sample_weight": data.weights} if has_fit_parameter(estimator, "sample_weight") else {}
        # Some estimators take only the numbers from 0 as classes, with none left out.
        if data.task != "regression":
            present, labels = np.unique(labels, return_inverse=True)
            return _Renumbered(estimator.fit(data.features, labels, **weights), present)
        return estimator.fit(data.features, labels, **weights)


@dataclass(frozen=True)
class _Renumbered:
    """A classifier whose class 0 is our class `classes_[0]`, and so on."""

    estimator: Any
    classes_: NDArray[np.intp]

    def predict_proba(self, features: Features) -> NDArray[Any]:
        if hasattr(self.estimator, "predict_proba"):
            return np.asarray(self.estimator.predict_proba(features))
        if hasattr(self.estimator, "decision_function"):
            scores = np.asarray(self.estimator.decision_function(features), np.float32)
            scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
            return activate(scores, "classification")
        return np.asarray(np.eye(len(self.classes_))[self.estimator.predict(features)])


def _probabilities(classifier: Any, features: Features, classes: int) -> Features:
    probabilities = np.zeros((len(features), classes), np.float32)
    probabilities[:, classifier.classes_] = classifier.predict_proba(features)
    return probabilities


@contextmanager
def _explaining(estimator: Any) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        name = name_of(getattr(estimator, "estimator", estimator) if isinstance(estimator, _Renumbered) else estimator)
        raise ModelError(f"The head {name} failed: {error}") from error
