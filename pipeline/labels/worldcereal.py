"""The names and packed numbers of WorldCereal's tables of series."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.models.series import OPTICAL, RADAR

# The column that says when a sample's label was true, and those that say which months a wide row has.
VALID_TIME = "valid_time"
START_DATE = "start_date"
END_DATE = "end_date"

_MISSING = 65535
_BAND = re.compile(r"(?:s2-l2a|optical|s1-sigma0|sar)-(.+)|((?:agera5|meteo|dem)-.+)")
_STEP_AND_RESOLUTION = re.compile(r"(.+?)(?:-ts(\d+))?(?:-\d+m)?")
_NAMES = {
    "agera5-tmean": "temperature_2m",
    "meteo-temperature_mean": "temperature_2m",
    "agera5-precip": "total_precipitation",
    "meteo-precipitation_flux": "total_precipitation",
    "dem-alt": "elevation",
    "dem-slo": "slope",
}


def band_and_step(heading: str) -> tuple[str, int | None] | None:
    """Of a heading such as `S2-L2A-B04` or `OPTICAL-B04-ts3-10m`. None if it is not one of WorldCereal's."""
    parts = _STEP_AND_RESOLUTION.fullmatch(heading.strip().lower())
    band = _BAND.fullmatch(parts[1]) if parts else None
    if not (parts and band):
        return None
    name = band[1] or band[2]
    return _NAMES.get(name, name), None if parts[2] is None else int(parts[2])


def physical(band: str, numbers: NDArray[Any], days_in_month: NDArray[Any]) -> NDArray[Any]:
    """In the units of a `Series`. Radar is packed as amplitude, and rain as the month's sum in 0.01 mm."""
    is_missing = numbers == _MISSING
    if band in RADAR or band == "temperature_2m":
        is_missing |= numbers == 0
    values = np.where(is_missing, np.nan, numbers)
    if band in RADAR:
        return np.asarray(20 * np.log10(values) - 83)
    if band in OPTICAL:
        return values / 1e4
    if band == "temperature_2m":
        return values / 100
    if band == "total_precipitation":
        return np.asarray(values / 1e5 / days_in_month)
    return values
