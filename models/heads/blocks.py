"""Spatial blocks and folds: neighbours are near copies, and must not sit on both sides of a test."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

FOLDS = 5
FEWEST_BLOCKS = 10
SMALLEST_METRES = 160
_WANTED_BLOCKS = 25
_METRES_PER_DEGREE = 111_320


@dataclass(frozen=True)
class Blocks:
    """Each sample's block and group, both counted from 0, and the side of a block."""

    index: NDArray[np.intp]
    groups: NDArray[np.intp]
    metres: int

    @classmethod
    def of(cls, latlon: NDArray[Any], groups: NDArray[Any] | None = None) -> "Blocks":
        """The largest squares of a fixed grid that still make 25 blocks. A group, such as a polygon, is never split."""
        first, group = np.unique(
            np.arange(len(latlon)) if groups is None else groups, return_index=True, return_inverse=True
        )[1:]
        lat, lon = latlon[first].T
        for metres in (SMALLEST_METRES << power for power in range(14, -1, -1)):
            side = metres / _METRES_PER_DEGREE
            row = np.floor(lat / side)
            column = np.floor(lon * np.cos(np.radians(((row + 0.5) * side).clip(-85, 85))) / side)
            index = np.unique(row * 2**20 + column, return_inverse=True)[1]
            if index.max() + 1 >= _WANTED_BLOCKS:
                break
        return cls(index[group], group, metres)

    def __len__(self) -> int:
        return int(self.index.max()) + 1

    def folds(self, strata: NDArray[Any], seed: int = 0) -> NDArray[np.intp]:
        """Each sample's fold. Large blocks go first, each to the fold that most lacks its classes. None stays empty."""
        counts = np.zeros((len(self), int(strata.max()) + 1))
        np.add.at(counts, (self.index, strata), 1)
        shares = counts / np.maximum(counts.sum(0), 1)
        held, fold = np.zeros((FOLDS, counts.shape[1])), np.zeros(len(self), np.intp)
        size = shares.sum(1) * np.random.default_rng(seed).uniform(0.5, 1.5, len(self))
        for turn, block in enumerate(np.argsort(-size)):
            fold[block] = turn if turn < FOLDS else np.argmin(held @ shares[block] + 1e-6 * held.sum(1))
            held[fold[block]] += shares[block]
        return fold[self.index]
