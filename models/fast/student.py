"""Fast mode's model: a small network that stands in for the encoder, and knows when not to be trusted.

The map's own head then reads its embeddings. For a head without an encoder, it imitates the head.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.models import tensor_file
from prestomap.models.card import Audit
from prestomap.models.encoder import Precision
from prestomap.models.heads.decision import decide, plain_thresholds
from prestomap.models.heads.estimators import activate
from prestomap.models.heads.features import Features

Goal = Literal["classification", "multilabel", "regression", "embedding"]

# Probabilities below this are all the same to a margin. Their logarithms are noise.
_TINY = 1e-4


class Examples(NamedTuple):
    """Pixels in a random order, with the `exact` outputs, and any (pixel, width) `embeddings` that those came from.

    `months` is the length of the series, if the inputs are `student_inputs`.
    """

    inputs: Features
    exact: Features
    embeddings: Features | None = None
    months: int = 0


class Guess(NamedTuple):
    """
    Attributes:
        outputs: (pixel, output), as the exact model would give them.
        risk: Infinite for an unusual pixel.
        spread: In proportion to the error that the student expects of itself, or 1 if it has no idea.
    """

    outputs: Features
    risk: Features
    spread: Features


@dataclass(frozen=True)
class Student:
    """A pixel goes to the exact model if its risk is above `threshold`, or if a safety margin is in `bands`.

    Attributes:
        arrays: The network, and the scaling of its outputs. For classes it also has the head's `thresholds`.
        is_for_a_head: Whether the network gives embeddings, which a head must turn into the map's outputs.
        lesson_fingerprint: Of what it was taught to imitate, and to promise.
        audit: Its latest.
    """

    goal: Goal
    tolerance: float
    arrays: tensor_file.Arrays
    threshold: float = 1e30
    lesson_fingerprint: str = ""
    audit: Audit | None = None
    is_for_a_head: bool = False

    @classmethod
    def distil(
        cls,
        goal: Goal,
        tolerance: float,
        examples: Examples,
        precision: Precision,
        steps: int,
        thresholds: Features | None = None,
    ) -> "Student":
        """It passes on only unusual pixels, until it is tightened."""
        from prestomap.models.fast import network

        student = cls(goal, tolerance, {}, is_for_a_head=examples.embeddings is not None)
        targets = examples.exact if examples.embeddings is None else examples.embeddings
        chances: NDArray[np.float64] = np.ones(len(targets))
        if student.has_classes:
            thresholds = plain_thresholds(goal, examples.exact.shape[1]) if thresholds is None else thresholds
            student = student.with_arrays(thresholds=thresholds)
            chances = _chances(student.decide(examples.exact))
        if student._gives_values:
            scale = targets.std(0)
            student = student.with_arrays(output_centre=targets.mean(0), output_scale=scale + 0.1 * scale.mean() + 1e-9)
            targets = np.asarray(
                (targets - student.arrays["output_centre"]) / student.arrays["output_scale"], np.float32
            )
        kind = "values" if student._gives_values else goal
        teaching = network.Teaching(examples.inputs, targets, kind, examples.months, chances, steps)
        return student.with_arrays(**network.trained(teaching, precision))

    @property
    def _gives_values(self) -> bool:
        return self.is_for_a_head or not self.has_classes

    def with_arrays(self, **arrays: NDArray[Any]) -> "Student":
        return replace(self, arrays=self.arrays | arrays)

    @property
    def has_classes(self) -> bool:
        return self.goal in ("classification", "multilabel")

    @property
    def _classes(self) -> int:
        return len(self.arrays["thresholds"]) if "thresholds" in self.arrays else len(self.arrays["4.bias"]) - 1

    @property
    def thresholds(self) -> Features:
        return self.arrays.get("thresholds", plain_thresholds(self.goal, self._classes))

    @property
    def bands(self) -> Features:
        """(2, class): the lowest and the highest safety margin at which a pixel is passed on."""
        return self.arrays.get("bands", np.zeros((2, self._classes), np.float32))

    @property
    def strata(self) -> NDArray[np.intp]:
        """The rare classes, each of which has a stratum in an audit."""
        return np.flatnonzero(np.isfinite(self.arrays.get("stratum_edges", np.zeros(0))))

    def __call__(
        self,
        inputs: Features,
        precision: Precision,
        device: str = "cpu",
        head: Callable[[Features], Features] | None = None,
    ) -> Guess:
        """If it is for a head, `head` gives these pixels' outputs from their embeddings."""
        from prestomap.models.fast import network

        raw, is_unusual = network.run(self.arrays, inputs, precision, device)
        if self._gives_values:
            outputs = raw[:, :-1] * self.arrays["output_scale"] + self.arrays["output_centre"]
        else:
            outputs = activate(raw[:, :-1], "classification" if self.goal == "classification" else "multilabel")
        if head and self.is_for_a_head:
            outputs = head(outputs)
        risk = self._doubt(outputs) if self.has_classes else raw[:, -1]
        spread = np.exp(raw[:, -1].clip(-3, 3)) if self.is_for_a_head else np.ones(len(raw), np.float32)
        return Guess(outputs, np.where(is_unusual | np.isnan(risk), np.float32(np.inf), risk), spread)

    def _doubt(self, probabilities: Features) -> Features:
        """(pixel,): up to 0, the nearer it is to a change of class."""
        if self.goal == "multilabel":
            return np.asarray(-np.abs(probabilities - self.thresholds).min(1))
        leanings = probabilities / self.thresholds
        second, first = np.sort(leanings, axis=1)[:, -2:].T
        return np.asarray((second - first) / leanings.sum(1), np.float32)

    def passes_on(self, guess: Guess) -> NDArray[np.bool_]:
        passed: NDArray[np.bool_] = guess.risk > self.threshold
        if "bands" in self.arrays:
            margins = self.safety_margins(guess)
            passed |= ((self.bands[0] <= margins) & (margins <= self.bands[1])).any(1)
        return passed

    def safety_margins(self, guess: Guess) -> Features:
        """Its `margins` over their spread."""
        return self.margins(guess.outputs) / guess.spread[:, None]

    def margins(self, probabilities: Features) -> Features:
        """(pixel, class): in log odds, how far it is inside the class, or below zero how far outside."""
        leanings: Features = np.log((probabilities + _TINY) / self.thresholds)
        if self.goal == "multilabel":
            return np.asarray(leanings - np.log((1 - probabilities + _TINY) / (1 - self.thresholds)))
        second, first = np.sort(leanings, axis=1)[:, -2:].T[..., None]
        return np.asarray(leanings - np.where(leanings == first, second, first))

    def decide(self, probabilities: Features) -> NDArray[np.bool_]:
        return decide(self.goal, probabilities, self.thresholds)

    def agrees(self, fast: Features, exact: Features) -> NDArray[np.bool_]:
        """The same classes; a value within the tolerance; or an embedding whose cosine is within it of 1."""
        if self.has_classes:
            return np.asarray((self.decide(fast) == self.decide(exact)).all(1))
        return self.error(fast, exact) <= self.tolerance

    def error(self, fast: Features, exact: Features) -> Features:
        if self.goal == "embedding":
            lengths = np.linalg.norm(fast, axis=1) * np.linalg.norm(exact, axis=1)
            return np.asarray(1 - (fast * exact).sum(1) / lengths)
        return np.asarray(np.abs(fast - exact).max(1))

    def fingerprint(self) -> str:
        """Of all that decides its guesses and which pixels it passes on. An audit that it passes changes none of it."""
        return hashlib.sha256(self._packed({})).hexdigest()[:20]

    def to_bytes(self) -> bytes:
        history = {
            "made_from": self.lesson_fingerprint,
            "audit": self.audit.to_json() if self.audit else None,
        }
        return self._packed(history)

    def _packed(self, history: dict[str, Any]) -> bytes:
        description = {"goal": self.goal, "tolerance": self.tolerance, "threshold": self.threshold, "about": history}
        return tensor_file.pack("student", self.arrays, description | {"for_a_head": self.is_for_a_head})

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "Student":
        arrays, description = tensor_file.unpack("student", content, name)
        history = description["about"]
        return cls(
            description["goal"],
            description["tolerance"],
            arrays,
            description["threshold"],
            lesson_fingerprint=history.get("made_from", ""),
            audit=Audit.model_validate(history["audit"]) if history.get("audit") else None,
            is_for_a_head=description.get("for_a_head", False),
        )


def _chances(members: NDArray[np.bool_]) -> NDArray[np.float64]:
    """How often to show each pixel. One of a rare class is shown more often, so that the class is learnt at all."""
    rarity = 1 / np.sqrt(np.maximum(members.mean(0), 1 / len(members)))
    return np.asarray((members * rarity).max(1).clip(1))
