"""A head fitted again without some of its examples, to judge places that taught it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.models import gaps
from prestomap.models.encoder import Encoder, NoEncoder, embed_samples
from prestomap.models.heads.estimators import Examples
from prestomap.models.heads.features import Features, sample_features
from prestomap.models.heads.fit import fit_head
from prestomap.models.heads.forest import TREES
from prestomap.models.heads.head import Head, Member
from prestomap.models.heads.portions import Batch
from prestomap.models.heads.selection import learners_of
from prestomap.models.heads.training import balanced_weights
from prestomap.models.series import Series


@dataclass(frozen=True)
class FoldHeads:
    """For each fold, a head that has not seen it.

    Attributes:
        has_learnt: (fold, class): whether that head had an example of the class.
    """

    classes: tuple[str, ...]
    heads: tuple[Head, ...]
    has_learnt: NDArray[np.bool_]

    def outputs(self, series: Series, folds: NDArray[np.intp], encoder: Encoder) -> Features:
        """(sample, output), each by the head of its fold. NaN for a sample of which that would see nothing."""
        outputs = np.zeros((len(series), len(self.classes) or 1), np.float32)
        for fold in np.unique(folds):
            head = self.heads[fold]
            rows = np.flatnonzero(folds == fold)
            columns = [self.classes.index(name) for name in head.classes] or [0]
            outputs[rows[:, None], columns] = Batch(series[rows]).outputs(head, encoder)
        outputs[np.isnan(outputs).any(1)] = np.nan
        return outputs


def fold_heads(
    head: Head,
    encoder: Encoder,
    series: Series,
    targets: Features,
    left_out: Sequence[NDArray[np.bool_]],
    seed: int = 0,
    estimator: Any = None,
) -> FoldHeads:
    """They keep the head's choice of learners, its calibration and its thresholds.

    Args:
        series: The head's examples, with their (sample, output) `targets`.
        left_out: For each fold, the examples that its head must not see.
        estimator: The scikit-learn estimator, if the head is one.
    """
    if head.finetuned:
        heads = [_finetuned(head, encoder, series[~unseen], targets[~unseen], seed) for unseen in left_out]
    else:
        by_part = [
            _refitted(part, encoder, series, targets, left_out, seed, estimator) for part in (head, *head.alternatives)
        ]
        heads = [replace(main, alternatives=tuple(others)) for main, *others in zip(*by_part, strict=True)]
    has_learnt = np.array([(targets[~unseen] > 0.5).any(0) for unseen in left_out])
    return FoldHeads(head.classes, tuple(heads), has_learnt)


def _refitted(
    head: Head,
    encoder: Encoder,
    series: Series,
    targets: Features,
    left_out: Sequence[NDArray[np.bool_]],
    seed: int,
    estimator: Any,
) -> list[Head]:
    """The examples are embedded once for all folds."""
    shown = head.views(series.values.shape[1])[0].show(series)
    embeddings = embed_samples(encoder if head.needs_encoder else NoEncoder(), shown)
    features = head.scaler(np.concatenate([embeddings, sample_features(shown)], axis=1))
    strata = targets.argmax(1) if head.task == "classification" else np.zeros(len(targets), np.intp)
    examples = Examples(head.task, features, targets, balanced_weights(strata))
    heads = []
    for unseen in left_out:
        members = [
            Member(learner.fit(examples, ~unseen, TREES, seed), learner.columns)
            for learner in learners_of(head, estimator)
        ]
        heads.append(replace(head, members=tuple(members)))
    return heads


def _finetuned(head: Head, encoder: Encoder, series: Series, targets: Features, seed: int) -> Head:
    """Without the classes that have no example here."""
    shown = head.views(series.values.shape[1])[0].visible
    is_present = np.asarray((targets > 0.5).any(0))
    classes = [name for name, has_example in zip(head.classes, is_present, strict=False) if has_example]
    labels: NDArray[Any] = targets[:, 0]
    if head.task == "classification":
        labels = np.array(head.classes)[targets.argmax(1)]
    elif head.task == "multilabel":
        labels = targets[:, is_present]
    like = gaps.keep_only(series, shown[..., None])
    return fit_head(
        encoder, series, labels, head.task, head="finetune", classes=classes, like=like, seed=seed, assess=False
    )
