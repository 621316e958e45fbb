"""MOSAIKS (Rolf et al., 2021): random patches of the training data as filters, then ReLU and the mean."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional


class Mosaiks:
    """For (sample, channel, step) series or (sample, channel, y, x) images. Channels are standardised first."""

    def __init__(self, training: NDArray[np.float32], seed: int = 0, filters: int = 512, size: int = 3) -> None:
        data, rng = torch.tensor(training), np.random.default_rng(seed)
        axes = [0, *range(2, data.ndim)]
        self.centre = data.nanmean(axes, keepdim=True)
        self.scale = (data - self.centre).square().nanmean(axes, keepdim=True).sqrt().clamp(min=1e-9)
        data, size = self._standard(data), min(size, *data.shape[2:])
        corners = rng.integers(
            [len(data), *(side - size + 1 for side in data.shape[2:])], size=(filters, data.ndim - 1)
        )
        patches = torch.stack(
            [data[(sample, slice(None), *(slice(at, at + size) for at in corner))] for sample, *corner in corners]
        )
        self.filters = functional.normalize(patches.flatten(1)).view_as(patches)

    def _standard(self, data: torch.Tensor) -> torch.Tensor:
        return ((data - self.centre) / self.scale).nan_to_num()

    def __call__(self, data: NDArray[np.float32]) -> NDArray[np.float32]:
        """(sample, 2 x filter): each filter's mean response, and its negative's."""
        convolve, features = functional.conv1d if data.ndim == 3 else functional.conv2d, []
        for batch in torch.tensor(data).split(1024 if data.ndim == 3 else 2):
            response = convolve(self._standard(batch), self.filters).flatten(2)
            mean, positive = response.mean(2), response.relu_().mean(2)
            features.append(torch.cat([positive, positive - mean], dim=1))
        return torch.cat(features).numpy()
