"""Run the encoder over many pixels, spending nothing on the tokens that they lack."""

import numpy as np
import torch
from numpy.typing import NDArray

from prestomap.models.modules import Precision, choose_dtype
from prestomap.models.presto.encoder import Encoder
from prestomap.models.presto.kernel import Kernel
from prestomap.models.presto.tokens import Inputs
from prestomap.models.presto.weights import Weights
from prestomap.models.series import Series

# On a CPU a batch should stay in cache. On a GPU it should fill the device.
_TOKENS_PER_THREAD = 2048
_TOKENS_PER_GPU = 262_144
_PIXELS_PER_CPU = 8192
_PIXELS_PER_GPU = 131_072


class Embedder:
    """An encoder made ready for inference. A pixel's embedding does not depend on its batch mates."""

    def __init__(
        self, weights: Weights, precision: Precision = "auto", device: str = "cpu", fused: bool = True
    ) -> None:
        self.device = torch.device(device)
        self.dtype = choose_dtype(precision, self.device)
        self.encoder: Encoder = weights.encoder().to(self.device).eval()
        wanted = fused and self.dtype == torch.bfloat16 and self.device.type == "cpu"
        self.kernel = Kernel.of(self.encoder) if wanted else None
        if self.kernel is None:
            self.encoder.blocks.to(self.dtype)

    @property
    def runtime(self) -> str:
        return f"{self.device.type}, {str(self.dtype).removeprefix('torch.')}, {self.kernel or 'torch'}"

    @torch.inference_mode()
    def __call__(self, series: Series) -> NDArray[np.float32]:
        """(pixel, width) embeddings."""
        embeddings = np.empty((len(series), self.encoder.config.width), np.float32)
        at_once = _PIXELS_PER_GPU if self.device.type == "cuda" else _PIXELS_PER_CPU
        for start in range(0, len(series), at_once):
            inputs = Inputs.of(series[start : start + at_once], self.device)
            embeddings[start : start + at_once] = (self.kernel or self._packed)(inputs).cpu().numpy()
        return embeddings

    def _packed(self, inputs: Inputs) -> torch.Tensor:
        """Pixels with equally many tokens share a batch, whichever tokens those are, so nothing is padded or masked."""
        present = inputs.present()
        counts = present.sum(1)
        budget = _TOKENS_PER_GPU if self.device.type == "cuda" else _TOKENS_PER_THREAD * torch.get_num_threads()
        embeddings = torch.empty(len(counts), self.encoder.config.width, device=self.device)
        for count in counts.unique().tolist():
            for pixels in (counts == count).nonzero()[:, 0].split(max(1, budget // count)):
                slots = present[pixels].nonzero()[:, 1].view(len(pixels), count)
                embeddings[pixels] = self.encoder(inputs.take(pixels), slots)
        return embeddings
