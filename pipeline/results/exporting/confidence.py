"""Each classification's confidence: a layer that is not stored, and is made as it is exported."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.store import Store


@dataclass(frozen=True, kw_only=True)
class ConfidenceLayer(Layer):
    """The probability of the mapped class. With a map's thresholds, that is not always the highest."""

    classes: Layer
    probabilities: Layer

    def pick(self, codes: NDArray[Any], probabilities: NDArray[Any]) -> NDArray[Any]:
        """Packed (...), from the packed (...) of `classes` and (class, ...) of `probabilities`."""
        confidence = np.full(codes.shape, self.fill, self.dtype)
        for code, of_class in zip(self.classes.class_names, probabilities, strict=True):
            np.copyto(confidence, of_class, where=codes == code)
        return confidence


def exportable_layers(store: Store) -> dict[str, Layer]:
    """By name: the store's layers, and the confidence of each map that has one class a pixel."""
    layers = dict(store.layers)
    for map_name in store.manifest.maps:
        classes = store.layer(map_name, "value")
        probabilities = store.layer(map_name, "probability")
        if classes is None or probabilities is None or classes.extra_dim:
            continue
        name = f"{map_name}_confidence"
        while name in layers:  # A job may have a map of that name.
            name += "_"
        layers[name] = ConfidenceLayer(
            name=name,
            product=map_name,
            role="probability",
            dtype=probabilities.dtype,
            attributes={
                "long_name": f"{map_name} confidence: the probability of the mapped class",
                "approximate": classes.attributes.get("approximate", False),
            },
            scale=probabilities.scale,
            classes=classes,
            probabilities=probabilities,
        )
    return layers
