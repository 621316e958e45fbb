"""Weights in torch's own files. Their arrays are cached, so that only the first reading of one needs torch."""

from pathlib import Path

import safetensors.numpy

from prestomap.models.cache import cached
from prestomap.models.errors import ModelError
from prestomap.models.tensor_file import Arrays


def read_state_dict(path: Path) -> Arrays:
    return dict(safetensors.numpy.load(cached("weights", path.read_bytes(), lambda: _converted(path))))


def _converted(path: Path) -> bytes:
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        return safetensors.numpy.save(
            {key: value.detach().float().contiguous().numpy() for key, value in state.items()}
        )
    except Exception as error:  # torch raises half a dozen unrelated types for a damaged file.
        raise ModelError(
            f"{path} is corrupt, or is not a plain state dict ({type(error).__name__}). "
            "Replace the file, or name other `weights`."
        ) from error
