"""Recognising temperature and precipitation in a CF dataset, and their units."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from prestomap.stac.errors import SourceError

# Names in order of preference, then standard names. Some stores hold air temperature at many heights.
NAMES = {
    "temperature_2m": ("temperature_2m", "2m_temperature", "t2m", "air_temperature_at_2_metres", "tas"),
    "total_precipitation": ("total_precipitation", "tp", "precipitation_amount_1hour_Accumulation", "pr"),
}
_STANDARD_NAMES = {
    "temperature_2m": ("air_temperature",),
    "total_precipitation": (
        "lwe_precipitation_rate",
        "lwe_thickness_of_precipitation_amount",
        "precipitation_amount",
        "precipitation_flux",
    ),
}
_PLAIN_NAMES = {"temperature_2m": ("temperature",), "total_precipitation": ("precipitation",)}

# The units of rain that adds up from 00:00 UTC, once it is in metres.
RUNNING_TOTAL = "m since midnight"
_SINCE_MIDNIGHT = "sincemidnight"

_KELVIN = ("k", "kelvin", "degk", "degreesk")
_CELSIUS = ("c", "degc", "°c", "celsius", "degreec", "degreesc", "degreecelsius", "degreescelsius")
_METRES = {"m": 1.0, "mofwaterequivalent": 1.0, "cm": 0.01, "mm": 0.001, "kgm-2": 0.001, "kg/m2": 0.001}
_DAYS = {"s": 1 / 86400, "h": 1 / 24, "hr": 1 / 24, "hour": 1 / 24, "d": 1.0, "day": 1.0}


def find_variable(dataset: xr.Dataset, variable: str) -> str | None:
    """The array that holds a variable, or None if the dataset has none. One of three dimensions is preferred."""
    arrays = {str(name): array for name, array in dataset.data_vars.items()}
    fields = {name: array for name, array in arrays.items() if array.ndim == 3}
    return _find_among(fields, variable) or _find_among(arrays, variable)


def _find_among(arrays: Mapping[str, xr.DataArray], variable: str) -> str | None:
    for name in NAMES[variable]:
        if name in arrays:
            return name
    names = [name for name, array in arrays.items() if array.attrs.get("standard_name") in _STANDARD_NAMES[variable]]
    if len(names) > 1:
        raise SourceError(
            f"{variable} could be any of {', '.join(names)}. Choose with `assets: {{{variable}: {{variable: NAME}}}}`."
        )
    return next((name for name in (*names, *_PLAIN_NAMES[variable]) if name in arrays), None)


def time_method(attributes: Mapping[Hashable, Any]) -> str | None:
    """How an array says that each value was made from its interval: `mean`, `sum`, `maximum` and so on."""
    methods = re.findall(r"time: *(\w+)", str(attributes.get("cell_methods", "")))
    return methods[-1] if methods else None


def depth_in_metres(units: str | None) -> float | None:
    """The metres in one unit, if the units are a depth and no rate."""
    return _METRES.get(_plain(units).removesuffix(_SINCE_MIDNIGHT))


def is_running_total(units: str | None) -> bool:
    return _plain(units).endswith(_SINCE_MIDNIGHT) and depth_in_metres(units) is not None


def conversion(variable: str, units: str | None, step_days: float) -> tuple[float, float]:
    """(scale, offset) from the stated units to K or m/day, for values that are `step_days` apart."""
    text = _plain(units)
    if variable == "temperature_2m":
        if text in _KELVIN:
            return 1.0, 0.0
        if text in _CELSIUS:
            return 1.0, 273.15
    else:
        scale = _to_metres_a_day(text, step_days)
        if scale is not None:
            return scale, 0.0
        if text in _METRES:
            raise unclear_depth(str(units), step_days)
    example = "K" if variable == "temperature_2m" else "mm/day"
    raise SourceError(
        f"The units of {variable} are `{units}`, for values {step_days * 24:g} hours apart, and that does not say how "
        f"to convert them. State them, as in `assets: {{{variable}: {{units: {example}}}}}`."
    )


def unclear_depth(units: str, step_days: float) -> SourceError:
    """The error for a depth of rain that does not say over what time it fell."""
    if step_days >= 28:
        spacing = "a month"
        choices = f"`{units}/day` for means, which ERA5's monthly data are, or `{units}/month` for sums"
    else:
        hours = f"{step_days * 24:g}"
        spacing = f"{hours} hours"
        choices = f"`{units}/hour` for samples or means of hourly amounts, or `{units}/{hours}h` for sums"
    return SourceError(
        f"The units of total_precipitation are `{units}`, for values {spacing} apart, and that does not say over what "
        f"time the rain fell. Under `assets: {{total_precipitation: {{units: ...}}}}`, state {choices}."
    )


def _plain(units: str | None) -> str:
    return re.sub(r"[\s*^_]", "", str(units or "")).lower()


def _to_metres_a_day(units: str, step_days: float) -> float | None:
    if units in _METRES:
        # At other intervals an amount may be the interval's sum, one hour of it, or a daily mean.
        is_daily_or_hourly = np.isclose(step_days, 1) or np.isclose(step_days, 1 / 24)
        return _METRES[units] / step_days if is_daily_or_hourly else None
    durations = _DAYS | {f"{step_days * 24:g}h": step_days}
    if step_days >= 28:
        durations["month"] = step_days
    for depth, metres in _METRES.items():
        for duration, days in durations.items():
            if units in (f"{depth}/{duration}", f"{depth}{duration}-1"):
                return metres / days
    return None
