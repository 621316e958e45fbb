"""Fit a head on labelled samples, with any encoder or with none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prestomap.models import gaps
from prestomap.models.encoder import Encoder, NoEncoder, embed_samples
from prestomap.models.errors import ModelError
from prestomap.models.gap_plan import GapPlan
from prestomap.models.heads import season
from prestomap.models.heads.blocks import Blocks
from prestomap.models.heads.conclusion import conclude
from prestomap.models.heads.estimators import Task
from prestomap.models.heads.features import FEATURE_CHANNELS, Features, sample_features
from prestomap.models.heads.given import check_estimator
from prestomap.models.heads.head import Head
from prestomap.models.heads.out_of_fold import Fit
from prestomap.models.heads.selection import EstimatorKind, FeatureSet, learn
from prestomap.models.heads.targets import Priors, check_no_blanks, encode_targets, land_of
from prestomap.models.heads.training import TrainingSet
from prestomap.models.presto.embed import as_presto
from prestomap.models.series import Images, Samples, calendar_of, series_of

HeadKind = Literal[EstimatorKind, "finetune"]


def fit_head(
    encoder: Encoder,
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
    by_month: bool = False,
) -> Head:
    """A calibrated head. Its `card` says what was chosen, and how accurate it is.

    Args:
        labels: A class or a number for each sample; for `multilabel`, a row of 0 and 1 in the order of `classes`.
        head: A name, or a scikit-learn estimator. A copy of that is fitted.
        features: What the head reads: the `embedding`, the `series`, or `both`. With `series` the encoder is not run.
        groups: Samples that share a value, such as the pixels of one field, stay in one fold.
        priors: The classes' shares of what is to be predicted: as among the `labels`, `equal`, or by name.
        areas: The land that each sample stands for, where that differs.
        like: A random sample of what is to be predicted. The head is fitted and scored with its gaps.
        assess: Whether to measure its accuracy and uncertainty.
        by_month: Whether also to measure how accuracy grows through the season.
    """
    _check_choices(encoder, head, features, task)
    if features == "series":
        encoder = NoEncoder()
    labels = np.asarray(labels)
    class_names, targets = encode_targets(labels, task, classes)
    _check_count(samples, targets, "labels")
    if groups is not None:
        groups = np.asarray(groups)
        check_no_blanks(groups, "groups")
        _check_count(samples, groups, "groups")
    blocks = Blocks.of(samples.latlon, groups)
    land = land_of(task, class_names, targets, areas, priors)

    sample_classes = targets.argmax(1) if task == "classification" else None
    plan = like if isinstance(like, GapPlan) else _plan_gaps(samples, like, sample_classes)
    if not encoder.width:
        plan = _without_unread_channels(plan)

    fits = []
    shown = []
    for part in plan.parts:
        examples, view = part.examples(samples, seed)
        shown.append(examples)
        embeddings = embed_samples(encoder, examples)
        training = TrainingSet(task, class_names, embeddings, sample_features(examples), targets, blocks, land)
        if head == "finetune":
            from prestomap.models.heads.finetune import finetune

            fit = finetune(as_presto(encoder), series_of(examples), training, seed, assess)
        else:
            fit = learn(training, head, features, seed, assess)
        fits.append(replace(fit, head=replace(fit.head, view=view)))
    fitted = conclude(fits, [part.share for part in plan.parts], seed)
    if fitted.card.accuracy:
        fitted = replace(fitted, out_of_fold=_out_of_fold(fits[0], seed))
        if by_month and series_of(shown[0]).values.shape[1] >= season.FEWEST_MONTHS:
            fitted = fitted.with_card(by_month=season.scores_by_month(fits[0], shown[0], seed))

    if isinstance(samples, Images):
        fitted = fitted.with_card(pixels_of_a_sample=samples.pixels)
    has_numbered_classes = task == "classification" and labels.dtype.kind in "iuf"
    return fitted.with_card(
        encoder=encoder.fingerprint() if encoder.width else None,
        calendar=calendar_of(samples),
        extra_variables=series_of(samples).extra_variables,
        label_type=labels.dtype.name if has_numbered_classes else "str",
    )


def _out_of_fold(fit: Fit, seed: int) -> Features | None:
    """A fine-tuned head holds out only some folds, so a linear one on the frozen encoder stands in for it."""
    if fit.head.finetuned:
        fit = learn(fit.training, "linear", "both", seed)
    return fit.out_of_fold()


def _check_choices(encoder: Encoder, head: HeadKind | Any, features: FeatureSet, task: Task) -> None:
    if not isinstance(head, str):
        check_estimator(head, task)
    elif head not in get_args(HeadKind):
        raise ModelError(f"head is {head!r}. Use one of {', '.join(get_args(HeadKind))}.")
    if features not in get_args(FeatureSet):
        raise ModelError(f"features is {features!r}. Use one of {', '.join(get_args(FeatureSet))}.")
    if head == "finetune":
        if features == "series":
            raise ModelError("`head: finetune` trains the encoder, and `features: series` uses none. Leave one out.")
        as_presto(encoder)
    if features in ("embedding", "both") and not encoder.width:
        raise ModelError(f"`features: {features}` needs an encoder, and there is none. Use `features: series`.")


def _check_count(samples: Samples, values: NDArray[Any], name: str) -> None:
    if len(values) != len(samples):
        raise ModelError(f"There are {len(samples)} samples, so give as many {name}, not {len(values)}.")


def _plan_gaps(samples: Samples, like: Samples | None, classes: NDArray[Any] | None) -> GapPlan:
    if like is None:
        like = samples
    if not isinstance(like, type(samples)):
        raise ModelError(f"`like` must be {type(samples).__name__}, as the samples are. Make it in the same way.")
    calendar = calendar_of(samples)
    if calendar and calendar_of(like) != calendar:
        raise ModelError("`like` has other months than the samples. Give it the same, with NaN where it has no data.")
    extra_variables = series_of(samples).extra_variables
    if series_of(like).extra_variables != extra_variables:
        raise ModelError(f"`like` must have the samples' extra variables, {list(extra_variables)}, and no others.")
    return GapPlan.of(gaps.observed(samples), gaps.observed(like), classes)


def _without_unread_channels(plan: GapPlan) -> GapPlan:
    """Weather and land cover reach a head only through an encoder. Without one, their gaps must not matter."""
    unread = [name for name in gaps.INPUTS if name not in FEATURE_CHANNELS]
    is_read = ~gaps.is_among(unread, plan.parts[0].visible)[:, None]
    parts = tuple(replace(part, visible=part.visible & is_read) for part in plan.parts)
    if not parts[0].visible.any():
        raise ModelError("Without an encoder a head reads radar, optical bands and terrain. The samples have none.")
    return GapPlan(parts)
