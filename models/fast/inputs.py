"""What a student sees of a pixel."""

import numpy as np
from numpy.typing import NDArray

from prestomap.models.heads.features import MONTHLY_FEATURES, Features
from prestomap.models.series import CHANNELS, NO_LANDCOVER, RADAR, WEATHER, Series

# A month lacks its radar, or its optical bands, if it lacks these.
_GAP_CHANNELS = ("VV", "B04")


def student_inputs(series: Series, features: Features) -> Features:
    """All that the encoder sees: the `series_features`, then where the gaps are, weather, land cover and place."""
    values = series.values.T
    gaps = np.isnan(values[[CHANNELS.index(name) for name in _GAP_CHANNELS]]).reshape(-1, len(series))
    weather = values[[CHANNELS.index(name) for name in WEATHER]].reshape(-1, len(series))
    cover = series.landcover[:, series.landcover.shape[1] // 2] == np.arange(NO_LANDCOVER)[:, None]
    return np.concatenate([features.T, gaps, weather, cover, series.latlon.T], dtype=np.float32).T


def month_columns(steps: int, input_count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Among the inputs: (step, feature) each month's features, and for each of those the flag that says it is a gap."""
    features = np.arange(steps * MONTHLY_FEATURES).reshape(steps, MONTHLY_FEATURES)
    first_gap = input_count - 2 - NO_LANDCOVER - steps * (len(WEATHER) + len(_GAP_CHANNELS))
    is_optical = np.arange(MONTHLY_FEATURES) >= len(RADAR)
    return features, first_gap + np.arange(steps)[:, None] + steps * is_optical
