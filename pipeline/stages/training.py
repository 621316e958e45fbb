"""What a worker does to fit a head."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models.embed import Embedder, Precision
from prestomap.models.features import head_features
from prestomap.models.heads import Head
from prestomap.models.weights import Weights
from prestomap.pipeline.grid import Tile
from prestomap.pipeline.labels.pixels import PIXEL
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.stages.series import CubeReader


class Encoded(NamedTuple):
    """The observed ones among some labelled pixels, and their (pixel, feature) features."""

    pixels: pd.DataFrame
    features: NDArray[np.float32]


def encode_labelled(
    work: tuple[Tile, pd.DataFrame], reader: CubeReader, weights: Weights, precision: Precision
) -> Encoded:
    tile, pixels = work
    embed = Embedder(weights, precision)
    rows, columns = tile.size - 1 - pixels["north"].to_numpy() % tile.size, pixels["east"].to_numpy() % tile.size
    observed, features = [], []
    for _, series in reader.series(tile, rows, columns):
        observed.append(reader.observed_months(series) > 0)
        features.append(head_features(seen := series[observed[-1]], embed(seen)))
    return Encoded(pixels[np.concatenate(observed)], np.concatenate(features))


def fit_map(name: str, labels: Labels, *parts: Encoded) -> tuple[Head, int]:
    """The map's head, and how many pixels it was fitted on."""
    from prestomap.models.fitting import fit_head  # Of all the workers, only this one needs scikit-learn.

    encoded = pd.concat([part.pixels for part in parts], ignore_index=True).reset_index(names="row")
    usable = Labels(labels.task, labels.pixels.merge(encoded, on=PIXEL))
    usable.check_learnable(f"maps.{name}", "label that a satellite observed")
    features = np.concatenate([part.features for part in parts])[usable.pixels["row"]]
    values = usable.pixels["value"]
    targets = pd.Index(usable.classes).get_indexer(values) if usable.classes else values.to_numpy(float)
    return fit_head(features, targets, usable.pixels["group"].to_numpy(), usable.classes), len(features)
