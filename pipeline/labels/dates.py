"""A column of dates as people and programs write them."""

import logging
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.labels.blanks import are_blank
from prestomap.pipeline.labels.values import find_column

log = logging.getLogger(__name__)

_FIRST_YEAR = 1940
_LAST_YEAR = 2200
# Such as 03/04/2021 or 21-04-03, whose order the column must settle. A weekday or a time may come before it.
_THREE_NUMBERS = (
    r"^(?:[A-Za-z]+[.,]? |[0-9]+:[0-9:]+,? )?"
    r"(?P<first>[0-9]{1,2})(?P<mark>[/. -]+)(?P<second>[0-9]{1,2})[/. -]+(?P<third>[0-9]{4}|[0-9]{1,2})"
    r"(?:$|[\sT,.])"
)
# The only other text that pandas is given. It would take `today` or `10:30` for a date, and guess at 210403.
_WITH_A_CLEAR_YEAR = (
    r"(?:^|[^0-9])[0-9]{4}(?:$|[^0-9])",  # 2021-04-03
    r"^(?:19|20)[0-9]{6}(?:[0-9]{4}|[0-9]{6})?(?:$|[^0-9])",  # 20210403, perhaps with a time
    r"[0-9].*[A-Za-z]{3}.*[0-9]{2}",  # 3-Apr-21
    r"[A-Za-z]{3}.* [0-9]{1,2},? [0-9]{2}$",  # April 3, 21
)
# The +03:00 after a time. A label has the date of its own place, which at midnight is not that of UTC.
_OFFSET_AFTER_A_TIME = (
    r"([0-9]:[0-9]{2}(?:[.,][0-9]+)?(?: ?[AaPp][Mm])?|[0-9]T[0-9]{2,6}(?:\.[0-9]+)?)"
    r" ?(?:GMT|UTC)?[+-][0-9]{1,2}(?::?[0-9]{2})?"
)


class _Count(NamedTuple):
    """A date as a number. It is taken for one only from 1990 to 2050, where no other usual count can be meant."""

    origin: str
    unit: str
    lowest: float
    highest: float


_COUNTS = (
    _Count("1899-12-30", "D", 32_874, 54_789),  # Excel's serial dates.
    _Count("1970-01-01", "ms", 631_152e6, 2_524_608e6),  # Earth Engine's times.
)


def label_dates(features: gpd.GeoDataFrame, column: str | None, path: Path) -> pd.Series:
    """The middle of each feature's month, or of its year, in months from the year 0. NaN where it has no date."""
    if column is None:
        return pd.Series(np.nan, features.index)
    cells = features[find_column(features, column, path)].dropna()
    text = cells.astype(str).str.strip().str.replace(r"^([0-9]+)[.,]0+$", r"\1", regex=True)
    text = text[~are_blank(text)].rename(column)

    is_in_numbers = text.str.match(_THREE_NUMBERS)
    months = pd.concat([_months_in_settled_order(text[is_in_numbers], path), _months_of_others(text[~is_in_numbers])])
    months = months.reindex(text.index)
    is_bad = ~months.between(12 * _FIRST_YEAR, 12 * (_LAST_YEAR + 1))
    if is_bad.any():
        raise _date_error(text, is_bad.idxmax(), "which is not a date", path)
    undated = len(features) - len(months)
    if undated:
        log.warning("%s: `%s` has no date in %d rows, which count as undated labels.", path.name, column, undated)
    return months.reindex(features.index)


def _middle_of_month(dates: pd.Series) -> pd.Series:
    return (dates.dt.year * 12 + dates.dt.month - 0.5).astype(float)


def _months_of_others(text: pd.Series) -> pd.Series:
    """Of dates that can be read in only one way. NaN for what is no date."""
    has_year = text.str.contains("|".join(_WITH_A_CLEAR_YEAR))
    local_times = text.str.replace(_OFFSET_AFTER_A_TIME, r"\1", regex=True)
    months = _middle_of_month(pd.to_datetime(local_times.where(has_year), format="mixed", errors="coerce", utc=True))
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce").astype(float)
    for count in _COUNTS:
        counted = numbers[numbers.between(count.lowest, count.highest)]
        months[counted.index] = _middle_of_month(pd.to_datetime(counted, unit=count.unit, origin=count.origin))
    is_only_a_year = text.str.fullmatch(r"[0-9]{4}")
    return months.mask(is_only_a_year, numbers * 12 + 6)


def _months_in_settled_order(text: pd.Series, path: Path) -> pd.Series:
    """03/04/2021 is settled by the column's other dates, or not at all. NaN for what is a date in no order."""
    parts = text.str.extract(_THREE_NUMBERS)
    first = parts["first"]
    second = parts["second"]
    third = parts["third"]
    # Nobody who writes the month first uses dots.
    has_dots = parts["mark"].str.contains(".", regex=False)
    # With dots or slashes, nobody puts a year of two digits first.
    has_slashes = parts["mark"].str.contains("/", regex=False)
    readings = pd.DataFrame(
        {
            "day": _months_of_parts(third, second, first),
            "month": _months_of_parts(third, first, second).mask(has_dots),
            "year": _months_of_parts(first, second, third).mask(has_dots | has_slashes),
        }
    )
    dates = readings.dropna(how="all")
    # The orders that suit the whole column. If none does, each date must speak for itself.
    suitable = dates.dropna(axis="columns")
    if suitable.columns.empty:
        suitable = dates
    latest = suitable.max(axis="columns").astype(float)
    is_ambiguous = suitable.min(axis="columns") < latest
    if is_ambiguous.any():
        row = is_ambiguous.idxmax()
        orders = " or the ".join(suitable.loc[row].dropna().index)
        raise _date_error(text, row, f"which could have the {orders} first", path)
    return latest


def _months_of_parts(year: pd.Series, month: pd.Series, day: pd.Series) -> pd.Series:
    """NaN where they make no date. A year of two digits is from 2001 to next year, as 00 can be an unknown day."""
    is_short = year.str.len() == 2
    written = year.mask(is_short, "20" + year) + "-" + month + "-" + day
    can_be_a_year = (year.str.len() > 1) & (year != "00")
    dates = pd.to_datetime(written.where(can_be_a_year), format="%Y-%m-%d", errors="coerce")
    is_in_the_future = dates.dt.year > datetime.now(UTC).year + 1
    return _middle_of_month(dates).mask(is_short & is_in_the_future)


def _date_error(text: pd.Series, row: object, problem: str, path: Path) -> JobError:
    return JobError(
        f"{path}, {text.index.name} {row}: `{text.name}` is {text[row]!r}, {problem}. Write it as YYYY-MM-DD."
    )
