"""How much a head's outputs speak against a label, for `review`, `parcels` and the report alike."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import erf

from prestomap.models.heads.decision import decide
from prestomap.models.heads.features import Features
from prestomap.pipeline.labels import merging
from prestomap.pipeline.labels.values import SEVERAL
from prestomap.pipeline.methods.pixel.examples import Examples, targets_of
from prestomap.pipeline.storage.fits import DoubtfulLabel

# A label is disputed if another class is predicted, and its own has at most this probability.
MOST_PROBABLE_MISMATCH = 0.15
# A value is disputed if it is off by so many of the errors' standard deviations.
_DEVIATIONS = 3
_DEVIATIONS_IN_A_MEDIAN_ERROR = 0.6745
_SHOWN = 8


def judged(
    outputs: Features, values: pd.Series, task: str, classes: tuple[str, ...], thresholds: Features
) -> pd.DataFrame:
    """For each label and its outputs: what is `predicted`, the `doubt` from 0 to 1, and whether it is a `mismatch`.

    A class has its `confidence` too.
    """
    targets = targets_of(values, task, classes)
    if task == "regression":
        errors = np.abs(outputs - targets)[:, 0]
        deviations = errors / max(np.median(errors) / _DEVIATIONS_IN_A_MEDIAN_ERROR, 1e-30) if len(errors) else errors
        columns = {
            "predicted": outputs[:, 0],
            "doubt": erf(deviations / _DEVIATIONS),
            "mismatch": deviations > _DEVIATIONS,
        }
        return pd.DataFrame(columns, values.index)

    decisions = decide(task, outputs, thresholds)
    label_probability = _probability_of(targets > 0.5, outputs, task)
    differs = (decisions != (targets > 0.5)).any(1)
    return pd.DataFrame(
        {
            "predicted": _names(decisions, classes, task),
            "confidence": _probability_of(decisions, outputs, task),
            "doubt": 1 - label_probability,
            "mismatch": differs & (label_probability <= MOST_PROBABLE_MISMATCH),
        },
        values.index,
    )


def _probability_of(chosen: NDArray[np.bool_], probabilities: Features, task: str) -> Features:
    """For `multilabel`, that of the least probable of its presences and absences."""
    if task == "multilabel":
        return np.asarray(np.where(chosen, probabilities, 1 - probabilities).min(1))
    return np.asarray((probabilities * chosen).sum(1))


def _names(decisions: NDArray[np.bool_], classes: tuple[str, ...], task: str) -> list[str] | NDArray[np.str_]:
    if task == "multilabel":
        return [SEVERAL.join(np.array(classes)[row]) or "none" for row in decisions]
    return np.asarray(np.array(classes)[decisions.argmax(1)])


def judged_fields(examples: Examples, task: str, classes: tuple[str, ...], thresholds: Features) -> pd.DataFrame:
    """Each field of a fit that has out-of-fold outputs, by the mean of its pixels'. The most doubtful come first."""
    field = merging.fields(examples.pixels)
    outputs = pd.DataFrame(examples.out_of_fold).groupby(field).mean().dropna()
    values = examples.pixels["value"].groupby(field).first()[outputs.index]
    verdicts = judged(outputs.to_numpy(np.float32), values, task, classes, thresholds).assign(label=values)
    return verdicts.sort_values(["mismatch", "doubt"], ascending=False, kind="stable")


def most_doubtful(examples: Examples, verdicts: pd.DataFrame) -> list[DoubtfulLabel]:
    """Of the mismatches among `judged_fields`."""
    field = merging.fields(examples.pixels)
    rows = examples.series.rows_of(examples.pixels)
    labels = []
    for verdict in verdicts[verdicts["mismatch"]].head(_SHOWN).itertuples():
        series = examples.series.series[rows[(field == verdict.Index).to_numpy() & (rows >= 0)]]
        ndvi = pd.DataFrame(series.ndvi(), dtype=float).median().round(3)
        lat, lon = series.latlon[0].round(5)
        labels.append(
            DoubtfulLabel(
                lon=lon,
                lat=lat,
                label=_in_words(verdict.label),
                predicted=_in_words(verdict.predicted),
                doubt=verdict.doubt,
                ndvi=ndvi.astype(object).where(ndvi.notna(), None).tolist(),
            )
        )
    return labels


def _in_words(value: object) -> str:
    return value or "none" if isinstance(value, str) else f"{value:.4g}"
