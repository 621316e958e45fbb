"""A long or wide table of series, as samples with a value for each month and band."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models.series import CHANNELS, NO_LANDCOVER, OPTICAL, TERRAIN, Series
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.labels import tables, worldcereal
from prestomap.pipeline.labels.dates import label_dates
from prestomap.pipeline.labels.series_columns import BandColumn, band_columns, check_unit, physical_values
from prestomap.stac.bands import LANDCOVER
from prestomap.stac.months import Month

SAMPLE = "sample_id"
TIME = "timestamp"
_TIME_HEADINGS = (TIME, "time", "date", "month")
_START_HEADINGS = (tables.plain(worldcereal.START_DATE), "start")
_YEAR_OF_NUMPY = 1970


@dataclass(frozen=True)
class SeriesTable:
    """Months are counted from January of the year 0.

    Attributes:
        samples: The first row of each, without its bands.
        sample_of_row: The position in `samples` of each row of the file.
        observations: By the `sample`'s position and the `month`, the value of each band that changes.
        constants: For each sample, the value of each that does not.
    """

    samples: gpd.GeoDataFrame
    sample_of_row: pd.Series
    observations: pd.DataFrame
    constants: pd.DataFrame

    def spans(self, observed: bool = False) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each sample's first and last month; or those in which it has an `observed` value, and else 0."""
        observations = self.observations.dropna(how="all") if observed else self.observations
        by_sample = observations.index.to_frame(index=False).groupby("sample")["month"].agg(["min", "max"])
        first, last = by_sample.reindex(range(len(self.samples)), fill_value=0).to_numpy(np.int64).T
        return first, last

    def series(
        self, starts: NDArray[np.int64], months: int, latlon: NDArray[np.float64], extra_variables: Collection[str]
    ) -> Series:
        """So many months of each sample, from its own start."""
        wanted = starts[:, None] + np.arange(months)
        keys = pd.MultiIndex.from_arrays([np.arange(len(starts)).repeat(months), wanted.ravel()])
        observations = self.observations.reindex(keys)

        def band(name: str) -> NDArray[np.float32]:
            if name in self.constants:
                return np.asarray(self.constants[name].to_numpy(np.float32)[:, None].repeat(months, 1))
            if name in observations:
                return np.asarray(observations[name].to_numpy(np.float32).reshape(wanted.shape))
            return np.full(wanted.shape, np.nan, np.float32)

        values = np.stack([band(name) for name in CHANNELS], axis=-1)
        _hide_zero_fill(values)
        landcover = np.nan_to_num(band(LANDCOVER), nan=NO_LANDCOVER).astype(np.uint8)
        return Series(values, landcover, wanted % 12, latlon, {name: band(name) for name in extra_variables})


def _hide_zero_fill(values: NDArray[np.float32]) -> None:
    """No land is black in every band."""
    columns = [CHANNELS.index(name) for name in OPTICAL]
    is_fill = ~(np.nan_to_num(values[..., columns]) != 0).any(-1, keepdims=True)
    values[..., columns] = np.where(is_fill, np.nan, values[..., columns])


def month_number(month: Month) -> int:
    return 12 * month.year + month.month - 1


def month_of(number: int) -> Month:
    return Month(int(number) // 12, int(number) % 12 + 1)


def series_table(rows: gpd.GeoDataFrame, path: Path, extra_variables: Collection[str] = ()) -> SeriesTable:
    """From the rows of a file, as `read_features` gives them."""
    headings = [str(name) for name in rows.columns if name != "geometry"]
    columns = band_columns([*headings, *rows.attrs.get("repeated", ())], extra_variables, path)
    for column in columns:
        if column.heading not in headings:
            raise JobError(f"{path} has two columns called `{column.heading}`. Rename one.")
    is_wide = any(column.is_of_one_month for column in columns)
    constant = [column for column in columns if (is_wide or column.band in TERRAIN) and not column.is_of_one_month]
    monthly = [column for column in columns if column not in constant]
    if is_wide:
        sample_of_row = pd.Series(np.arange(len(rows)), rows.index)
        observations = _of_wide(rows, monthly, path)
    else:
        sample_of_row = _samples_of_long(rows, path)
        observations = _of_long(rows, monthly, sample_of_row, path)

    no_month = np.zeros(len(rows), "datetime64[s]")
    constants = pd.DataFrame({column.band: physical_values(rows, column, no_month, path) for column in constant})
    constants = constants.reindex(range(len(rows))).groupby(sample_of_row.to_numpy()).first()
    for name in set(TERRAIN) & set(observations):
        constants[name] = observations.pop(name).groupby("sample").first()
    for column in {column.band: column for column in reversed(columns)}.values():
        check_unit(column, (constants if column.band in constants else observations)[column.band].to_numpy(), path)
    samples = rows[~sample_of_row.duplicated()].drop(columns=[column.heading for column in columns])
    return SeriesTable(samples, sample_of_row, observations, constants)


def _as_dates(months: NDArray[np.int64]) -> NDArray[np.datetime64]:
    return (months - 12 * _YEAR_OF_NUMPY).astype("datetime64[M]").astype("datetime64[s]")


def _months_in(rows: gpd.GeoDataFrame, column: str, path: Path) -> NDArray[np.int64]:
    dates = label_dates(rows.drop_duplicates(column), column, path)
    months = rows[column].map(dict(zip(rows[column][dates.index], dates, strict=True)))
    is_no_month = months % 1 != 0.5
    if is_no_month.any():
        row = is_no_month.idxmax()
        raise JobError(f"{path}, {rows.index.name} {row}: `{column}` names no month. Write it as YYYY-MM-DD.")
    return np.asarray(months, np.int64)


def _samples_of_long(rows: gpd.GeoDataFrame, path: Path) -> pd.Series:
    """Rows are of one sample if they have one id and place."""
    column = tables.first_column(map(str, rows.columns), [tables.plain(SAMPLE), "sample"])
    keys = [rows[column].astype(str)] if column else []
    return rows.groupby([*keys, rows.geometry.to_wkb()], sort=False, dropna=False).ngroup()


def _of_long(rows: gpd.GeoDataFrame, columns: list[BandColumn], sample_of_row: pd.Series, path: Path) -> pd.DataFrame:
    time_column = tables.first_column(map(str, rows.columns), _TIME_HEADINGS)
    if time_column is None:
        raise JobError(
            f"{path} does not say which month a value is of. Give each row a `{TIME}`, or name the columns like "
            f"{columns[0].band}_2023-05."
        )
    months = _months_in(rows, time_column, path)
    values = {column.band: physical_values(rows, column, _as_dates(months), path) for column in columns}
    observations = pd.DataFrame({"sample": sample_of_row, "month": months, **values}).drop_duplicates()
    is_repeated = observations.duplicated(["sample", "month"])
    if is_repeated.any():
        row = is_repeated.idxmax()
        month = month_of(observations["month"][row])
        raise JobError(
            f"{path}, {rows.index.name} {row} is a second row of its sample for {month}, with other values. "
            "Give one row for each sample and month, such as the month's median."
        )
    return observations.set_index(["sample", "month"])


def _of_wide(rows: gpd.GeoDataFrame, columns: list[BandColumn], path: Path) -> pd.DataFrame:
    steps = [column.step for column in columns if column.step is not None]
    starts, ends = _ends_of_rows(rows, max(steps) - min(steps) + 1, path) if steps else (None, None)
    by_month: dict[object, dict[str, NDArray[np.generic]]] = {}
    for column in columns:
        if starts is None or column.step is None:
            months = np.full(len(rows), month_number(column.month) if column.month else 0)
        else:
            months = starts + column.step - min(steps)
        cells = by_month.setdefault((column.month, column.step), {"sample": np.arange(len(rows)), "month": months})
        cells[column.band] = physical_values(rows, column, _as_dates(months), path)
    observations = pd.concat(map(pd.DataFrame, by_month.values()), ignore_index=True)
    if ends is not None:
        observations = observations[observations["month"] <= ends[observations["sample"]]]
    if observations.duplicated(["sample", "month"]).any():
        raise JobError(f"{path} names some columns by month and others by step. Name them all in one way.")
    return observations.set_index(["sample", "month"])


def _ends_of_rows(rows: gpd.GeoDataFrame, steps: int, path: Path) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row's first and last month, in a table whose columns are numbered by step."""
    headings = list(map(str, rows.columns))
    start_column = tables.first_column(headings, _START_HEADINGS)
    end_column = tables.first_column(headings, [tables.plain(worldcereal.END_DATE), "end"])
    if start_column is None or end_column is None:
        raise JobError(
            f"{path} numbers its steps, and does not say which months they are. Add `{worldcereal.START_DATE}` and "
            f"`{worldcereal.END_DATE}`, or name the columns like B04_2023-05."
        )
    starts = _months_in(rows, start_column, path)
    ends = _months_in(rows, end_column, path)
    longest = int((ends - starts).max()) + 1
    if longest != steps or (ends < starts).any():
        row = rows.index[(ends < starts).argmax() if (ends < starts).any() else (ends - starts).argmax()]
        raise JobError(
            f"{path} has {steps} steps, and {rows.index.name} {row} runs from {rows[start_column][row]} to "
            f"{rows[end_column][row]}. Give one step for each month."
        )
    return starts, ends
