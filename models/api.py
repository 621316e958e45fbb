"""Presto for series and images that you already have."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prestomap.models.errors import ModelError
from prestomap.models.heads.blocks import Blocks
from prestomap.models.heads.estimators import Task
from prestomap.models.heads.features import Features, series_features
from prestomap.models.heads.finetune import finetune
from prestomap.models.heads.head import Head
from prestomap.models.heads.selection import FeatureSet, Kind, Training, fit_head
from prestomap.models.modules import Precision, usable
from prestomap.models.presto.embed import Embedder
from prestomap.models.presto.weights import Weights
from prestomap.models.series import Images, Series

Samples = Series | Images
HeadKind = Kind | Literal["finetune"]


class Presto:
    """An encoder: the published one, or one from a file."""

    def __init__(
        self, weights: Weights | str | Path = "presto", precision: Precision = "auto", device: str = "cpu"
    ) -> None:
        if not isinstance(weights, Weights):
            weights = Weights.published() if weights == "presto" else Weights.load(Path(weights))
        self.weights, self.precision, self.device = weights, precision, usable(device)
        self._embed = Embedder(weights, precision, device)

    def embed(self, samples: Samples) -> Features:
        """(pixel, width); or for images (image, 2 x width), the mean and then the deviation over their pixels."""
        return samples.pool(self._embed(samples.series)) if isinstance(samples, Images) else self._embed(samples)

    def fit(
        self,
        samples: Samples,
        labels: ArrayLike,
        task: Task = "classification",
        *,
        head: HeadKind = "auto",
        features: FeatureSet = "auto",
        groups: ArrayLike | None = None,
        classes: Sequence[str] | None = None,
        seed: int = 0,
        assess: bool = True,
    ) -> "Predictor":
        """`labels` has a class or a number for each sample; for `multilabel`, a row of 0 and 1 in the order of
        `classes`.

        Samples that share a value in `groups`, such as the pixels of one field, stay in one fold.
        """
        names, targets = encode_targets(np.asarray(labels), task, classes)
        if len(targets) != len(samples) or (groups is not None and len(np.asarray(groups)) != len(samples)):
            raise ModelError(
                f"There are {len(samples)} samples, so give as many labels and groups, not {len(targets)}."
            )
        blocks = Blocks.of(samples.latlon, None if groups is None else np.asarray(groups))
        training = Training(task, names, self.embed(samples), _beside(samples), targets, blocks)
        if head == "finetune":
            pixels = samples.series if isinstance(samples, Images) else samples
            fitted = finetune(self.weights, pixels, training, seed, assess, self.precision, self.device)
        else:
            fitted = fit_head(training, head, features, seed, assess)
        given = np.asarray(labels).dtype
        ties = {
            "encoder": self.weights.fingerprint(),
            "calendar": _calendar(samples),
            "channels": np.flatnonzero(_seen(samples).any(0)).tolist(),
            "label_type": given.name if given.kind in "iuf" and task == "classification" else "str",
        }
        return Predictor(self, replace(fitted, about=fitted.about | ties))


@dataclass(frozen=True)
class Predictor:
    """An encoder with a head that was fitted on it. `head.about` has what was chosen, and its accuracy."""

    presto: Presto
    head: Head

    def outputs(self, samples: Samples) -> Features:
        """(sample, class) probabilities in the order of `head.classes`, or (sample, 1) values.

        They are NaN for a sample that has none of the bands that the head was fitted on.
        """
        if (fitted := self.head.about["calendar"]) and _calendar(samples) != fitted:
            months = [month + 1 for month in fitted]
            raise ModelError(f"This head was fitted on series of the months {months}. Give it those, or fit another.")
        presto = (
            Presto(self.head.encoder, self.presto.precision, self.presto.device) if self.head.encoder else self.presto
        )
        outputs = self.head.predict(presto.embed(samples), _beside(samples))
        if channels := self.head.about["channels"]:
            outputs[~_seen(samples)[:, channels].any(1)] = np.nan
        return outputs

    def predict(self, samples: Samples) -> NDArray[Any]:
        """Class names, values, or for `multilabel` (sample, class) booleans. Those without outputs are masked."""
        outputs = self.outputs(samples)
        found: NDArray[Any] = outputs > 0.5 if self.head.task == "multilabel" else outputs[:, 0]
        if self.head.task == "classification":
            found = np.array(self.head.classes).astype(self.head.about["label_type"])[outputs.argmax(1)]
        unknown = np.isnan(outputs if found.ndim == 2 else outputs[:, 0])
        return np.ma.masked_array(found, unknown) if unknown.any() else found

    def save(self, path: str | Path) -> None:
        Path(path).write_bytes(self.head.to_bytes())

    @classmethod
    def load(cls, path: str | Path, presto: Presto) -> "Predictor":
        head = Head.from_bytes(Path(path).read_bytes(), str(path))
        if head.about["encoder"] != presto.weights.fingerprint():
            raise ModelError(f"{path} was fitted on another encoder. Load that one, or fit the head again.")
        return cls(presto, head)


def encode_targets(
    labels: NDArray[Any], task: Task, classes: Sequence[str] | None = None
) -> tuple[tuple[str, ...], Features]:
    """The classes, and (sample, output) targets."""
    if task not in ("classification", "multilabel", "regression"):
        raise ModelError(f"task is {task!r}. Use classification, multilabel or regression.")
    if labels.ndim != (2 if task == "multilabel" else 1):
        raise ModelError(f"labels has shape {labels.shape}. Give one for each sample, or for `multilabel` a row.")
    if (task != "classification" and labels.dtype.kind not in "biuf") or (
        labels.dtype.kind == "f" and not np.isfinite(labels).all()
    ):
        raise ModelError(f"labels holds NaN or text, which a {task} cannot learn. Leave those samples out.")
    if task == "regression":
        return (), labels[:, None].astype(np.float32)
    if task == "multilabel":
        return tuple(classes or map(str, range(labels.shape[1]))), (labels > 0).astype(np.float32)
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise ModelError('labels holds fractions. To learn values, give task="regression".')
    names = tuple(classes or map(str, np.unique(labels)))
    targets = (labels.astype(str)[:, None] == np.array(names)).astype(np.float32)
    if len(names) < 2 or not targets.any(1).all():
        raise ModelError(f"The classes are {', '.join(names)}. Give at least two, and one for every label.")
    return names, targets


def _beside(samples: Samples) -> Features:
    return samples.pool(series_features(samples.series)) if isinstance(samples, Images) else series_features(samples)


def _seen(samples: Samples) -> NDArray[np.bool_]:
    """(sample, channel): whether it has any value."""
    series = samples.series if isinstance(samples, Images) else samples
    return np.asarray(np.isfinite(series.values).reshape(len(samples), -1, series.values.shape[2]).any(1))


def _calendar(samples: Samples) -> list[int] | None:
    """The months, if every sample has the same."""
    months = (samples.series if isinstance(samples, Images) else samples).months
    return months[0].tolist() if (months == months[0]).all() else None
