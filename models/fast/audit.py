"""How well the map that a student would make agrees with the exact one, from a fresh stratified sample."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from prestomap.models.card import Agreement, Audit, ClassAgreement
from prestomap.models.fast import tuning
from prestomap.models.fast.student import Student
from prestomap.models.fast.tuning import Checked, Promise
from prestomap.models.heads.features import Features

# If limits at the sample's own size fall short, as they do where errors come in clusters, these are tried in turn.
_STRICTNESSES = (1, 1.5, 2, 3, 5, 10)


def audited(student: Student, sample: Checked, classes: tuple[str, ...], promise: Promise) -> Student:
    """With its audit, and passing on what the sample shows to be needed. One that holds as it is stays as it is."""
    finding = audit(student, sample, classes, promise)
    if student.audit and finding.holds and finding.rare_classes_hold:
        return replace(student, audit=finding)
    guarded = tuning.guarding_rare_classes(student, sample, promise)
    for strictness in _STRICTNESSES:
        student = tuning.tightened(guarded, sample, promise, strictness)
        finding = audit(student, sample, classes, promise)
        if finding.holds:
            break
    return replace(student, audit=finding)


def audit(student: Student, sample: Checked, classes: tuple[str, ...], promise: Promise) -> Audit:
    """Bounds are one-sided, and share the promise's risk."""
    promise = replace(promise, risk=promise.risk_of_a_bound(tuning.class_sizes(student, sample)))
    weights = sample.weights
    passed_on = student.passes_on(sample.guess)
    fast = np.where(passed_on[:, None], sample.exact, sample.guess.outputs)
    overall = _agreement(student.agrees(fast, sample.exact), weights, sample.clusters, promise)
    exact_share = float(np.average(passed_on, weights=weights))
    alone = float(np.average(student.agrees(sample.guess.outputs, sample.exact), weights=weights))
    result = Audit(**overall.to_json(), target=promise.agreement, exact_share=exact_share, agreement_alone=alone)
    if not classes:
        errors = student.error(fast, sample.exact)
        return result.replace(
            tolerance=student.tolerance,
            error="1 - cosine" if student.goal == "embedding" else "absolute",
            mean_error=float(np.average(errors, weights=weights)),
            rms_error=float(np.average(errors**2, weights=weights) ** 0.5),
            largest_error=float(errors.max()),
        )
    by_class = {}
    for name, members, in_fast_map in zip(classes, student.decide(sample.exact).T, student.decide(fast).T, strict=True):
        if members.any():
            size = weights[members].sum()
            agreement = _agreement(in_fast_map[members], weights[members], sample.clusters[members], promise)
            gained = float(weights[in_fast_map & ~members].sum() / size)
            by_class[name] = ClassAgreement(**agreement.to_json(), gained=gained, judged=bool(promise.can_judge(size)))
    return result.replace(classes=by_class, accuracy_loss=_accuracy_loss(student, fast, sample))


def _accuracy_loss(student: Student, fast: Features, sample: Checked) -> float:
    """The exact model's probabilities are calibrated, so they say how often each map's classes are right."""

    def chance_of_being_right(outputs: Features) -> Features:
        chosen = student.decide(outputs)
        if student.goal == "multilabel":
            return np.asarray(np.where(chosen, sample.exact, 1 - sample.exact).mean(1))
        return np.asarray((sample.exact * chosen).sum(1))

    return float(np.average(chance_of_being_right(sample.exact) - chance_of_being_right(fast), weights=sample.weights))


def _agreement(same: NDArray[np.bool_], weights: NDArray[Any], clusters: NDArray[Any], promise: Promise) -> Agreement:
    """Clopper and Pearson's bound, on the number of pixels that the sample is worth (Korn and Graubard, 1998).

    That is at most what the plain rate would have drawn, since a disagreement may lie in any stratum.
    """
    size = weights.sum()
    share = float(weights[same].sum() / size)
    cluster_sums = np.bincount(np.unique(clusters, return_inverse=True)[1], weights * (same - share))
    design_effect = (cluster_sums**2).sum() / max(size * share * (1 - share), 1e-12)
    effective_size = size / max(1, design_effect)
    bound = float(betaincinv(share * effective_size, (1 - share) * effective_size + 1, promise.risk)) if share else 0.0
    return Agreement(agreement=share, lower_bound=bound, pixels=len(same))
