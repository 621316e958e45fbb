"""A METEOR network's weights, with the bands that they take."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from prestomap.models import tensor_file
from prestomap.models.errors import ModelError
from prestomap.models.meteor.network import BANDS, Network, band_spelling
from prestomap.models.modules import arrays_of, loaded, seeded
from prestomap.models.state_dicts import read_state_dict

STEP_SIZE = 0.32
_FILTERS = ("layer1.0.conv1.weight", "layer1.0.downsample.0.weight")


@dataclass(frozen=True)
class MeteorWeights:
    """`algorithm` is how they were trained, or "none". `step_size` is the one that they were trained to adapt with."""

    arrays: tensor_file.Arrays
    bands: tuple[str, ...] = BANDS
    algorithm: str = "maml"
    step_size: float = STEP_SIZE

    @property
    def width(self) -> int:
        return len(self.arrays[_FILTERS[0]])

    @classmethod
    def untrained(cls, seed: int = 0, bands: Sequence[str] = BANDS, width: int = 64) -> "MeteorWeights":
        with seeded(seed):
            return cls(arrays_of(Network(len(bands), width)), tuple(bands), "none")

    @classmethod
    def load(cls, path: str | Path) -> "MeteorWeights":
        """Read a prestomap `.safetensors` file, or a checkpoint of METEOR's authors."""
        path = Path(path)
        if not path.is_file():
            raise ModelError(f"There is no weights file at {path}. Mend the path.")
        if path.suffix.lower() == ".safetensors":
            return cls.from_bytes(path.read_bytes(), str(path))
        arrays = {key.removeprefix("module."): array for key, array in read_state_dict(path).items()}
        return cls(arrays).checked(str(path))

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "MeteorWeights":
        return cls.described(*tensor_file.unpack("METEOR network", content, name)).checked(name)

    @classmethod
    def described(cls, arrays: tensor_file.Arrays, description: dict[str, Any]) -> "MeteorWeights":
        return cls(arrays, tuple(description["bands"]), description["algorithm"], description["step_size"])

    def description(self) -> dict[str, Any]:
        return {"bands": self.bands, "algorithm": self.algorithm, "step_size": self.step_size}

    def to_bytes(self) -> bytes:
        return tensor_file.pack("METEOR network", self.arrays, self.description())

    def save(self, path: str | Path) -> None:
        Path(path).write_bytes(self.to_bytes())

    def fingerprint(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()[:32]

    def network(self) -> Network:
        return loaded(Network(len(self.bands), self.width), self.arrays)

    def keeping(self, bands: Sequence[str]) -> "MeteorWeights":
        """With the filters of these bands alone, in their order."""
        names = tuple(map(band_spelling, bands))
        if not names or not set(names) <= set(self.bands) or len(set(names)) < len(names):
            raise ModelError(
                f"The bands are {', '.join(names) or 'none'}. Name some of {', '.join(self.bands)}, "
                "which these weights have, once each."
            )
        index = [self.bands.index(name) for name in names]
        return replace(self, arrays=self.arrays | {key: self.arrays[key][:, index] for key in _FILTERS}, bands=names)

    def checked(self, name: str) -> "MeteorWeights":
        network = Network(len(self.bands), self.width if _FILTERS[0] in self.arrays else 1)
        for key, wanted in network.state_dict().items():
            array = self.arrays.get(key)
            if array is None or array.shape != wanted.shape or not np.isfinite(array).all():
                raise ModelError(
                    f"{name} is not a METEOR network: `{key}` should be {tuple(wanted.shape)} finite numbers. "
                    "Name another file."
                )
        return replace(self, arrays={key: self.arrays[key] for key in network.state_dict()})
