"""Presto as an `Encoder`. It imports torch only when it has something to embed."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from prestomap.models.encoder import Encoder, Precision, usable
from prestomap.models.errors import ModelError
from prestomap.models.presto.weights import Weights, resolve_weights
from prestomap.models.series import Images, Samples

if TYPE_CHECKING:
    from prestomap.models.presto.embedder import Embedder


class PrestoEncoder(Encoder):
    """`weights` is "presto" for the published ones, or a file."""

    def __init__(
        self, weights: Weights | str | Path = "presto", precision: Precision = "auto", device: str = "cpu"
    ) -> None:
        self.weights = resolve_weights(weights)
        self.precision = precision
        self.device = usable(device)
        self.width = self.weights.config.width
        self._finetuned: dict[int, PrestoEncoder] = {}

    @cached_property
    def embedder(self) -> "Embedder":
        from prestomap.models.presto.embedder import shared_embedder

        return shared_embedder(self.weights, self.precision, self.device)

    def fingerprint(self) -> str:
        return self.weights.fingerprint()

    def embed(self, series: Samples) -> NDArray[np.float32]:
        """(pixel, width); or for images (image, 2 x width), the mean and then the deviation over their pixels."""
        if isinstance(series, Images):
            return series.pool(self.embedder(series.series))
        return self.embedder(series)

    def on(self, precision: Precision, device: str) -> Self:
        if (precision, device) == (self.precision, self.device):
            return self
        return type(self)(self.weights, precision, device)

    def with_weights(self, finetuned: Weights) -> "PrestoEncoder":
        """An encoder of other weights, with the same precision and device. It is built only once."""
        # That encoder holds the weights, so their id is not used again while it is a key here.
        if id(finetuned) not in self._finetuned:
            self._finetuned[id(finetuned)] = PrestoEncoder(finetuned, self.precision, self.device)
        return self._finetuned[id(finetuned)]

    def __getstate__(self) -> dict[str, Any]:
        """A worker builds its own networks, and has no use for a decoder."""
        state = vars(self) | {"weights": replace(self.weights, decoder={}), "_finetuned": {}}
        state.pop("embedder", None)
        return state


def as_presto(encoder: Encoder) -> PrestoEncoder:
    """For fine-tuning, which no other encoder can have."""
    if not isinstance(encoder, PrestoEncoder):
        raise ModelError(
            f"`head: finetune` works only with Presto, and the encoder is {type(encoder).__name__}. "
            "Use Presto, or another `head`."
        )
    return encoder
