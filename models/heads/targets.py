"""Labels as the targets that a head learns, and the land that each stands for."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from prestomap.models.errors import ModelError
from prestomap.models.heads.estimators import Task
from prestomap.models.heads.features import Features

Priors = Literal["labels", "equal"] | Mapping[Any, float]
# A head squares its targets in 32 bits, which end at 3.4e38.
TOO_LARGE = 1e19


def encode_targets(
    labels: NDArray[Any], task: Task, classes: Sequence[str] | None = None
) -> tuple[tuple[str, ...], Features]:
    """The classes, and (sample, output) targets."""
    if task not in ("classification", "multilabel", "regression"):
        raise ModelError(f"task is {task!r}. Use classification, multilabel or regression.")
    if labels.ndim != (2 if task == "multilabel" else 1):
        raise ModelError(f"labels has shape {labels.shape}. Give one for each sample, or for `multilabel` a row.")
    check_no_blanks(labels, "labels")
    has_text = labels.dtype.kind not in "biuf"
    has_infinity = labels.dtype.kind == "f" and not np.isfinite(labels).all()
    if has_infinity or (has_text and task != "classification"):
        raise ModelError(f"labels holds NaN or text, which a {task} cannot learn. Leave those samples out.")
    if task == "regression":
        if np.abs(labels).max(initial=0) >= TOO_LARGE:
            raise ModelError(f"labels holds {np.abs(labels).max():g}, which is too large to learn. Use a larger unit.")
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


def check_no_blanks(values: NDArray[Any], name: str) -> None:
    """A list of text that holds NaN has become the text "nan" by now."""
    blank = pd.isna(values)
    if values.dtype.kind in "OU":
        blank |= np.isin(values.astype(str), ("", "nan"))
    if blank.any():
        raise ModelError(f"{name} holds NaN or is blank at sample {np.argwhere(blank)[0, 0]}. Leave such samples out.")


def land_of(
    task: Task, classes: tuple[str, ...], targets: Features, areas: ArrayLike | None, priors: Priors
) -> NDArray[np.float64]:
    """The land that each sample stands for: its area, scaled so that the classes have the shares of the priors."""
    land = np.ones(len(targets)) if areas is None else np.asarray(areas, np.float64)
    if land.shape != (len(targets),) or not (np.isfinite(land) & (land > 0)).all():
        raise ModelError(f"There are {len(targets)} samples, so give as many `areas`, each above 0.")
    if isinstance(priors, str) and priors == "labels":
        return land
    if task != "classification":
        raise ModelError(f"`priors` are the shares of classes that exclude each other, which a {task} has not.")
    labelled = land @ targets
    scale_of_class = class_shares(priors, classes, labelled) / np.maximum(labelled, 1e-300)
    return np.asarray(land * (targets @ scale_of_class))


def class_shares(priors: Priors, classes: tuple[str, ...], labelled: NDArray[Any]) -> NDArray[np.float64]:
    """Classes that the priors do not name share what is left, in the proportions of their labelled areas."""
    if isinstance(priors, str):
        if priors not in ("labels", "equal"):
            raise ModelError(f"`priors` is {priors!r}. Use labels, equal, or a share for each class.")
        shares = np.ones(len(classes)) if priors == "equal" else labelled
        return np.asarray(shares / shares.sum())
    if not isinstance(priors, Mapping) or not all(isinstance(share, Real) for share in priors.values()):
        raise ModelError(f'`priors` is {priors!r}. Give a number for each class, as in {{"{classes[0]}": 0.4}}.')
    stated = {str(name): float(share) for name, share in priors.items()}
    unknown = [name for name in stated if name not in classes]
    if unknown:
        raise ModelError(f"`priors` names {unknown[0]}, which no label has. The classes are {', '.join(classes)}.")
    if not all(0 < share < np.inf for share in stated.values()):
        raise ModelError("Every share in `priors` must be above 0. To do without a class, leave its labels out.")
    shares = np.array([stated.get(name, 0) for name in classes], np.float64)
    unnamed = shares == 0
    if unnamed.any():
        if shares.sum() > 1 - 1e-9:
            others = ", ".join(np.array(classes)[unnamed])
            raise ModelError(
                f"`priors` adds up to {shares.sum():g}, which leaves nothing for {others}. "
                "Name every class, or give shares that add up to less than 1, such as 0.4 for 40%."
            )
        shares[unnamed] = (1 - shares.sum()) * labelled[unnamed] / labelled[unnamed].sum()
    return np.asarray(shares / shares.sum())
