"""From two maps' probabilities to the probability of change. Arrays in, arrays out.

A class's probability, over its mean, is the likelihood of what was seen. With the share of the land that goes from each
class to each, Bayes' rule gives a pixel's posterior for every pair (before, after). Those shares are not known, so they
are fitted by expectation-maximisation. No (pixel, class, class) array is ever made.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# (pixel, class).
Probabilities = NDArray[np.float32]
# (class before, class after).
Matrix = NDArray[np.float64]

# Half of the step in which probabilities are stored: a stored 0 does not mean impossible.
_LEAST_PROBABILITY = 5e-5
_LEAST_SHARE = 1e-12
_MOST_ROUNDS = 500
# Fitting ends once a round moves less than this share of the land.
_SETTLED = 1e-6
_POWERS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)


class Posterior(NamedTuple):
    """
    Attributes:
        changed: (pixel,), the probability that the two classes differ, and that both maps have both.
        unchanged: (pixel,), that they are the same. What is left is for a class that only one map has.
        lasting_class: (pixel,), the likeliest class if they do not.
        hectares: The land that is expected to go from each class to each.
    """

    changed: NDArray[np.float32]
    unchanged: NDArray[np.float32]
    lasting_class: NDArray[np.intp]
    hectares: Matrix


@dataclass(frozen=True)
class JointPrior:
    """
    Attributes:
        shares: Of the land that goes from each class to each.
        shared: How many classes both maps have. They come first.
        power: What both maps' probabilities are raised to. It is below 1 for maps that are too sure of themselves.
        mean_before: With `mean_after`, each map's mean probabilities after that.
        fit_to_sample: The mean logarithm of the sample's evidence.
    """

    shares: Matrix
    shared: int
    power: float
    mean_before: NDArray[np.float32]
    mean_after: NDArray[np.float32]
    fit_to_sample: float

    @classmethod
    def fit(cls, before: Probabilities, after: Probabilities, shared: int) -> "JointPrior":
        """To a sample of pixels that is spread evenly over the land. Both maps start with their `shared` classes.

        Any further class is one map's own. It takes part in the fit, or its land would pass for change among the rest.

        The errors of maps that are too sure would pass for change, so probabilities are softened while that explains
        the sample better. They are never sharpened: errors that recur in both periods ask for that too, and it would
        turn the other errors into change.
        """
        best = cls._fit_shares(before, after, shared, power=1)
        for power in _POWERS:
            softer = cls._fit_shares(before, after, shared, power)
            if softer.fit_to_sample <= best.fit_to_sample:
                break
            best = softer
        return best

    @classmethod
    def _fit_shares(cls, before: Probabilities, after: Probabilities, shared: int, power: float) -> "JointPrior":
        before = _raised(before, power)
        after = _raised(after, power)
        mean_before = before.mean(0, dtype=np.float64).astype(np.float32)
        mean_after = after.mean(0, dtype=np.float64).astype(np.float32)
        before /= mean_before
        after /= mean_after
        shares = np.outer(mean_before, mean_after).astype(np.float64)
        for _ in range(_MOST_ROUNDS):
            counts = _expected(shares, before, after, np.reciprocal(_evidence(shares, before, after)))
            previous = shares
            shares = np.maximum(_steadied(counts, shared) / counts.sum(), _LEAST_SHARE)
            if np.abs(shares - previous).sum() < _SETTLED:
                break
        fit_to_sample = float(np.log(_evidence(shares, before, after)).mean(dtype=np.float64))
        return cls(shares, shared, power, mean_before, mean_after, fit_to_sample)

    def posterior(self, before: Probabilities, after: Probabilities, hectares: NDArray[np.float64]) -> Posterior:
        before = _raised(before, self.power) / self.mean_before
        after = _raised(after, self.power) / self.mean_after
        evidence = _evidence(self.shares, before, after)
        both = slice(self.shared)
        lasting = before[:, both] * after[:, both] * self.shares.diagonal()[both].astype(np.float32)
        comparable = _evidence(self.shares[both, both], before[:, both], after[:, both])
        unchanged = lasting.sum(1)
        weights = (hectares / evidence).astype(np.float32)
        return Posterior(
            changed=((comparable - unchanged) / evidence).clip(0, 1),
            unchanged=unchanged / evidence,
            lasting_class=lasting.argmax(1),
            hectares=_expected(self.shares, before, after, weights)[both, both],
        )


def _raised(probabilities: Probabilities, power: float) -> Probabilities:
    """Each pixel's add up to 1 again."""
    raised = np.maximum(probabilities, np.float32(_LEAST_PROBABILITY)) ** np.float32(power)
    return np.asarray(raised / raised.sum(1, keepdims=True))


def _evidence(shares: Matrix, before: Probabilities, after: Probabilities) -> NDArray[np.float32]:
    """(pixel,): the likelihood of both observations, over all pairs of classes."""
    return np.asarray(np.einsum("pc,pc->p", before @ shares.astype(np.float32), after))


def _expected(shares: Matrix, before: Probabilities, after: Probabilities, weights: NDArray[np.float32]) -> Matrix:
    """The sum of the pixels' posteriors, where `weights` is what each pixel counts for, over its evidence."""
    return np.asarray(shares * (before.T @ (after * weights[:, None])))


def _steadied(counts: Matrix, shared: int) -> Matrix:
    """With many classes, most transitions have too few pixels for a share of their own, and would fit noise.

    Each is drawn towards what its two classes' total loss and gain suggest, by one pixel on average. The total of
    change stays the same.
    """
    is_lasting = np.eye(*counts.shape, dtype=np.bool_)
    is_lasting[shared:] = False
    lasting = counts * is_lasting
    changes = counts - lasting
    suggested = np.outer(changes.sum(1), changes.sum(0)) * ~is_lasting
    transitions = counts.size - shared
    blend = changes + transitions * suggested / suggested.sum()
    return np.asarray(lasting + blend * changes.sum() / blend.sum())
