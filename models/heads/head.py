"""A fitted head, and its file."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from prestomap.models import format1, tensor_file
from prestomap.models.card import ModelCard
from prestomap.models.errors import ModelError
from prestomap.models.gaps import View
from prestomap.models.heads.calibration import Calibration
from prestomap.models.heads.decision import decide, plain_thresholds
from prestomap.models.heads.estimators import Linear, Neighbours, Scaler, Task
from prestomap.models.heads.features import Features
from prestomap.models.heads.forest import Forest
from prestomap.models.heads.given import Given
from prestomap.models.heads.uncertainty import Applicability, Interval
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.weights import Weights
from prestomap.models.tensor_file import below, nest

Estimator = Linear | Forest | Neighbours | Given
_ESTIMATORS = {"Linear": Linear, "Forest": Forest, "Neighbours": Neighbours}


class Member(NamedTuple):
    """An estimator that reads the first `columns` features: the embedding alone, or all of them."""

    estimator: Estimator
    columns: int


@dataclass(frozen=True)
class Head:
    """The mean of its members, on a pixel's embedding followed by its `series_features`.

    Attributes:
        limits: A regression's lowest and highest label. No member may say anything beyond them.
        class_thresholds: See `thresholds`.
        view: The months and channels that it sees, and the gaps that its examples had.
        channels: Where it has no view, the indices of the channels that it sees in every month.
        alternatives: Heads that learnt the same labels with long gaps, for the pixels that have those gaps.
        finetuned: The weights of its own Presto, whose embeddings it takes in place of the shared encoder's.
        out_of_fold: (sample, output): each example's outputs by a head that had not seen its block, and NaN where
            there can be none. They are not kept in its file.
    """

    card: ModelCard
    scaler: Scaler
    members: tuple[Member, ...]
    limits: tuple[float, float] | None = None
    calibration: Calibration | None = None
    class_thresholds: Features | None = None
    view: View | None = None
    channels: tuple[int, ...] = ()
    alternatives: tuple["Head", ...] = ()
    interval: Interval | None = None
    applicability: Applicability | None = None
    finetuned: Weights | None = None
    out_of_fold: Features | None = None

    @property
    def task(self) -> Task:
        return cast(Task, self.card.task)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.card.classes

    @property
    def needs_encoder(self) -> bool:
        return self.card.features != "series"

    @property
    def is_given(self) -> bool:
        """Whether it is a user's scikit-learn estimator. Its file then describes it, and cannot predict."""
        return isinstance(self.members[0].estimator, Given)

    @property
    def thresholds(self) -> Features:
        """(class,): what `decide` holds each class's probability against."""
        if self.class_thresholds is None:
            return plain_thresholds(self.task, len(self.classes))
        return self.class_thresholds

    def with_card(self, **changes: Any) -> "Head":
        """The same head, with some fields of its card changed."""
        return replace(self, card=self.card.replace(**changes))

    def views(self, steps: int) -> list[View]:
        """Its view of series of so many steps, then those of its alternatives."""
        if self.view is None:
            return [View.of_channels(self.channels, steps)]
        return [head.view for head in (self, *self.alternatives) if head.view]

    def predict(self, embeddings: Features, series_features: Features) -> Features:
        """(pixel, class) probabilities, or (pixel, 1) values. The inputs must be of series as its view shows them."""
        feature_count = embeddings.shape[1] + series_features.shape[1]
        if feature_count != len(self.scaler.centre):
            raise ModelError(
                f"This head takes {len(self.scaler.centre)} features, not {feature_count}. "
                "Give it series of the length, and the encoder, that it was fitted on."
            )
        scaled = self.scaler(np.concatenate([embeddings, series_features], axis=1))
        outputs = [
            self.bounded(member.estimator.predict(scaled[:, : member.columns], self.task)) for member in self.members
        ]
        mean: Features = np.mean(outputs, axis=0)
        return self.calibration(mean, self.task) if self.calibration else mean

    def bounded(self, outputs: Features) -> Features:
        return outputs.clip(*self.limits) if self.limits else outputs

    def decide(self, probabilities: Features) -> NDArray[np.bool_]:
        """(pixel, class): the class of each pixel, or for `multilabel` its classes."""
        return decide(self.task, probabilities, self.thresholds)

    def to_bytes(self) -> bytes:
        return tensor_file.pack("head", self._arrays(), self._description())

    def _arrays(self) -> tensor_file.Arrays:
        parts: dict[str, Any] = {
            "scaler": self.scaler,
            "calibration": self.calibration,
            "view": self.view,
            "interval": self.interval,
            "applicability": self.applicability,
        }
        for index, member in enumerate(self.members):
            parts[f"member{index}"] = member.estimator
        arrays: tensor_file.Arrays = {}
        for name, part in parts.items():
            if part:
                arrays |= nest(name, part.arrays())
        if self.finetuned:
            arrays |= nest("encoder", self.finetuned.arrays)
        if self.class_thresholds is not None:
            arrays["thresholds"] = self.class_thresholds
        for index, alternative in enumerate(self.alternatives):
            arrays |= nest(f"alternative{index}", alternative._arrays())
        return arrays

    def _description(self) -> dict[str, Any]:
        return self.card.to_json() | {
            "members": [(type(member.estimator).__name__, member.columns) for member in self.members],
            "limits": self.limits,
            "channels": self.channels,
            "encoder": asdict(self.finetuned.config) if self.finetuned else None,
            "alternatives": [alternative._description() for alternative in self.alternatives],
        }

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "Head":
        arrays, description = tensor_file.unpack("head", content, name)
        return cls._of_file(format1.head_arrays(arrays, description), format1.head_description(description), name)

    @classmethod
    def _of_file(cls, arrays: tensor_file.Arrays, description: dict[str, Any], name: str) -> "Head":
        def part(prefix: str, kind: Any) -> Any:
            stored = below(prefix, arrays)
            return kind(**stored) if stored else None

        scaler = part("scaler", Scaler)
        members = [
            Member(Given() if kind == "Given" else part(f"member{index}", _ESTIMATORS[kind]), columns)
            for index, (kind, columns) in enumerate(description["members"])
        ]
        alternatives = [
            cls._of_file(below(f"alternative{index}", arrays), alternative, name)
            for index, alternative in enumerate(description["alternatives"])
        ]
        finetuned = None
        if description["encoder"]:
            finetuned = Weights(EncoderConfig(**description["encoder"]), below("encoder", arrays))
        return cls(
            ModelCard.of_head(description, len(scaler.centre), name),
            scaler,
            tuple(members),
            limits=tuple(description["limits"]) if description["limits"] else None,
            calibration=part("calibration", Calibration),
            class_thresholds=arrays.get("thresholds"),
            view=part("view", View),
            channels=tuple(description.get("channels", ())),
            alternatives=tuple(alternatives),
            interval=part("interval", Interval),
            applicability=part("applicability", Applicability),
            finetuned=finetuned,
        )
