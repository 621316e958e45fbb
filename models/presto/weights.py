"""An encoder's weights: the published ones, a file, or a seeded untrained set."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from prestomap.models import tensor_file
from prestomap.models.downloads import Download
from prestomap.models.errors import ModelError
from prestomap.models.presto.config import NORMALISATION, EncoderConfig
from prestomap.models.state_dicts import read_state_dict

if TYPE_CHECKING:
    from prestomap.models.presto.encoder import Encoder

PUBLISHED = Download(
    name="presto/default_model.pt",
    url="https://raw.githubusercontent.com/nasaharvest/presto/13173d028f035abcbcc3b13829314323a5c15d02"
    "/data/default_model.pt",
    sha256="559c9d76f525bdf2dd3774da8b1e7f1510769b73baacac12e9e4d8d5c67fbe65",
)

# The authors' files hold these tables too. They are constants, or copies of the encoder's.
_NOT_LEARNT = ("pos_embed", "month_embed.weight", "channel_embeddings.weight")
_NORMALISATION = {name: list(pair) for name, pair in NORMALISATION.items()}


@dataclass(frozen=True)
class Weights:
    """Everything that defines an encoder. `trained` is false for a random initialisation.

    `decoder` is empty unless the file had one. Only further pre-training needs it.
    """

    config: EncoderConfig
    arrays: tensor_file.Arrays
    trained: bool = True
    decoder: tensor_file.Arrays = field(default_factory=dict)

    @classmethod
    def published(cls) -> "Weights":
        return cls.load(PUBLISHED.fetch())

    @classmethod
    def untrained(cls, seed: int = 0, config: EncoderConfig | None = None) -> "Weights":
        from prestomap.models.modules import arrays_of, seeded
        from prestomap.models.presto.encoder import Encoder

        with seeded(seed):
            encoder = Encoder(config or EncoderConfig())
        return cls(encoder.config, arrays_of(encoder), trained=False)

    @classmethod
    def load(cls, path: Path) -> "Weights":
        """Read a prestomap `.safetensors` file, or a state dict in the layout of Presto's authors."""
        if not path.is_file():
            raise ModelError(f"There is no weights file at {path}. Mend the path, or use `weights: presto`.")
        if path.suffix.lower() == ".safetensors":
            return cls.from_bytes(path.read_bytes(), str(path))
        return cls._checked(EncoderConfig(), read_state_dict(path), True, str(path))

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "Weights":
        arrays, description = tensor_file.unpack("encoder", content, name)
        if description["normalisation"] != _NORMALISATION:
            raise ModelError(f"{name} was trained with another normalisation than this release's. Upgrade prestomap.")
        return cls._checked(EncoderConfig(**description["config"]), arrays, description["trained"], name)

    def to_bytes(self) -> bytes:
        description = {"config": asdict(self.config), "trained": self.trained, "normalisation": _NORMALISATION}
        return tensor_file.pack("encoder", self.arrays | tensor_file.nest("decoder", self.decoder), description)

    def save(self, path: Path) -> None:
        path.write_bytes(self.to_bytes())

    def encoder(self) -> "Encoder":
        from prestomap.models.modules import loaded
        from prestomap.models.presto.encoder import Encoder

        return loaded(Encoder(self.config), self.arrays)

    def fingerprint(self) -> str:
        """Equal for equal models, whatever file they came from."""
        return hashlib.sha256(tensor_file.pack("encoder", self.arrays, asdict(self.config))).hexdigest()[:32]

    @classmethod
    def _checked(cls, config: EncoderConfig, arrays: tensor_file.Arrays, trained: bool, path: str) -> "Weights":
        learnt = {key.removeprefix("encoder."): value for key, value in arrays.items() if not key.endswith(_NOT_LEARNT)}
        of_encoder = {key: value for key, value in learnt.items() if not key.startswith("decoder.")}
        expected = config.parameter_shapes()
        shapes = {key: value.shape for key, value in of_encoder.items()}
        for key in sorted(expected.keys() | shapes.keys()):
            if expected.get(key) != shapes.get(key):
                raise ModelError(
                    f"{path} is not a Presto encoder: `{key}` is {shapes.get(key, 'absent')} and should be "
                    f"{expected.get(key, 'absent')}. Name another file, or use `weights: presto`."
                )
            if not np.isfinite(of_encoder[key]).all():
                raise ModelError(f"{path} is corrupt: `{key}` holds values that are not finite. Replace the file.")
        return cls(config, of_encoder, trained, tensor_file.below("decoder", learnt))


def resolve_weights(source: Weights | str | Path) -> Weights:
    """The published weights for "presto", or those in the file at a path."""
    if isinstance(source, Weights):
        return source
    if source == "presto":
        return Weights.published()
    return Weights.load(Path(source))
