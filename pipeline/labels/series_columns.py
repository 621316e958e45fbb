"""Which columns of a table of series hold which band, and their numbers in physical units."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models.series import CHANNELS, OPTICAL, RADAR, TERRAIN
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.labels import worldcereal
from prestomap.pipeline.labels.decimals import parse_numbers
from prestomap.stac.bands import LANDCOVER
from prestomap.stac.months import Month

_SPELLINGS = {name.lower(): name for name in (*CHANNELS, LANDCOVER)} | {f"b{band[2]}": band for band in OPTICAL[:7]}
# Real bands that no model takes, and what is worked out from the others.
_UNUSED = re.compile(r"b0?[19]|b10|scl|ndvi|s[12]_count|(meteo|agera5|dem)-.+")
_LIKE_A_BAND = re.compile(r"b\d{1,2}a?|hh|hv")
_WITH_A_MONTH = re.compile(r"(.+?)[_ .-](\d{4})[_.-](0[1-9]|1[0-2])(?:[_.-]\d\d)?")
_WITH_A_STEP = re.compile(r"(.+?)[_ .-](?:ts?)?(\d{1,2})")


class BandColumn(NamedTuple):
    """In a wide table it has a `month`, or else a `step` from its row's first month. `is_packed` is WorldCereal's."""

    heading: str
    band: str
    month: Month | None = None
    step: int | None = None
    is_packed: bool = False

    @property
    def is_of_one_month(self) -> bool:
        return self.month is not None or self.step is not None


class _Unit(NamedTuple):
    """Where a band's median must lie, and where every value must."""

    name: str
    median: tuple[float, float]
    possible: tuple[float, float]


_UNITS = {
    **dict.fromkeys(OPTICAL, _Unit("reflectance, 0 to 1", (0.0005, 1.2), (-0.2, 6.6))),
    **dict.fromkeys(RADAR, _Unit("dB", (-45, -1e-3), (-90, 40))),
    "temperature_2m": _Unit("K", (200, 330), (170, 340)),
    "total_precipitation": _Unit("m/day", (0, 0.05), (-1e-4, 0.3)),
    "elevation": _Unit("m", (-500, 9000), (-1000, 9000)),
    "slope": _Unit("degrees", (0, 90), (0, 90)),
    LANDCOVER: _Unit("Dynamic World's classes, 0 to 8", (0, 9), (0, 9)),
}


def band_columns(headings: Collection[str], extra_variables: Collection[str], path: Path) -> list[BandColumn]:
    """Any other column is an attribute of the samples, but one that looks like a band is refused."""
    spellings = _SPELLINGS | {name.lower(): name for name in extra_variables}
    columns = []
    for heading in headings:
        column = _parsed(heading, spellings)
        if column.band in spellings:
            columns.append(column._replace(band=spellings[column.band]))
        elif (column.is_packed or _LIKE_A_BAND.fullmatch(column.band)) and not _UNUSED.fullmatch(column.band):
            raise JobError(f"{path}: `{heading}` is no known band. Remove it, or name it one of {', '.join(CHANNELS)}.")
    if not any(column.band in (*RADAR, *OPTICAL, *extra_variables) for column in columns):
        raise JobError(
            f"{path} has no column of a satellite's band, such as B04, B04_2023-05 or VV. "
            f"It has: {', '.join(list(headings)[:30])}."
        )
    _check_distinct(columns, path)
    if any(column.is_packed for column in columns):  # Its terrain has plain names.
        return [column._replace(is_packed=True) if column.band in TERRAIN else column for column in columns]
    return columns


def is_like_a_band(heading: str) -> bool:
    column = _parsed(heading, _SPELLINGS)
    return column.band in _SPELLINGS or column.is_packed or bool(_LIKE_A_BAND.fullmatch(column.band))


def _parsed(heading: str, spellings: Collection[str]) -> BandColumn:
    """With the band in lower case, whether it is known or not."""
    text = heading.strip().lower()
    packed = worldcereal.band_and_step(heading)
    dated = _WITH_A_MONTH.fullmatch(text)
    stepped = _WITH_A_STEP.fullmatch(text)
    if text in spellings:
        return BandColumn(heading, text)
    if packed:
        return BandColumn(heading, packed[0], step=packed[1], is_packed=True)
    if dated:
        return BandColumn(heading, dated[1], month=Month(int(dated[2]), int(dated[3])))
    if stepped:
        return BandColumn(heading, stepped[1], step=int(stepped[2]))
    return BandColumn(heading, text)


def _check_distinct(columns: list[BandColumn], path: Path) -> None:
    first_headings: dict[object, str] = {}
    for column in columns:
        first = first_headings.setdefault((column.band, column.month, column.step), column.heading)
        if first != column.heading:
            raise JobError(f"{path}: `{first}` and `{column.heading}` are the same band. Remove one.")


def physical_values(table: pd.DataFrame, column: BandColumn, months: NDArray[Any], path: Path) -> NDArray[np.float32]:
    """`months` has the month of each row's value. NaN is missing."""
    cells = table[column.heading]
    if pd.api.types.is_numeric_dtype(cells):
        numbers = cells.to_numpy(float, na_value=np.nan)
    else:
        text = cells.astype(str).where(cells.notna(), "")
        numbers = parse_numbers(text, path, table.attrs.get("decimal", ".")).to_numpy(float)
    values = numbers
    if column.is_packed:
        is_odd = np.isfinite(numbers) & ((numbers % 1 != 0) | (numbers < 0)) & (column.band not in TERRAIN)
        _refuse_any(is_odd, cells, f"and WorldCereal's are whole numbers from 0. Name the column {column.band}", path)
        values = worldcereal.physical(column.band, numbers, pd.DatetimeIndex(months).days_in_month.to_numpy())
    unit = _UNITS.get(column.band)
    if unit:
        low, high = unit.possible
        remedy = f"which is impossible in {unit.name}. Convert it, or leave the cell empty if it is missing"
        _refuse_any((values < low) | (values > high), cells, remedy, path)
    return np.asarray(values, np.float32)


def _refuse_any(is_bad: NDArray[np.bool_], cells: pd.Series, problem: str, path: Path) -> None:
    if is_bad.any():
        row = cells.index[is_bad.argmax()]
        raise JobError(f"{path}, {cells.index.name} {row}: `{cells.name}` is {cells[row]}, {problem}.")


def check_unit(column: BandColumn, values: NDArray[np.float32], path: Path) -> None:
    """Of all the values of its band."""
    unit = _UNITS.get(column.band)
    known = values[np.isfinite(values)]
    if unit and len(known) and not unit.median[0] <= np.median(known) <= unit.median[1]:
        raise JobError(f"{path}: `{column.heading}` is about {np.median(known):.4g}. Give it in {unit.name}.")
