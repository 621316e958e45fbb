"""One array of a weather store as (time, latitude, longitude). A layout that cannot be read so is refused by name."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.months import Month
from prestomap.stac.remote_zarr import DAMAGE
from prestomap.stac.scene import Asset, Axes
from prestomap.stac.sources.weather_grid import near, nearest_index

Indices = NDArray[np.intp]
Times = NDArray[np.datetime64]

VALUES_PER_READ = 2**24
_DAY = np.timedelta64(1, "D")
_SHORTEST_MONTH_DAYS = 28
_LONGEST_MONTH_DAYS = 31
_SAME_CELL_DEGREES = 1e-3

_AXES = {"latitude": ("latitude", "lat", "y"), "longitude": ("longitude", "lon", "x")}
_PROJECTED_AXES = ("grid_latitude", "grid_longitude", "projection_y_coordinate", "projection_x_coordinate")
_MEMBERS = ("number", "realization", "member")
# With a length of one these say nothing. A pressure level or a forecast step does.
_HARMLESS_DIMENSIONS = (*_MEMBERS, "surface", "height", "heightAboveGround", "band")
# Final ERA5 is version 1 and preliminary ERA5 is version 5. Each has NaN at the other's times.
_VERSION = "expver"


@dataclass(frozen=True)
class Cells:
    """Some rows and columns of an array."""

    rows: Indices
    columns: Indices

    @property
    def count(self) -> int:
        return len(self.rows) * len(self.columns)


class WeatherArray:
    """The array that an asset's `variable` names."""

    def __init__(self, dataset: xr.Dataset, asset: Asset) -> None:
        self.asset = asset
        self.name = str(asset.variable)
        self.attributes = dataset[self.name].attrs
        self._dataset = dataset
        self._array = _standard_axes(dataset, self.name)
        self.times: Times = self._array.time.values

    @property
    def axes(self) -> Axes:
        return Axes(latitude=tuple(self._array.latitude.values), longitude=tuple(self._array.longitude.values))

    @cached_property
    def written_times(self) -> Times:
        """The time stamps that hold data. ARCO-ERA5's axis runs far beyond them, and attributes say where they end."""
        attributes = self._dataset.attrs
        times = self.times
        stop = attributes.get("valid_time_stop_era5t") or attributes.get("valid_time_stop")
        if stop:
            times = times[times < np.datetime64(stop, "D") + np.timedelta64(1, "D")]
        start = attributes.get("valid_time_start")
        if start:
            times = times[times >= np.datetime64(start, "D")]
        return times

    @cached_property
    def interval_days(self) -> float:
        """The usual time between two values."""
        times = np.unique(self.times)
        if len(times) < 2:
            raise SourceError(
                f"{self.asset.href} has a single time, so its interval is unknown. Use an hourly or daily store."
            )
        intervals = np.diff(times) / _DAY
        if intervals.min() > _LONGEST_MONTH_DAYS + 1:
            raise SourceError(
                f"The times of `{self.name}` are at least {intervals.min():g} days apart. "
                "Weather needs values for each month, or more often."
            )
        months = times.astype("datetime64[M]")
        is_on_first_days = (times - months < _DAY).all()
        if is_on_first_days and 1 < len(np.unique(months)) < len(times):
            raise SourceError(
                f"`{self.name}` has several times on the first day of a month and none on other days, as monthly means "
                "by hour of day have, or monthly files that were merged. Give it one time for each month."
            )
        interval = float(np.median(intervals))
        if interval >= _SHORTEST_MONTH_DAYS:
            self._check_stamps_are_in_their_months()
        return interval

    def step_days(self, month: Month) -> float:
        """The time that one of a month's values covers."""
        step_days = month.days if self.interval_days >= _SHORTEST_MONTH_DAYS else self.interval_days
        count = len(self.steps_in(month))
        if (count - 1) * step_days >= month.days:
            raise SourceError(
                f"`{self.name}` has {count} times in {month}, but elsewhere they are {step_days * 24:g} hours apart. "
                "Use a store with one interval."
            )
        return step_days

    def steps_in(self, month: Month) -> Indices:
        """The positions of a month's times, earliest first. Of a time that is repeated, the first."""
        steps = np.flatnonzero(self.times.astype("datetime64[M]") == np.datetime64(str(month)))
        _, first_of_each = np.unique(self.times[steps], return_index=True)
        return steps[first_of_each]

    def cells_at(self, latitude: NDArray[Any], longitude: NDArray[Any]) -> Cells | None:
        """The cells with these centres, or None if the array is on another grid."""
        longitude = near(longitude, 0)
        row_centres = self._array.latitude.values
        one_turn = near(self._array.longitude.values.astype(np.float64), 0)
        # 180 east and 180 west are one meridian.
        column_centres = np.concatenate([one_turn, one_turn - 360, one_turn + 360])
        rows = nearest_index(row_centres, latitude)
        columns = nearest_index(column_centres, longitude)
        mismatch = max(abs(row_centres[rows] - latitude).max(), abs(column_centres[columns] - longitude).max())
        return Cells(rows, columns % len(one_turn)) if mismatch <= _SAME_CELL_DEGREES else None

    def read(self, steps: Indices, cells: Cells) -> NDArray[Any]:
        """The stored numbers as (time, latitude, longitude), with NaN at nodata."""
        try:
            stored = self._array.isel(time=steps, latitude=cells.rows, longitude=cells.columns).values
        except DAMAGE as error:
            raise ReadError(f"{self.asset.href} cannot be read: {error}") from None
        stored = np.where((stored == self.asset.nodata) | np.isinf(stored), np.nan, stored)
        if _VERSION not in self._array.dims:
            return stored
        merged = np.full(stored.shape[:3], np.nan, stored.dtype)
        for version in np.argsort(self._array[_VERSION].values):
            merged = np.where(np.isnan(merged), stored[..., version], merged)
        return merged

    def _check_stamps_are_in_their_months(self) -> None:
        """Climate models may stamp a month's mean with the first instant of the next month."""
        bounds = self._dataset.variables.get(self._array.time.attrs.get("bounds"))
        if bounds is None or bounds.dtype.kind != "M" or bounds.shape != (len(self.times), 2):
            return
        try:
            starts, ends = bounds.values.T
        except DAMAGE as error:
            raise ReadError(f"The bounds of the times of {self.asset.href} cannot be read: {error}") from None
        middles = starts + (ends - starts) / 2
        if (middles.astype("datetime64[M]") != self.times.astype("datetime64[M]")).any():
            raise SourceError(
                f"By their bounds, the values of `{self.name}` are for other months than their times. "
                "Set each time to the start of its month."
            )


def _standard_axes(dataset: xr.Dataset, name: str) -> xr.DataArray:
    """The array with the dimensions time, latitude and longitude, and then its versions if it has any."""
    array = dataset[name]
    array = array.squeeze([dim for dim in _HARMLESS_DIMENSIONS if array.sizes.get(dim) == 1])
    renames = {dim: "time" for dim in array.dims if array[dim].dtype.kind == "M"}
    for axis, names in _AXES.items():
        renames |= {dim: axis for dim in array.dims if str(dim).lower() in names and dim in array.coords}
    spatial_axes = [array[dim] for dim, axis in renames.items() if axis != "time"]
    if len(spatial_axes) != 2 or not all(_is_in_degrees(axis, dataset) for axis in spatial_axes):
        raise SourceError(
            f"`{name}` has the dimensions {array.dims}, as on a projected, rotated or curvilinear grid, or at points. "
            "Weather needs one axis of latitude and one of longitude, in degrees."
        )
    if sorted(renames.values()) != ["latitude", "longitude", "time"]:
        raise SourceError(
            f"`{name}` has the dimensions {array.dims}. Weather needs one of time, in the standard calendar."
        )
    for dim in array.dims:
        if dim not in renames and dim != _VERSION:
            raise SourceError(f"`{name}` has the further dimension `{dim}`. {_way_to_drop(str(dim))}")
        if array[dim].isnull().any() or not array.sizes[dim]:
            raise SourceError(f"The axis `{dim}` of `{name}` has missing values. Write the store again without them.")
    array = array.reset_coords(drop=True).rename({old: new for old, new in renames.items() if old != new})
    if np.abs(array.latitude).max() > 90:
        raise SourceError(f"`{name}` is on a projected grid. Weather needs latitude and longitude.")
    return array.transpose("time", "latitude", "longitude", ...)


def _is_in_degrees(axis: xr.DataArray, dataset: xr.Dataset) -> bool:
    """Kilometres, rotated degrees and cell numbers can all be small enough to pass for degrees."""
    if axis.dtype.kind not in "fiu":
        return False
    units = str(axis.attrs.get("units", "")).lower()
    if axis.name not in ("x", "y", "X", "Y"):
        return axis.attrs.get("standard_name") not in _PROJECTED_AXES and not units.startswith("rad")
    if units.endswith(("north", "east")):
        return True
    has_latitude_field = any(
        "lat" in str(name).lower() and field.ndim == 2 for name, field in dataset.variables.items()
    )
    if has_latitude_field or axis.attrs.get("standard_name") in _PROJECTED_AXES:
        return False
    return "deg" in units if units else axis.dtype.kind == "f"


def _way_to_drop(dimension: str) -> str:
    if dimension == "step":
        return "Stack `time` and `step` into one axis of `valid_time`."
    if dimension in _MEMBERS:
        return "Write a store with one member of the ensemble, or with their mean."
    return "Weather needs only time, latitude and longitude."
