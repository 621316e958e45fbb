"""An encoder's weights: the published ones, a file, or a seeded untrained set."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from prestomap.models import tensor_file
from prestomap.models.downloads import Download
from prestomap.models.encoder import Encoder, EncoderConfig
from prestomap.models.errors import ModelError

PUBLISHED = Download(
    name="presto/default_model.pt",
    url="https://raw.githubusercontent.com/nasaharvest/presto/13173d028f035abcbcc3b13829314323a5c15d02"
    "/data/default_model.pt",
    sha256="559c9d76f525bdf2dd3774da8b1e7f1510769b73baacac12e9e4d8d5c67fbe65",
)

# The authors' files hold these tables too. They are constants, which the encoder computes.
_FIXED_TABLES = ("pos_embed", "month_embed.weight")


@dataclass(frozen=True)
class Weights:
    """Everything that defines an encoder. `trained` is false for a random initialisation."""

    config: EncoderConfig
    arrays: tensor_file.Arrays
    trained: bool = True

    @classmethod
    def published(cls) -> "Weights":
        return cls.load(PUBLISHED.fetch())

    @classmethod
    def untrained(cls, seed: int = 0) -> "Weights":
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            encoder = Encoder(EncoderConfig())
        return cls(encoder.config, {key: value.numpy() for key, value in encoder.state_dict().items()}, trained=False)

    @classmethod
    def load(cls, path: Path) -> "Weights":
        """Read a prestomap `.safetensors` file, or a state dict in the layout of Presto's authors."""
        if not path.is_file():
            raise ModelError(f"There is no weights file at {path}. Mend the path, or use `weights: presto`.")
        if path.suffix.lower() == ".safetensors":
            arrays, description = tensor_file.unpack("encoder", path.read_bytes(), str(path))
            weights = cls(EncoderConfig(**description["config"]), arrays, description["trained"])
        else:
            weights = cls(EncoderConfig(), _read_state_dict(path))
        weights._check(path)
        return weights

    def save(self, path: Path) -> None:
        description = {"config": asdict(self.config), "trained": self.trained}
        path.write_bytes(tensor_file.pack("encoder", self.arrays, description))

    def encoder(self) -> Encoder:
        encoder = Encoder(self.config)
        encoder.load_state_dict({key: torch.tensor(value) for key, value in self.arrays.items()})
        return encoder

    def fingerprint(self) -> str:
        """Equal for equal models, whatever file they came from."""
        return hashlib.sha256(tensor_file.pack("encoder", self.arrays, asdict(self.config))).hexdigest()[:32]

    def _check(self, path: Path) -> None:
        wanted = {key: tuple(value.shape) for key, value in Encoder(self.config).state_dict().items()}
        found = {key: value.shape for key, value in self.arrays.items()}
        for key in sorted(wanted.keys() | found.keys()):
            if wanted.get(key) != found.get(key):
                raise ModelError(
                    f"{path} is not a Presto encoder: `{key}` is {found.get(key, 'absent')} and should be "
                    f"{wanted.get(key, 'absent')}. Name another file, or use `weights: presto`."
                )
            if not np.isfinite(self.arrays[key]).all():
                raise ModelError(f"{path} is corrupt: `{key}` holds values that are not finite. Replace the file.")


def _read_state_dict(path: Path) -> tensor_file.Arrays:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        arrays = {
            key.removeprefix("encoder."): value.detach().float().numpy()
            for key, value in state.items()
            if not key.startswith("decoder.")
        }
    except Exception as error:  # torch raises half a dozen unrelated types for a damaged file.
        raise ModelError(
            f"{path} is corrupt, or is not a plain state dict ({type(error).__name__}). "
            "Replace the file, or use `weights: presto`."
        ) from error
    return {key: value for key, value in arrays.items() if key not in _FIXED_TABLES}
