"""A fitted head, and its file."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.models import tensor_file
from prestomap.models.errors import ModelError
from prestomap.models.gaps import View
from prestomap.models.heads.calibration import Calibration
from prestomap.models.heads.decision import decide, plain_thresholds
from prestomap.models.heads.estimators import ESTIMATORS, Estimator, Scaler, Task
from prestomap.models.heads.features import Features
from prestomap.models.heads.uncertainty import Applicability, Interval
from prestomap.models.presto.encoder import EncoderConfig
from prestomap.models.presto.weights import Weights
from prestomap.models.tensor_file import below, nest


class Member(NamedTuple):
    """An estimator that reads the first `columns` features: the embedding alone, or the series too."""

    estimator: Estimator
    columns: int


@dataclass(frozen=True)
class Head:
    """The mean of its members, on a pixel's embedding followed by its `series_features`.

    Attributes:
        limits: A regression's lowest and highest label. No member may say anything beyond them.
        class_thresholds: See `thresholds`.
        view: The months and channels that it sees. A head of format 1 has none.
        alternatives: Heads that learnt the same labels with long gaps, for the pixels that have those gaps.
        encoder: A fine-tuned encoder, whose embeddings this head takes in place of the job's.
        about: What was chosen and how well it validated, and whatever the caller adds. Anything that JSON holds.
    """

    task: Task
    classes: tuple[str, ...]
    scaler: Scaler
    members: tuple[Member, ...]
    limits: tuple[float, float] | None = None
    calibration: Calibration | None = None
    class_thresholds: Features | None = None
    view: View | None = None
    alternatives: tuple["Head", ...] = ()
    interval: Interval | None = None
    applicability: Applicability | None = None
    encoder: Weights | None = None
    about: dict[str, Any] = field(default_factory=dict)

    @property
    def thresholds(self) -> Features:
        """(class,): what `decide` holds each class's probability against."""
        if self.class_thresholds is None:
            return plain_thresholds(self.task, len(self.classes))
        return self.class_thresholds

    def predict(self, embeddings: Features, series_features: Features) -> Features:
        """(pixel, class) probabilities, or (pixel, 1) values. The inputs must be of series as its view shows them."""
        found = embeddings.shape[1] + series_features.shape[1]
        if found != len(self.scaler.centre):
            raise ModelError(
                f"This head takes {len(self.scaler.centre)} features, not {found}. "
                "Give it series of the length that it was fitted on."
            )
        scaled = self.scaler(np.concatenate([embeddings, series_features], axis=1))
        outputs = [estimator.predict(scaled[:, :columns], self.task) for estimator, columns in self.members]
        mean: Features = np.mean([self.bounded(each) for each in outputs], axis=0)
        return self.calibration(mean, self.task) if self.calibration else mean

    def bounded(self, outputs: Features) -> Features:
        return outputs.clip(*self.limits) if self.limits else outputs

    def decide(self, probabilities: Features) -> NDArray[np.bool_]:
        """(pixel, class): the class of each pixel, or for `multilabel` its classes."""
        return decide(self.task, probabilities, self.thresholds)

    def to_bytes(self) -> bytes:
        return tensor_file.pack("head", *self._packed())

    def _packed(self) -> tuple[tensor_file.Arrays, dict[str, Any]]:
        parts: dict[str, Any] = {
            "scaler": self.scaler,
            "calibration": self.calibration,
            "view": self.view,
            "interval": self.interval,
            "applicability": self.applicability,
        }
        parts |= {f"member{index}": member.estimator for index, member in enumerate(self.members)}
        arrays = nest("encoder", self.encoder.arrays if self.encoder else {})
        for name, part in parts.items():
            arrays |= nest(name, part.arrays() if part else {})
        if self.class_thresholds is not None:
            arrays["thresholds"] = self.class_thresholds
        alternatives = []
        for index, alternative in enumerate(self.alternatives):
            its_arrays, its_description = alternative._packed()
            arrays |= nest(f"alternative{index}", its_arrays)
            alternatives.append(its_description)
        description = {
            "task": self.task,
            "classes": self.classes,
            "members": [(type(member.estimator).__name__, member.columns) for member in self.members],
            "limits": self.limits,
            "encoder": self.encoder and asdict(self.encoder.config),
            "alternatives": alternatives,
            "about": self.about,
        }
        return arrays, description

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "Head":
        return cls._unpacked(*tensor_file.unpack("head", content, name))

    @classmethod
    def _unpacked(cls, arrays: tensor_file.Arrays, saved: dict[str, Any]) -> "Head":
        def part(name: str, kind: Any) -> Any:
            stored = below(name, arrays)
            return kind(**stored) if stored else None

        calibration = part("calibration", Calibration)
        if saved.get("power", 1) != 1:  # Format 1 has one power for all classes, and no bias.
            ones = np.ones(len(saved["classes"]), np.float32)
            calibration = Calibration(ones * np.float32(saved["power"]), ones * 0)
        members = [
            Member(part(f"member{index}", ESTIMATORS[kind]), columns)
            for index, (kind, columns) in enumerate(saved["members"])
        ]
        alternatives = [
            cls._unpacked(below(f"alternative{index}", arrays), description)
            for index, description in enumerate(saved.get("alternatives", ()))
        ]
        return cls(
            saved["task"],
            tuple(saved["classes"]),
            part("scaler", Scaler),
            tuple(members),
            limits=tuple(saved["limits"]) if saved.get("limits") else None,
            calibration=calibration,
            class_thresholds=arrays.get("thresholds"),
            view=part("view", View),
            alternatives=tuple(alternatives),
            interval=part("interval", Interval),
            applicability=part("applicability", Applicability),
            encoder=Weights(EncoderConfig(**saved["encoder"]), below("encoder", arrays)) if saved["encoder"] else None,
            about=saved["about"],
        )
