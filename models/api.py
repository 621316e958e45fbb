"""Presto for series and images that you already have."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prestomap.models import gaps
from prestomap.models.encoder import Encoder, NoEncoder
from prestomap.models.errors import ModelError
from prestomap.models.gap_plan import GapPlan
from prestomap.models.heads.estimators import Task
from prestomap.models.heads.features import Features
from prestomap.models.heads.fit import HeadKind, fit_head
from prestomap.models.heads.given import NEVER_STORED
from prestomap.models.heads.head import Head
from prestomap.models.heads.portions import Batch, unlearnt
from prestomap.models.heads.selection import FeatureSet
from prestomap.models.heads.targets import Priors
from prestomap.models.presto.embed import PrestoEncoder
from prestomap.models.series import Samples, calendar_of

# In so many samples, what all of them lack is no longer chance.
_MANY_SAMPLES = 20
_GAP_REMEDY = "Add what they lack, or fit a head with their gaps: `presto.fit(..., like=samples)`."


class Presto(PrestoEncoder):
    """Presto's encoder, with the published weights or those of a file, and a way to fit heads on it."""

    def fit(
        self,
        samples: Samples,
        labels: ArrayLike,
        task: Task = "classification",
        *,
        head: HeadKind | Any = "auto",
        features: FeatureSet = "auto",
        groups: ArrayLike | None = None,
        classes: Sequence[str] | None = None,
        priors: Priors = "labels",
        areas: ArrayLike | None = None,
        like: Samples | GapPlan | None = None,
        seed: int = 0,
        assess: bool = True,
    ) -> "Predictor":
        """Fit a head on this encoder. The arguments are those of `fit_head`."""
        fitted = fit_head(
            self,
            samples,
            labels,
            task,
            head=head,
            features=features,
            groups=groups,
            classes=classes,
            priors=priors,
            areas=areas,
            like=like,
            seed=seed,
            assess=assess,
        )
        return Predictor(self, fitted)


@dataclass(frozen=True)
class Predictor:
    """An encoder with a head that was fitted on it. `head.card` has what was chosen, and its accuracy."""

    encoder: Encoder
    head: Head

    def outputs(self, samples: Samples) -> Features:
        """(sample, class) probabilities in the order of `head.classes`, or (sample, 1) values.

        They are NaN for a sample that has none of the satellite bands that the head was fitted on, or a long gap that
        none of its examples had. If most samples have such a gap, they are refused.
        """
        batch = Batch(samples)
        self._check_months(batch)
        refused = self._check_gaps(batch)
        outputs = batch.outputs(self.head, self.encoder)
        outputs[refused] = np.nan
        return outputs

    def predict(self, samples: Samples) -> NDArray[Any]:
        """Class names, values, or for `multilabel` (sample, class) booleans. Those without outputs are masked."""
        outputs = self.outputs(samples)
        unknown = np.isnan(outputs[:, 0])
        predicted: NDArray[Any]
        if self.head.task == "regression":
            predicted = outputs[:, 0]
        elif self.head.task == "multilabel":
            predicted = self.head.decide(outputs)
            unknown = np.isnan(outputs)
        else:
            classes = np.array(self.head.classes).astype(self.head.card.label_type)
            predicted = classes[self.head.decide(outputs).argmax(1)]
        return np.ma.masked_array(predicted, unknown) if unknown.any() else predicted

    def _check_months(self, batch: Batch) -> None:
        calendar = self.head.card.calendar
        if calendar and calendar_of(batch.samples) != calendar:
            months = [month + 1 for month in calendar]
            raise ModelError(f"This head was fitted on series of the months {months}. Give it those, or fit another.")
        if self.head.view and self.head.view.visible.shape[1] != batch.cells.shape[1]:
            steps = self.head.view.visible.shape[1]
            raise ModelError(f"This head was fitted on series of {steps} steps. Give it those, or fit another.")

    def _check_gaps(self, batch: Batch) -> NDArray[np.bool_]:
        """The samples that are to have no outputs, as they lack too much."""
        batch.check_extra_variables(self.head)
        extra_variables = self.head.card.extra_variables
        view = self.head.views(batch.cells.shape[1])[0]
        is_observed = gaps.has_any(batch.cells, gaps.telling(view.visible))
        are_many = is_observed.sum() >= _MANY_SAMPLES
        never_learnt = unlearnt(self.head, batch.cells, share=0)

        lacking = unlearnt(self.head, batch.cells) if are_many else never_learnt
        lacking = lacking[..., is_observed]
        if lacking.any((0, 1)).sum() > is_observed.sum() / 2:
            what = _in_words(gaps.anywhere(lacking), extra_variables)
            raise ModelError(f"Most samples lack {what}, which this head was fitted with. {_GAP_REMEDY}")
        absent = view.visible & (view.gap_shares <= gaps.SELDOM) & ~gaps.anywhere(batch.cells)
        if are_many and absent.any():
            message = (
                f"No sample has {_in_words(absent, extra_variables)}, which this head was fitted with. {_GAP_REMEDY}"
            )
            warnings.warn(message, stacklevel=3)

        if self.head.view is None:  # Its examples' gaps are not known.
            return np.zeros(len(batch), bool)
        return np.asarray(never_learnt.any((0, 1)))

    def save(self, path: str | Path) -> None:
        if self.head.is_given:
            raise ModelError(NEVER_STORED)
        Path(path).write_bytes(self.head.to_bytes())

    @classmethod
    def load(cls, path: str | Path, presto: Encoder | None = None) -> "Predictor":
        """`presto` is the encoder that the head was fitted on, of whatever kind, if it was fitted on one."""
        head = Head.from_bytes(Path(path).read_bytes(), str(path))
        if head.is_given:
            raise ModelError(f"{path} only describes a {head.card.architecture}. {NEVER_STORED}")
        if presto is None and head.needs_encoder:
            raise ModelError(f"{path} was fitted on an encoder. Give that too: `Predictor.load(path, presto)`.")
        encoder = presto or NoEncoder()
        if head.needs_encoder and head.card.encoder != encoder.fingerprint():
            raise ModelError(f"{path} was fitted on another encoder. Load that one, or fit the head again.")
        return cls(encoder, head)


def _in_words(cells: gaps.Cells, extra_variables: tuple[str, ...]) -> str:
    """Some (channel, step) cells."""
    channels = ", ".join(np.array(gaps.INPUTS + extra_variables)[cells.any(1)])
    if cells.any(0).all():
        return channels
    steps = np.flatnonzero(cells.any(0)) + 1
    return f"{channels} at the steps {steps.tolist()}"
