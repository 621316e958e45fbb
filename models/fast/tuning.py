"""Set which pixels a student passes on, from a sample for which the exact model's outputs are known."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import poisson

from prestomap.models.fast.student import Guess, Student
from prestomap.models.heads.features import Features

# A class can be judged if the sample has so many of its pixels that this many would be lost at the promised agreement.
_LOSSES_TO_JUDGE = 10
# Too few pixels of a rare class are seen to tell how far astray they go. So this share of all pixels, those that lean
# most towards it, is passed on anyway; but no more than the second share for all such classes together.
_GUARD, _ALL_GUARDS = 0.005, 0.05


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
    """The `agreement` that audits of `pixels` pixels each are to show, each at this `risk` of being wrong."""

    agreement: float
    pixels: int
    risk: float

    def can_judge(self, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        return np.asarray(pixels * (1 - self.agreement) >= _LOSSES_TO_JUDGE)

    def allowance(self, pixels: NDArray[Any]) -> NDArray[np.float64]:
        """The share that may disagree, if an audit of so many pixels is to pass despite the luck of two draws."""
        most_errors = poisson.ppf(self.risk, pixels * (1 - self.agreement)) - 1
        return np.asarray((np.sqrt(most_errors.clip(0)) - 1.5).clip(0) ** 2 / np.maximum(pixels, 1))


def tightened(student: Student, sample: Checked, promise: Promise, strictness: float = 1) -> Student:
    """It passes on what it did, and as much more as the sample shows to be needed, overall and for each class."""
    guess = sample.guess
    total = sample.weights.sum()
    wrong = ~student.agrees(guess.outputs, sample.exact) & np.isfinite(guess.risk)
    allowed = total * float(promise.allowance(np.array(promise.pixels))) / strictness
    first_to_pass = _first_beyond(guess.risk[wrong], sample.weights[wrong], allowed)
    below_it = float(np.nextafter(np.float32(first_to_pass), np.float32(-np.inf)))
    student = replace(student, threshold=min(student.threshold, below_it))
    if student.goal not in ("classification", "multilabel"):
        return student

    members = student.decide(sample.exact)
    sizes = sample.weights @ members
    allowances = sizes * promise.allowance(sizes / total * promise.pixels) / strictness
    margins = student.margins(guess.outputs)
    kept = guess.risk <= student.threshold
    lowest, highest = student.bands.copy()
    for index, allowance in enumerate(allowances):
        margin = margins[:, index]
        lost = kept & members[:, index] & (margin <= 0)
        gained = kept & ~members[:, index] & (margin >= 0)
        lowest[index] = min(lowest[index], _first_beyond(margin[lost], sample.weights[lost], allowance))
        # No audit bounds what a class gains, so that needs no room for luck.
        spare = sizes[index] * (1 - promise.agreement) / 2
        highest[index] = max(highest[index], -_first_beyond(-margin[gained], sample.weights[gained], spare))
    return student.with_arrays(bands=np.array([lowest, highest], np.float32))


def _first_beyond(values: Features, weights: NDArray[Any], allowed: float) -> float:
    """The lowest value at which the weights up to it are more than is allowed, or infinity."""
    order = np.argsort(values)
    return float(values[order][weights[order].cumsum() > allowed].min(initial=np.inf))


def guarding_rare_classes(student: Student, sample: Checked, promise: Promise) -> Student:
    """With a guard round each class that is too rare to judge, and a stratum of the pixels that lean towards it.

    The sample must be a plain random one.
    """
    if student.goal not in ("classification", "multilabel"):
        return student
    shares = student.decide(sample.exact).mean(0)
    rare = np.flatnonzero(~promise.can_judge(shares * promise.pixels))
    margins = student.margins(sample.guess.outputs)
    guard = min(_GUARD, _ALL_GUARDS / max(len(rare), 1))
    bands = student.bands.copy()
    edges = np.full(len(shares), np.inf, np.float32)
    stratum_shares = np.ones(len(shares), np.float32)
    for index in rare:
        margin = margins[:, index]
        guarded = min(1, (margin > 0).mean() + guard)
        bands[0, index] = min(bands[0, index], np.quantile(margin, 1 - guarded))
        bands[1, index] = max(bands[1, index], np.quantile(margin, min(1, (margin <= 0).mean() + guard)))
        stratum_shares[index] = min(1, 2 * guarded)
        edges[index] = np.quantile(margin, 1 - stratum_shares[index])
    return student.with_arrays(bands=bands, stratum_edges=edges, stratum_shares=stratum_shares)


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
