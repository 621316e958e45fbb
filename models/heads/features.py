"""What a head sees of a pixel beside its embedding: its series, with the gaps bridged."""

import numpy as np
from numpy.typing import NDArray

from prestomap.models.series import OPTICAL, RADAR, TERRAIN, Images, Series

Features = NDArray[np.float32]

_MONTHLY = RADAR + OPTICAL
# With NDVI.
MONTHLY_FEATURES = len(_MONTHLY) + 1
FEATURE_CHANNELS = _MONTHLY + TERRAIN


def series_features(series: Series) -> Features:
    """(pixel, feature): radar, optical bands and NDVI step by step, then terrain, then each extra variable.

    A channel that a pixel never has stays NaN. Weather reaches the head only through the embedding: one value covers
    kilometres, so on its own it would tell the head little but which labels are near.
    """
    pixels, steps, _ = series.values.shape
    terrain_start = steps * MONTHLY_FEATURES
    extra_start = terrain_start + len(TERRAIN)
    features = np.empty((extra_start + steps * len(series.extra), pixels), np.float32)

    monthly = features[:terrain_start].reshape(steps, MONTHLY_FEATURES, pixels)
    monthly[:, :-1] = series.values[..., : len(_MONTHLY)].transpose(1, 2, 0)
    monthly[:, -1] = series.ndvi().T
    bridge_gaps(monthly)
    features[terrain_start:extra_start] = series.values[:, 0, -len(TERRAIN) :].T
    extra = features[extra_start:].reshape(len(series.extra), steps, pixels)
    for rows, name in zip(extra, series.extra_variables, strict=True):
        rows[:] = series.extra[name].T
        bridge_gaps(rows)
    return features.T


def sample_features(samples: Series | Images) -> Features:
    """`series_features`; for images, their mean and deviation over the pixels."""
    return samples.pool(series_features(samples.series)) if isinstance(samples, Images) else series_features(samples)


def bridge_gaps(values: Features) -> None:
    """Interpolate (step, ...) linearly over steps, in place, holding the first and last known values.

    Filling a cloudy month from the pixel's own neighbouring months keeps the shapes of clouds out of the map.
    """
    missing = ~np.isfinite(values)
    # For each step, the next known value and how many steps ahead it lies.
    ahead = np.where(missing, np.float32(np.nan), values)
    distance = missing.astype(np.float32)
    for step in range(len(values) - 2, -1, -1):
        np.copyto(ahead[step], ahead[step + 1], where=missing[step])
        distance[step] *= distance[step + 1] + 1
    values[0] = ahead[0]
    for step in range(1, len(values)):
        if missing[step].any():
            behind = values[step - 1]
            change = (ahead[step] - behind) / (distance[step] + 1)
            np.copyto(values[step], np.where(np.isnan(change), behind, behind + change), where=missing[step])
