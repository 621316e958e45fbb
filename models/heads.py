"""A linear head: applied with one matrix product, and stored without pickle."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from prestomap.models import tensor_file
from prestomap.models.errors import ModelError

Task = Literal["classification", "regression"]

# A feature further than this many deviations from the labels' mean counts as this far. One that hardly varied among
# the labels would otherwise decide the whole prediction wherever it does vary.
REACH = 8.0


@dataclass(frozen=True)
class Scaler:
    """Standardises features. A missing one takes the labels' mean."""

    centre: NDArray[np.float32]
    inverse_scale: NDArray[np.float32]

    @classmethod
    def of(cls, features: NDArray[np.float32]) -> "Scaler":
        known = np.isfinite(features)
        count = np.maximum(known.sum(0), 1)
        centre = np.where(known, features, 0).sum(0, dtype=np.float64) / count
        scale = np.sqrt((np.where(known, features - centre, 0) ** 2).sum(0) / count)
        varies = scale > 1e-5 * np.maximum(np.abs(centre), 1)
        return cls(centre.astype(np.float32), (varies / np.where(varies, scale, 1)).astype(np.float32))

    def __call__(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.nan_to_num((features - self.centre) * self.inverse_scale).clip(-REACH, REACH)


@dataclass(frozen=True)
class Head:
    """Softmax over `classes`, or one value when there are none. `weight` is (feature, output)."""

    scaler: Scaler
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]
    classes: tuple[str, ...] = ()

    def predict(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """(pixel, class) probabilities, or (pixel,) values."""
        if features.shape[1] != len(self.weight):
            raise ModelError(f"This head takes {len(self.weight)} features, not {features.shape[1]}. Fit it again.")
        scores = self.scaler(features) @ self.weight + self.bias
        if not self.classes:
            return scores[:, 0]
        odds = np.exp(scores - scores.max(1, keepdims=True))
        probabilities: NDArray[np.float32] = odds / odds.sum(1, keepdims=True)
        return probabilities

    def to_bytes(self, provenance: dict[str, Any]) -> bytes:
        arrays = {**vars(self.scaler), "weight": self.weight, "bias": self.bias}
        return tensor_file.pack("head", arrays, {"type": "linear", "classes": self.classes, "provenance": provenance})

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> tuple["Head", dict[str, Any]]:
        """The head, and the provenance that was saved with it."""
        arrays, description = tensor_file.unpack("head", content, name)
        scaler = Scaler(arrays["centre"], arrays["inverse_scale"])
        return cls(scaler, arrays["weight"], arrays["bias"], tuple(description["classes"])), description["provenance"]
