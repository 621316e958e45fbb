"""Run Presto over many pixels, spending nothing on the tokens that they lack."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from prestomap.models.encoder import Precision, chosen_precision
from prestomap.models.modules import choose_dtype
from prestomap.models.presto.kernel.kernel import best_kernel
from prestomap.models.presto.tokens import Inputs
from prestomap.models.presto.weights import Weights
from prestomap.models.series import Series

# On a CPU a batch should stay in cache. On a GPU it should fill the device.
TOKENS_PER_THREAD = 2048
_TOKENS_PER_GPU = 262_144
_PIXELS_PER_CPU = 8192
# Fused attention takes at most 65,535 at once.
_PIXELS_PER_GPU = 65_000
_MOST_KEPT = 4


class Embedder:
    """Presto's network, built on a device for inference. A pixel's embedding does not depend on its batch mates."""

    def __init__(
        self, weights: Weights, precision: Precision = "auto", device: str = "cpu", compiled: bool = True
    ) -> None:
        self.device = torch.device(device)
        self.dtype = choose_dtype(precision, self.device)
        self.encoder = weights.encoder().to(self.device).eval()
        self.kernel = None
        if compiled and self.device.type == "cpu":
            self.kernel = best_kernel(self.encoder, chosen_precision(precision))
        if self.kernel is None:
            self.encoder.blocks.to(self.dtype)

    @property
    def runtime(self) -> str:
        in_torch = f"{str(self.dtype).removeprefix('torch.')}, torch"
        return f"{self.device.type}, {self.kernel or in_torch}"

    @torch.inference_mode()
    def __call__(self, series: Series) -> NDArray[np.float32]:
        """(pixel, width) embeddings."""
        embeddings = np.empty((len(series), self.encoder.config.width), np.float32)
        at_once = _PIXELS_PER_GPU if self.device.type == "cuda" else _PIXELS_PER_CPU
        encode = self.kernel or self._packed
        for start in range(0, len(series), at_once):
            rows = slice(start, start + at_once)
            embeddings[rows] = encode(Inputs.of(series[rows], self.device)).cpu().numpy()
        return embeddings

    def _packed(self, inputs: Inputs) -> torch.Tensor:
        budget = _TOKENS_PER_GPU if self.device.type == "cuda" else TOKENS_PER_THREAD * torch.get_num_threads()
        embeddings = torch.empty(len(inputs.values), self.encoder.config.width, device=self.device)
        for pixels, slots in packed_batches(inputs, budget):
            embeddings[pixels] = self.encoder(inputs.take(pixels), slots)
        return embeddings


def packed_batches(inputs: Inputs, most_tokens: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Pixels, and their slots. Those with equally many tokens share a batch, so nothing is padded or masked."""
    present = inputs.present()
    counts = present.sum(1)
    for count in counts.unique().tolist():
        for pixels in (counts == count).nonzero()[:, 0].split(max(1, most_tokens // count)):
            yield pixels, present[pixels].nonzero()[:, 1].view(len(pixels), count)


_built: dict[tuple[str, str, str], Embedder] = {}


def shared_embedder(weights: Weights, precision: Precision, device: str) -> Embedder:
    """A worker gets a new copy of the weights with each task, and builds their network once."""
    key = weights.fingerprint(), chosen_precision(precision), device
    if key not in _built:
        if len(_built) >= _MOST_KEPT:
            _built.clear()
        _built[key] = Embedder(weights, precision, device)
    return _built[key]
