"""What a head needs of an encoder."""

import os
from typing import Literal, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from prestomap.models.errors import ModelError
from prestomap.models.series import Images, Samples, Series, series_of

Precision = Literal["auto", "float32", "bfloat16"]


class Encoder(Protocol):
    """Turns each pixel's series into `width` numbers. Subclass it to get the default `on`.

    An encoder is pickled for each worker. So it holds only settings and plain arrays, and builds any network at its
    first `embed`.
    """

    width: int

    def fingerprint(self) -> str:
        """Equal for encoders that give the same embeddings. A head is never used with another."""
        ...

    def embed(self, series: Series) -> NDArray[np.float32]:
        """(pixel, width). A pixel's embedding must not depend on the other pixels."""
        ...

    def on(self, precision: Precision, device: str) -> "Encoder":
        """The same encoder, to be run in this precision on a device such as "cpu" or "cuda"."""
        return self


class NoEncoder(Encoder):
    """For heads that read the series alone."""

    width = 0

    def fingerprint(self) -> str:
        return "none"

    def embed(self, series: Series) -> NDArray[np.float32]:
        return np.empty((len(series), 0), np.float32)


def embed_samples(encoder: Encoder, samples: Samples) -> NDArray[np.float32]:
    """(pixel, width); or for images (image, 2 x width), the mean and then the deviation over their pixels."""
    series = series_of(samples)
    embeddings = np.asarray(encoder.embed(series), np.float32)
    expected = (len(series), encoder.width)
    if embeddings.shape != expected:
        raise ModelError(
            f"{type(encoder).__name__}.embed gave the shape {embeddings.shape}. It must give {expected}: "
            "a row for each pixel, and `width` columns."
        )
    return samples.pool(embeddings) if isinstance(samples, Images) else embeddings


def usable(device: str) -> str:
    if device.startswith("cuda"):
        import torch

        if not torch.cuda.is_available():
            raise ModelError(
                f'device is {device}, and torch finds no GPU. Use "cpu", or install a CUDA build of torch.'
            )
    return device


def chosen_precision(precision: Precision) -> Precision:
    """`PRESTOMAP_PRECISION` says what `auto` is, for results that must not depend on the machine."""
    chosen = os.environ.get("PRESTOMAP_PRECISION", "auto") if precision == "auto" else precision
    if chosen not in ("auto", "float32", "bfloat16"):
        raise ModelError(f"The precision is {chosen!r}. Use auto, float32 or bfloat16, in PRESTOMAP_PRECISION too.")
    return cast(Precision, chosen)
