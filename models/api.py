"""Presto for series and images that you already have."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prestomap.models import gaps
from prestomap.models.errors import ModelError
from prestomap.models.gap_plan import GapPlan
from prestomap.models.heads.blocks import Blocks
from prestomap.models.heads.estimators import Task
from prestomap.models.heads.features import Features, sample_features
from prestomap.models.heads.finetune import finetune
from prestomap.models.heads.head import Head
from prestomap.models.heads.portions import Batch, Samples, unlearnt, views_of
from prestomap.models.heads.selection import FeatureSet, Kind, learn
from prestomap.models.heads.targets import Priors, check_no_blanks, encode_targets, land_of
from prestomap.models.heads.training import Training
from prestomap.models.heads.validation import conclude
from prestomap.models.modules import Precision, usable
from prestomap.models.presto.embed import Embedder
from prestomap.models.presto.weights import Weights
from prestomap.models.series import Images

HeadKind = Kind | Literal["finetune"]

# In so many samples, what all of them lack is no longer chance.
_A_DATASET = 20


class Presto:
    """An encoder: the published one, or one from a file."""

    def __init__(
        self, weights: Weights | str | Path = "presto", precision: Precision = "auto", device: str = "cpu"
    ) -> None:
        if not isinstance(weights, Weights):
            weights = Weights.published() if weights == "presto" else Weights.load(Path(weights))
        self.weights = weights
        self.precision = precision
        self.device = usable(device)
        self.embedder = Embedder(weights, precision, device)
        self._finetuned: dict[int, tuple[Weights, Embedder]] = {}

    def embed(self, samples: Samples, finetuned: Weights | None = None) -> Features:
        """(pixel, width); or for images (image, 2 x width), the mean and then the deviation over their pixels."""
        embedder = self.embedder
        if finetuned:
            if id(finetuned) not in self._finetuned:  # The weights are kept too, so that their id stays theirs.
                self._finetuned[id(finetuned)] = finetuned, Embedder(finetuned, self.precision, self.device)
            embedder = self._finetuned[id(finetuned)][1]
        return samples.pool(embedder(samples.series)) if isinstance(samples, Images) else embedder(samples)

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
        priors: Priors = "labels",
        areas: ArrayLike | None = None,
        like: Samples | GapPlan | None = None,
        seed: int = 0,
        assess: bool = True,
    ) -> "Predictor":
        """Fit a head.

        Args:
            labels: A class or a number for each sample; for `multilabel`, a row of 0 and 1 in the order of `classes`.
            groups: Samples that share a value, such as the pixels of one field, stay in one fold.
            priors: The classes' shares of what is to be predicted: as among the `labels`, `equal`, or by name.
            areas: The land that each sample stands for, where that differs.
            like: A random sample of what is to be predicted. The head is fitted and scored with its gaps.
        """
        names, targets = encode_targets(np.asarray(labels), task, classes)
        if groups is not None:
            groups = np.asarray(groups)
            check_no_blanks(groups, "groups")
        for name, given in (("labels", targets), ("groups", groups)):
            if given is not None and len(given) != len(samples):
                raise ModelError(f"There are {len(samples)} samples, so give as many {name}, not {len(given)}.")
        blocks = Blocks.of(samples.latlon, groups)
        land = land_of(task, names, targets, areas, priors)
        classes_of_samples = targets.argmax(1) if task == "classification" else None
        plan = like if isinstance(like, GapPlan) else _plan(samples, like, classes_of_samples)

        parts = []
        for part in plan.parts:
            examples, view = part.examples(samples, seed)
            training = Training(task, names, self.embed(examples), sample_features(examples), targets, blocks, land)
            if head == "finetune":
                pixels = examples.series if isinstance(examples, Images) else examples
                learnt = finetune(self.weights, pixels, training, seed, assess, self.precision, self.device)
            else:
                learnt = learn(training, head, features, seed, assess)
            parts.append(replace(learnt, head=replace(learnt.head, view=view)))
        fitted = conclude(parts, [part.share for part in plan.parts], seed)

        label_type = np.asarray(labels).dtype
        ties = {
            "encoder": self.weights.fingerprint(),
            "calendar": _calendar(samples),
            "label_type": label_type.name if label_type.kind in "iuf" and task == "classification" else "str",
        }
        return Predictor(self, replace(fitted, about=fitted.about | ties))


@dataclass(frozen=True)
class Predictor:
    """An encoder with a head that was fitted on it. `head.about` has what was chosen, and its accuracy."""

    presto: Presto
    head: Head

    def outputs(self, samples: Samples) -> Features:
        """(sample, class) probabilities in the order of `head.classes`, or (sample, 1) values.

        They are NaN for a sample that has none of the satellite bands that the head was fitted on, or a long gap that
        none of its examples had. If most samples have such a gap, they are refused.
        """
        batch = Batch(samples)
        self._check_months(batch)
        refused = self._check_gaps(batch)
        outputs = batch.outputs(self.head, self.presto.embed)
        outputs[refused] = np.nan
        return outputs

    def predict(self, samples: Samples) -> NDArray[Any]:
        """Class names, values, or for `multilabel` (sample, class) booleans. Those without outputs are masked."""
        outputs = self.outputs(samples)
        found: NDArray[Any] = outputs[:, 0] if self.head.task == "regression" else self.head.decide(outputs)
        if self.head.task == "classification":
            found = np.array(self.head.classes).astype(self.head.about["label_type"])[found.argmax(1)]
        unknown = np.isnan(outputs if found.ndim == 2 else outputs[:, 0])
        return np.ma.masked_array(found, unknown) if unknown.any() else found

    def _check_months(self, batch: Batch) -> None:
        fitted = self.head.about["calendar"]
        if fitted and _calendar(batch.samples) != fitted:
            months = [month + 1 for month in fitted]
            raise ModelError(f"This head was fitted on series of the months {months}. Give it those, or fit another.")
        if self.head.view and self.head.view.visible.shape != batch.cells.shape[:2]:
            steps = self.head.view.visible.shape[1]
            raise ModelError(f"This head was fitted on series of {steps} steps. Give it those, or fit another.")

    def _check_gaps(self, batch: Batch) -> NDArray[np.bool_]:
        """The samples that are to have no outputs, as they lack too much."""
        view = views_of(self.head, batch.cells.shape[1])[0]
        predicted = gaps.has_any(batch.cells, gaps.telling(view.visible))
        never_learnt = unlearnt(self.head, batch.cells, 0)
        many = predicted.sum() >= _A_DATASET
        lacking = (unlearnt(self.head, batch.cells) if many else never_learnt)[..., predicted]
        remedy = "Add what they lack, or fit a head with their gaps: `presto.fit(..., like=samples)`."
        if lacking.any((0, 1)).sum() > predicted.sum() / 2:
            raise ModelError(
                f"Most samples lack {_named(gaps.anywhere(lacking))}, which this head was fitted with. {remedy}"
            )
        absent = view.visible & (view.gap_shares <= gaps.SELDOM) & ~gaps.anywhere(batch.cells)
        if many and absent.any():
            warnings.warn(f"No sample has {_named(absent)}, which this head was fitted with. {remedy}", stacklevel=3)
        # A head of format 1 does not record its examples' gaps.
        return np.asarray(never_learnt.any((0, 1)) & (self.head.view is not None))

    def save(self, path: str | Path) -> None:
        Path(path).write_bytes(self.head.to_bytes())

    @classmethod
    def load(cls, path: str | Path, presto: Presto) -> "Predictor":
        head = Head.from_bytes(Path(path).read_bytes(), str(path))
        if head.about["encoder"] != presto.weights.fingerprint():
            raise ModelError(f"{path} was fitted on another encoder. Load that one, or fit the head again.")
        return cls(presto, head)


def _plan(samples: Samples, like: Samples | None, classes: NDArray[Any] | None) -> GapPlan:
    like = samples if like is None else like
    if not isinstance(like, type(samples)):
        raise ModelError(f"`like` must be {type(samples).__name__}, as the samples are. Make it in the same way.")
    if _calendar(samples) and _calendar(like) != _calendar(samples):
        raise ModelError("`like` has other months than the samples. Give it the same, with NaN where it has no data.")
    return GapPlan.of(gaps.observed(samples), gaps.observed(like), classes)


def _named(cells: gaps.Cells) -> str:
    """Some (channel, step) cells, in words."""
    channels = ", ".join(np.array(gaps.INPUTS)[cells.any(1)])
    if cells.any(0).all():
        return channels
    return f"{channels} at the steps {(np.flatnonzero(cells.any(0)) + 1).tolist()}"


def _calendar(samples: Samples) -> list[int] | None:
    """The months, if every sample has the same."""
    months = (samples.series if isinstance(samples, Images) else samples).months
    return months[0].tolist() if (months == months[0]).all() else None
