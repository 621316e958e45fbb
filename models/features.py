"""What a head sees of a pixel: its embedding, and its series with the gaps bridged."""

import numpy as np
from numpy.typing import NDArray

from prestomap.models.series import OPTICAL, RADAR, TERRAIN, Series


def head_features(series: Series, embeddings: NDArray[np.float32]) -> NDArray[np.float32]:
    """(pixel, feature): the embedding, then radar, optical bands and NDVI step by step, then terrain.

    A channel that a pixel never has stays NaN. Weather reaches the head only through the embedding: one value covers
    kilometres, so on its own it would tell the head little but which labels are near.
    """
    timed = np.concatenate([series.channels(RADAR + OPTICAL), series.ndvi()[..., None]], axis=-1)
    flat = bridge_gaps(timed).reshape(len(series), timed.shape[1] * timed.shape[2])
    return np.concatenate([embeddings, flat, series.channels(TERRAIN)[:, 0]], axis=1)


def bridge_gaps(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Interpolate (pixel, step, channel) linearly over steps, holding the first and last known values.

    Filling a cloudy month from the pixel's own neighbouring months keeps the shapes of clouds out of the map.
    """
    steps = values.shape[1]
    step = np.arange(steps, dtype=np.int8)[:, None]
    known = np.isfinite(values)
    before = np.maximum.accumulate(np.where(known, step, np.int8(-1)), axis=1)
    after = np.minimum.accumulate(np.where(known, step, np.int8(steps))[:, ::-1], axis=1)[:, ::-1]
    before, after = np.where(before < 0, after, before), np.where(after == steps, before, after)
    low, high = (np.take_along_axis(values, index.clip(0, steps - 1), axis=1) for index in (before, after))
    share = (step - before).astype(np.float32) / np.maximum(after - before, 1)
    bridged: NDArray[np.float32] = low + share * (high - low)
    return bridged
