"""Scores on the same samples, and what their difference shows."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.models.heads.features import Features
from prestomap.models.heads.paired import Difference, paired_difference
from prestomap.models.heads.scores import scores

Verdict = Literal["better", "worse", "no clear difference"]
_VERDICTS: dict[int, Verdict] = {1: "better", -1: "worse", 0: "no clear difference"}
# Smaller differences are those that another seed makes.
_NEGLIGIBLE_ACCURACY = 0.005
_NEGLIGIBLE_BRIER = 0.03
_NEGLIGIBLE_SHARE_OF_RMSE = 0.02


class Predictions(NamedTuple):
    """(sample, output), in the classes of the samples. Values have no `decisions`."""

    outputs: Features
    decisions: NDArray[np.bool_] | None

    def take(self, rows: Any) -> "Predictions":
        return Predictions(self.outputs[rows], None if self.decisions is None else self.decisions[rows])


@dataclass(frozen=True)
class Score:
    """One fit's. `brier` is the mean squared error of its probabilities."""

    accuracy: float | None = None
    macro_f1: float | None = None
    brier: float | None = None
    rmse: float | None = None


@dataclass(frozen=True)
class Contrast:
    """The latest fit's score less an earlier one's, with its paired 95% interval, and the verdict on the latest."""

    metric: Literal["accuracy", "brier", "rmse"]
    difference: float
    low: float
    high: float
    verdict: Verdict


@dataclass(frozen=True)
class Samples:
    """What every fit is scored on. `blocks` are taken to be independent of each other, and `fields` is a count."""

    task: Any
    classes: tuple[str, ...]
    targets: Features
    weights: NDArray[np.float64]
    blocks: NDArray[Any]
    fields: int

    def score(self, predictions: Predictions) -> Score:
        figures = scores(
            self.task, predictions.outputs, self.targets, self.classes, self.weights, predictions.decisions
        )
        if predictions.decisions is None:
            return Score(rmse=figures.rmse)
        macro_f1 = np.mean([of_class.f1 or 0 for of_class in figures.classes.values() if of_class.support])
        brier = np.average(self._squared_errors(predictions), weights=self.weights)
        return Score(figures.accuracy, float(macro_f1), float(brier))

    def contrast(self, latest: Predictions, earlier: Predictions) -> Contrast:
        """By accuracy; or if that shows nothing and the probabilities do, by those."""
        errors = paired_difference(
            self._squared_errors(latest) - self._squared_errors(earlier), self.weights, self.blocks
        )
        if self.task == "regression":
            both = (self.score(latest).rmse or 0) + (self.score(earlier).rmse or 0)
            rmse = errors.scaled(1 / max(both, 1e-300))
            return _contrast("rmse", rmse, -rmse.sign(_NEGLIGIBLE_SHARE_OF_RMSE * both / 2))
        gains = self._are_right(latest).astype(float) - self._are_right(earlier)
        accuracy = paired_difference(gains, self.weights, self.blocks, unseen=1 / self.fields)
        if errors.sign(_NEGLIGIBLE_BRIER) and not accuracy.sign(_NEGLIGIBLE_ACCURACY):
            return _contrast("brier", errors, -errors.sign(_NEGLIGIBLE_BRIER))
        return _contrast("accuracy", accuracy, accuracy.sign(_NEGLIGIBLE_ACCURACY))

    def _squared_errors(self, predictions: Predictions) -> NDArray[np.float64]:
        return np.asarray(((predictions.outputs.astype(float) - self.targets) ** 2).sum(1))

    def _are_right(self, predictions: Predictions) -> NDArray[np.bool_]:
        return np.asarray(np.equal(np.asarray(predictions.decisions), self.targets > 0.5).all(1))


def _contrast(metric: Any, difference: Difference, sign: int) -> Contrast:
    return Contrast(metric, difference.mean, difference.low, difference.high, _VERDICTS[sign])


def overall(contrasts: list[Contrast]) -> Verdict:
    """A clear difference in the folds or in the test counts, unless the other is clearly the opposite."""
    clear = {contrast.verdict for contrast in contrasts} - {_VERDICTS[0]}
    return clear.pop() if len(clear) == 1 else _VERDICTS[0]
