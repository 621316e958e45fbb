"""The outputs of the models' authors on invented inputs."""

from pathlib import Path

import numpy as np

from prestomap.models.series import Series

GOLDEN = Path(__file__).parents[1] / "golden"


def golden_series(steps):
    with np.load(GOLDEN / "presto.npz") as file:
        values, cover, latlon, first, embedding = (
            file[f"t{steps}_{name}"] for name in ("values", "landcover", "latlon", "first_month", "embedding")
        )
    months = (np.broadcast_to(first, len(values))[:, None] - 1 + np.arange(steps)) % 12
    return Series(values.astype(np.float32), cover, months, latlon), embedding


def lowest_cosine(found, expected):
    return ((found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)).min()
