"""A map's `series`: labels that bring their own series."""

import logging
from dataclasses import replace
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models.series import MAX_STEPS, Series
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Grid
from prestomap.pipeline.job.fields import VectorFile
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.job.period import Period
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels import tables, worldcereal
from prestomap.pipeline.labels.dates import label_dates
from prestomap.pipeline.labels.decimals import parse_numbers
from prestomap.pipeline.labels.located import DIRECTIONS, KEY, UNKNOWN_DIRECTION, LocatedSeries
from prestomap.pipeline.labels.pixels import pixel_centres
from prestomap.pipeline.labels.placing import PlacedLabels, place_features
from prestomap.pipeline.labels.series_table import TIME, SeriesTable, month_number, month_of, series_table
from prestomap.pipeline.labels.values import find_column
from prestomap.pipeline.labels.vectors import features_in_memory, read_features

log = logging.getLogger(__name__)

# What `extract` adds, so that its table teaches a head exactly as the labels do.
FIELD = "label_field"
IS_POLYGON = "label_is_polygon"
AREA = "label_area"
DIRECTION = "radar_direction"
# A sample must span this share of the period.
_LEAST_SHARE = 0.75


def place_series(path: Path, spec: Map, job: Job, grid: Grid, needs_groups: bool) -> tuple[PlacedLabels, LocatedSeries]:
    """Each sample is one feature, at one pixel. Its pixels have their `start`.

    Unless it `needs_groups`, the table may lack the map's `group_column`.
    """
    rows = read_features(path, spec)
    table = series_table(rows, path, job.sources.extra_variables)
    _check_one_label_a_sample(rows, table, find_column(table.samples, spec.column, path), path)
    samples = table.samples.set_geometry(table.samples.geometry.representative_point())
    starts = _starts(table, spec, job, path)

    group_column = spec.group_column if needs_groups else _column_if_any(samples, spec.group_column)
    own = spec.model_copy(update={"date_column": None, "group_column": group_column, "series": spec.labels})
    placed = place_features(samples, spec.column, path, own, grid, anywhere=True)
    position = samples.index.get_indexer(placed.pixels["feature"])
    pixels = placed.pixels.assign(start=[str(month_of(start)) for start in starts[position]])
    pixels = _as_extracted(pixels, samples, path, has_own_groups=bool(group_column))
    is_long_enough = _are_long_enough(table, starts, job.period, path)[position]

    latlon = np.zeros((len(samples), 2))
    latlon[position] = pixel_centres(pixels, grid.metres)
    series = table.series(starts, job.period.months, latlon, job.sources.extra_variables)
    located = LocatedSeries(pixels[KEY].reset_index(drop=True), series[position], _directions(samples)[position])
    shapes = placed.shapes.drop(pixels["feature"][~is_long_enough])
    return replace(placed, pixels=pixels[is_long_enough], shapes=shapes), located[is_long_enough]


def series_from_table(table: pd.DataFrame) -> tuple[Series, pd.DataFrame]:
    """A long or wide table, such as `extract` gives, as the models' series and a row of attributes for each.

    Every sample must have equally many months.
    """
    path = Path("the table")
    parsed = series_table(features_in_memory(table, path, VectorFile()), path)
    first, last = parsed.spans()
    months = np.unique(last - first + 1)
    if len(months) > 1 or months[0] > MAX_STEPS:
        raise JobError(
            f"The samples have from {months[0]} to {months[-1]} months. Give all the same number, up to {MAX_STEPS}."
        )
    latlon = parsed.samples.representative_point().get_coordinates()[["y", "x"]].to_numpy()
    samples = pd.DataFrame(parsed.samples.drop(columns=["geometry", TIME], errors="ignore"))
    return parsed.series(first, int(months[0]), latlon, ()), samples.reset_index(drop=True)


def _column_if_any(samples: gpd.GeoDataFrame, wanted: str | None) -> str | None:
    return next((str(name) for name in samples.columns if wanted and tables.is_name_of(wanted, str(name))), None)


def _check_one_label_a_sample(rows: gpd.GeoDataFrame, table: SeriesTable, column: str, path: Path) -> None:
    labels = rows[column].astype(str).where(rows[column].notna(), "")
    differs = (labels != labels[table.samples.index].to_numpy()[table.sample_of_row]) & (labels != "")
    if differs.any():
        row = differs.idxmax()
        raise JobError(
            f"{path}, {rows.index.name} {row}: `{column}` is {labels[row]!r}, and the first row of the same sample "
            "has another label or none. Give all of a sample's rows one label, and each sample its own `sample_id`."
        )


def _months_covered(
    table: SeriesTable, starts: NDArray[np.int64], months: int, observed: bool = False
) -> NDArray[np.int64]:
    """`starts` is (..., sample)."""
    first, last = table.spans(observed)
    return np.asarray((np.minimum(last + 1, starts + months) - np.maximum(first, starts)).clip(0))


def _starts(table: SeriesTable, spec: Map, job: Job, path: Path) -> NDArray[np.int64]:
    """Each sample's first month: the period's, in the year of its date, or else in the one that it covers best."""
    period = job.period
    samples = table.samples
    first, last = table.spans()
    earliest = first - (first - month_number(period.start)) % 12
    candidates = earliest + 12 * np.arange(-1, (last - earliest).max() // 12 + 1)[:, None]
    covered = _months_covered(table, candidates, period.months)
    # In a wide table, samples of different years share the columns of all.
    observed = _months_covered(table, candidates, period.months, observed=True)
    covered[2 * observed < observed.max(0)] = 0
    is_best = covered == covered.max(0)

    dates = label_dates(samples, _column_if_any(samples, spec.date_column), path).to_numpy()
    is_best |= ~np.isnan(dates)
    hints = pd.Series(dates).fillna(pd.Series(_date_hints(samples, spec.label_period or job.label_period, path)))
    is_usable = (covered.max(0) >= _LEAST_SHARE * period.months) & observed.any(0)
    is_ambiguous = (is_best.sum(0) > 1) & hints.isna().to_numpy() & is_usable
    if is_ambiguous.any():
        sample = is_ambiguous.argmax()
        years = " and from ".join(str(month_of(start)) for start in candidates[is_best[:, sample], sample][:2])
        raise JobError(
            f"{path}, {samples.index.name} {samples.index[sample]} has the period's months from {years}. "
            "Say when its label was true, with `date_column` or `label_period`."
        )
    distance = np.abs(candidates + period.months / 2 - hints.fillna(0).to_numpy())
    chosen = np.where(is_best, distance, np.inf).argmin(0)
    return np.asarray(candidates[chosen, np.arange(len(samples))])


def _date_hints(samples: gpd.GeoDataFrame, label_period: Period | None, path: Path) -> NDArray[np.float64]:
    """When each label was true, as far as anything says, in months from the year 0."""
    dates = label_dates(samples, _column_if_any(samples, worldcereal.VALID_TIME), path)
    if label_period:
        dates = dates.fillna(month_number(label_period.start) + label_period.months / 2)
    return np.asarray(dates, float)


def _are_long_enough(table: SeriesTable, starts: NDArray[np.int64], period: Period, path: Path) -> NDArray[np.bool_]:
    covered = _months_covered(table, starts, period.months)
    is_short = covered < _LEAST_SHARE * period.months
    if is_short.any():
        sample = is_short.argmax()
        first, last = (month_of(ends[sample]) for ends in table.spans())
        example = (
            f"{table.samples.index.name} {table.samples.index[sample]} runs from {first} to {last}, which is only "
            f"{covered[sample]} of the {period.months} months from {month_of(starts[sample])}"
        )
        if is_short.mean() > 0.5:
            raise JobError(f"{path} has too few months: {example}. Make `period` match, or give longer series.")
        log.warning("%s: %d samples have too few months, and are left out: %s.", path.name, is_short.sum(), example)
    return np.asarray(~is_short)


def _as_extracted(pixels: pd.DataFrame, samples: gpd.GeoDataFrame, path: Path, has_own_groups: bool) -> pd.DataFrame:
    """With the groups, polygons and areas of the labels that the table was extracted at, if it was."""
    if not {FIELD, IS_POLYGON, AREA} <= set(samples.columns):
        return pixels
    rows = samples.loc[pixels["feature"]]
    digits = rows[FIELD].astype(str).str.extract(r"^f([0-9a-f]{16})$", expand=False)
    if not has_own_groups:  # Rows that were added to the table keep the groups of their places.
        groups = [
            int(text, 16) if isinstance(text, str) else group
            for text, group in zip(digits, pixels["group"], strict=True)
        ]
        pixels = pixels.assign(group=np.array(groups, np.uint64))
    areas = rows[AREA] if rows[AREA].dtype == float else parse_numbers(rows[AREA].astype(str), path)
    is_polygon = rows[IS_POLYGON].astype(str).str.lower().isin(["true", "1"])
    return pixels.assign(area=areas.where(areas > 0, 1).to_numpy(), polygon=is_polygon.to_numpy())


def _directions(samples: gpd.GeoDataFrame) -> NDArray[np.int8]:
    if DIRECTION not in samples:
        return np.full(len(samples), UNKNOWN_DIRECTION, np.int8)
    codes = {name: code for code, name in enumerate(DIRECTIONS)}
    return np.asarray(samples[DIRECTION].astype(str).str.lower().map(codes).fillna(UNKNOWN_DIRECTION), np.int8)
