"""Run the encoder over many pixels, spending nothing on the tokens that they lack."""

from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from prestomap.models.encoder import Encoder
from prestomap.models.series import Series
from prestomap.models.tokens import Inputs
from prestomap.models.weights import Weights

Precision = Literal["auto", "float32", "bfloat16"]

# On a CPU a batch should stay in cache. On a GPU it should fill the device.
_TOKENS_PER_THREAD = 2048
_TOKENS_PER_GPU = 262_144


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 only where the hardware has it: emulated, it is slower than float32."""
    if precision != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[precision]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native = bool(features.get("amx_bf16") or features.get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


class Embedder:
    """An encoder made ready for inference. A pixel's embedding does not depend on its batch mates."""

    def __init__(self, weights: Weights, precision: Precision = "auto", device: str = "cpu") -> None:
        self.device = torch.device(device)
        self.dtype = choose_dtype(precision, self.device)
        self.encoder: Encoder = weights.encoder().to(self.device).eval()
        self.encoder.blocks.to(self.dtype)

    @torch.inference_mode()
    def __call__(self, series: Series) -> NDArray[np.float32]:
        """(pixel, width) embeddings."""
        inputs = Inputs.of(series, self.device)
        present = inputs.present()
        counts = present.sum(1)
        budget = _TOKENS_PER_GPU if self.device.type == "cuda" else _TOKENS_PER_THREAD * torch.get_num_threads()
        embeddings = torch.empty(len(series), self.encoder.config.width, device=self.device)
        # Pixels with equally many tokens share a batch, whichever tokens those are, so nothing is padded or masked.
        for count in counts.unique().tolist():
            for pixels in (counts == count).nonzero()[:, 0].split(max(1, budget // count)):
                slots = present[pixels].nonzero()[:, 1].view(len(pixels), count)
                embeddings[pixels] = self.encoder(inputs.take(pixels), slots)
        return embeddings.cpu().numpy()
