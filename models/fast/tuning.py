"""Set which pixels a student passes on, from a sample for which the exact model's outputs are known."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import pdtrik

from prestomap.models.fast.student import Guess, Student
from prestomap.models.heads.features import Features

# Of the disagreements that a sample allows. The rest lets the student stand when a few tiles change.
_SPENT = 0.92
# Of the promised share of a class that is too rare for a bound.
_SPENT_UNJUDGED = 0.5
# A class can be judged if the sample has so many of its pixels that this many would be lost at the promised agreement.
_LOSSES_TO_JUDGE = 10
# A class shows how far its pixels go astray once so many are seen that this many would be lost. It is rare until then.
_LOSSES_TO_LEARN = 3
# A student errs more on a rare class than on its neighbours, so a band that is set by them is widened.
_BORROWED = 1.5
# A stratum has this many times the pixels of its class, and at least this share of all.
_STRATUM_WIDTH = 3
_SMALLEST_STRATUM = 0.005


@dataclass(frozen=True)
class Checked:
    """A student's guesses beside the exact outputs.

    Attributes:
        weights: 1 for a pixel that was drawn at the plain rate, and less for one from a stratum that was drawn denser.
        clusters: Pixels that were drawn together share a number.
    """

    guess: Guess
    exact: Features
    weights: NDArray[np.float64]
    clusters: NDArray[Any]

    def __len__(self) -> int:
        return len(self.exact)


@dataclass(frozen=True)
class Promise:
    """The `agreement` that an audit of `pixels` pixels is to show. `risk` is the chance that any bound is wrong."""

    agreement: float
    pixels: int
    risk: float

    def can_judge(self, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        return np.asarray(pixels * (1 - self.agreement) >= _LOSSES_TO_JUDGE)

    def risk_of_a_bound(self, class_sizes: NDArray[Any]) -> float:
        """The whole map has one, and so has each class that can be judged."""
        return self.risk / (1 + int(self.can_judge(class_sizes).sum()))

    def most_errors(self, pixels: NDArray[Any], risk: float) -> NDArray[np.float64]:
        """Among so many pixels, that leave the lower bound at the promised agreement."""
        return np.asarray(np.floor(np.nan_to_num(pdtrik(risk, pixels * (1 - self.agreement)))))


def class_sizes(student: Student, sample: Checked) -> NDArray[np.float64]:
    """In the exact map, as pixels of the plain sample. A map of values has none."""
    if not student.has_classes:
        return np.zeros(0)
    return np.asarray(sample.weights @ student.decide(sample.exact))


def tightened(student: Student, sample: Checked, promise: Promise, strictness: float = 1) -> Student:
    """It passes on what it did, and as much more as the sample needs to show the promise, for each class and overall.

    Each limit is set at the k-th worst disagreement, for a k that the sample's size decides. Such an order statistic
    is a tolerance limit, so the bound that the same sample then gives is valid. A later limit counts only the
    disagreements that the earlier ones leave.
    """
    sizes = class_sizes(student, sample)
    risk = promise.risk_of_a_bound(sizes)
    share = _SPENT / strictness
    if student.has_classes:
        at_the_promise = sizes * (1 - promise.agreement)
        losses = np.where(promise.can_judge(sizes), promise.most_errors(sizes, risk), _SPENT_UNJUDGED * at_the_promise)
        student = _limiting_losses(student, sample, share * losses)
        # What a class gains has no bound. It is limited so that, less its losses, the class keeps its area.
        student = _limiting_gains(student, sample, share * (at_the_promise + losses / 2))
    return _limiting_all(student, sample, share * float(promise.most_errors(sample.weights.sum(), risk)))


def _limiting_losses(student: Student, sample: Checked, allowed: NDArray[np.float64]) -> Student:
    margins = student.safety_margins(sample.guess)
    is_lost = student.decide(sample.exact) & (margins <= 0) & ~student.passes_on(sample.guess)[:, None]
    lowest, highest = student.bands.copy()
    for index, lost in enumerate(is_lost.T):
        lowest[index] = min(lowest[index], _first_beyond(margins[lost, index], sample.weights[lost], allowed[index]))
    return student.with_arrays(bands=np.array([lowest, highest], np.float32))


def _limiting_gains(student: Student, sample: Checked, allowed: NDArray[np.float64]) -> Student:
    margins = student.safety_margins(sample.guess)
    is_gained = ~student.decide(sample.exact) & (margins >= 0) & ~student.passes_on(sample.guess)[:, None]
    lowest, highest = student.bands.copy()
    for index, gained in enumerate(is_gained.T):
        limit = -_first_beyond(-margins[gained, index], sample.weights[gained], allowed[index])
        highest[index] = max(highest[index], limit)
    return student.with_arrays(bands=np.array([lowest, highest], np.float32))


def _limiting_all(student: Student, sample: Checked, allowed: float) -> Student:
    guess = sample.guess
    wrong = ~student.agrees(guess.outputs, sample.exact) & ~student.passes_on(guess)
    first_to_pass = _first_beyond(guess.risk[wrong], sample.weights[wrong], allowed)
    below_it = float(np.nextafter(np.float32(first_to_pass), np.float32(-np.inf)))
    return replace(student, threshold=min(student.threshold, below_it))


def _first_beyond(values: Features, weights: NDArray[Any], allowed: float) -> float:
    """The lowest value at which the weights up to it are more than is allowed, or infinity."""
    order = np.argsort(values)
    return float(values[order][weights[order].cumsum() > allowed].min(initial=np.inf))


def guarding_rare_classes(student: Student, sample: Checked, promise: Promise) -> Student:
    """With wider bands for the classes of which the sample has few pixels.

    A rare class borrows the pixels that are nearest to being of it. The student's error there, were they just inside
    the class or just outside, is what its band must cover.
    """
    if not student.has_classes:
        return student
    usual = np.isfinite(sample.guess.risk)
    guessed = student.safety_margins(sample.guess)[usual]
    exact = student.safety_margins(sample.guess._replace(outputs=sample.exact))[usual]
    enough = round(_LOSSES_TO_LEARN / (1 - promise.agreement))
    lowest, highest = student.bands.copy()
    for index, (guess, truth) in enumerate(zip(guessed.T, exact.T, strict=True)):
        if (truth > 0).sum() < enough:
            nearest = np.argsort(-truth)[:enough]
            lowest[index] = (_BORROWED * (guess - truth.clip(max=0)))[nearest].min(initial=lowest[index])
            highest[index] = (guess - truth)[nearest][truth[nearest] <= 0].max(initial=highest[index])
    return student.with_arrays(bands=np.array([lowest, highest]))


def with_strata(student: Student, outputs: Features, promise: Promise) -> Student:
    """With a stratum for each class that an audit cannot judge, by its outputs for a plain random sample."""
    if not student.has_classes:
        return student
    margins = student.margins(outputs)
    class_shares = (margins > 0).mean(0)
    stratum_shares = np.clip(_STRATUM_WIDTH * class_shares, _SMALLEST_STRATUM, 1).astype(np.float32)
    edges = np.full(len(class_shares), np.inf, np.float32)
    for index in np.flatnonzero(~promise.can_judge(class_shares * promise.pixels)):
        edges[index] = np.quantile(margins[:, index], 1 - stratum_shares[index])
    return student.with_arrays(stratum_edges=edges, stratum_shares=stratum_shares)


def densities(student: Student, guess: Guess) -> Features:
    """(pixel,): how many times the plain rate an audit would like to draw it at, by the strata that it is in.

    Together the strata get as many pixels as the plain sample has.
    """
    strata = student.strata
    if not len(strata):
        return np.ones(len(guess.outputs), np.float32)
    inside = student.margins(guess.outputs)[:, strata] >= student.arrays["stratum_edges"][strata]
    wanted = 1 / (len(strata) * student.arrays["stratum_shares"][strata])
    return np.asarray((inside * wanted).max(1).clip(1), np.float32)
