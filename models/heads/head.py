"""A fitted head, and its file."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from prestomap.models import tensor_file
from prestomap.models.errors import ModelError
from prestomap.models.heads.estimators import ESTIMATORS, Estimator, Scaler, Task
from prestomap.models.heads.features import Features
from prestomap.models.heads.uncertainty import Applicability, Interval, sharpen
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
        power: The inverse temperature that calibrates probabilities.
        encoder: A fine-tuned encoder, whose embeddings this head takes in place of the job's.
        about: What was chosen and how well it validated, and whatever the caller adds. Anything that JSON holds.
        extras: Arrays that the caller keeps with the head.
    """

    task: Task
    classes: tuple[str, ...]
    scaler: Scaler
    members: tuple[Member, ...]
    power: float = 1
    interval: Interval | None = None
    applicability: Applicability | None = None
    encoder: Weights | None = None
    about: dict[str, Any] = field(default_factory=dict)
    extras: tensor_file.Arrays = field(default_factory=dict)

    def predict(self, embeddings: Features, series_features: Features) -> Features:
        """(pixel, class) probabilities, or (pixel, 1) values."""
        if (found := embeddings.shape[1] + series_features.shape[1]) != len(self.scaler.centre):
            raise ModelError(
                f"This head takes {len(self.scaler.centre)} features, not {found}. "
                "Give it series of the length that it was fitted on."
            )
        scaled = self.scaler(np.concatenate([embeddings, series_features], axis=1))
        outputs = [estimator.predict(scaled[:, :columns], self.task) for estimator, columns in self.members]
        return sharpen(np.mean(outputs, axis=0), self.power, self.task)

    def to_bytes(self) -> bytes:
        parts = {"scaler": self.scaler, "interval": self.interval, "applicability": self.applicability}
        arrays = nest("extras", self.extras) | nest("encoder", self.encoder.arrays if self.encoder else {})
        for name, part in (
            parts | {f"member{index}": each.estimator for index, each in enumerate(self.members)}
        ).items():
            arrays |= nest(name, part.arrays() if part else {})
        description = {
            "task": self.task,
            "classes": self.classes,
            "members": [(type(each.estimator).__name__, each.columns) for each in self.members],
            "power": self.power,
            "encoder": self.encoder and asdict(self.encoder.config),
            "about": self.about,
        }
        return tensor_file.pack("head", arrays, description)

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "Head":
        arrays, saved = tensor_file.unpack("head", content, name)
        interval, applicability = below("interval", arrays), below("applicability", arrays)
        return cls(
            saved["task"],
            tuple(saved["classes"]),
            Scaler(**below("scaler", arrays)),
            tuple(
                Member(ESTIMATORS[kind](**below(f"member{index}", arrays)), columns)
                for index, (kind, columns) in enumerate(saved["members"])
            ),
            saved["power"],
            Interval(**interval) if interval else None,
            Applicability(**applicability) if applicability else None,
            Weights(EncoderConfig(**saved["encoder"]), below("encoder", arrays)) if saved["encoder"] else None,
            saved["about"],
            below("extras", arrays),
        )
