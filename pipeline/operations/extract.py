"""`extract`: the series at any places, as a table that is also valid as a map's `series`."""

from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd

from prestomap.models.series import CHANNELS, NO_LANDCOVER, Series
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.cube.places import Places, label_months
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Grid
from prestomap.pipeline.job.label_files import LabelFile
from prestomap.pipeline.job.load import checked
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels import ready_made, tables
from prestomap.pipeline.labels.located import DIRECTIONS, KEY, LocatedSeries
from prestomap.pipeline.labels.periods import starts_of
from prestomap.pipeline.labels.pixels import pixel_centres
from prestomap.pipeline.labels.placing import dated_pixels, points_and_polygons
from prestomap.pipeline.labels.rasters import RASTER_CELLS, is_raster, read_raster_labels
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.labels.region import grid_of
from prestomap.pipeline.labels.series_columns import is_like_a_band
from prestomap.pipeline.labels.series_table import SAMPLE, TIME
from prestomap.pipeline.labels.vectors import features_in_memory, read_features
from prestomap.pipeline.operations.execution import execute
from prestomap.pipeline.operations.workflow import Command, Workflow
from prestomap.pipeline.results.user_files import with_columns
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.storage import names
from prestomap.stac.bands import LANDCOVER

MOST_PIXELS = 1_000_000
_IN_MEMORY = "the places"


def extract(job: Job, places: str | Path | pd.DataFrame, settings: dict[str, object]) -> pd.DataFrame:
    """`settings` are keys of a `LabelFile`, of which those that are None do not count."""
    grid = grid_of(job)
    path = Path(_IN_MEMORY) if isinstance(places, pd.DataFrame) else Path(places)
    spec = _spec_of(path, job, settings)
    features = _features(places, path, spec, grid)
    pixels = _pixels(features, path, spec, job, grid)
    parts: list[LocatedSeries] = []

    def read(workflow: Workflow) -> None:
        run = workflow.run
        cube = Cube(run, "never", label_months(run, [pixels]))
        located = Places(cube, pixels, names.EXTRACTED_OUTSIDE)
        located.build(whole_tiles=False)
        parts.clear()
        step = Step("extract", len(located), "tiles")
        run_tasks(run, step, located.tasks(), cube.reader, collect=lambda _, series: parts.append(series))
        cube.tell_dropped()

    execute(job, "extract", command=Command(lambda job: [read], uses_models=False))
    return _long_table(features, pixels, LocatedSeries.concatenate(parts).at(pixels), job, grid)


def _spec_of(path: Path, job: Job, settings: dict[str, object]) -> Map:
    """A file that is some map's labels is read as that map reads it, and for the same years."""
    entry = checked(LabelFile, file=str(path), **settings)
    given = {key: getattr(entry, key) for key in entry.model_fields_set - {"file"}}
    for spec in job.pixel_maps.values():
        for file in (*spec.each_file("labels"), *spec.each_file("test")):
            if Path(job.locate(str(file.labels))) == path.resolve():
                return file.model_copy(update={"label_period": file.label_period or job.label_period} | given)
    own_period = job.period.model_copy(update={"last": None})
    return Map(task="classification", labels=str(path)).model_copy(update={"label_period": own_period} | given)


def _features(places: str | Path | gpd.GeoDataFrame, path: Path, spec: Map, grid: Grid) -> gpd.GeoDataFrame:
    if isinstance(places, pd.DataFrame):
        return features_in_memory(places, path, spec)
    return read_raster_labels(path, spec, grid, anywhere=True) if is_raster(path) else read_features(path, spec)


def _pixels(features: gpd.GeoDataFrame, path: Path, spec: Map, job: Job, grid: Grid) -> pd.DataFrame:
    shapes = points_and_polygons(features.geometry, path)
    pixels = dated_pixels(features.loc[shapes.index], path, spec, grid, spec.takes_outside_labels)
    if len(pixels) > MOST_PIXELS:
        raise JobError(f"{path} has {len(pixels):,} pixels, and the limit is {MOST_PIXELS:,}. Split it.")
    if RASTER_CELLS in features and is_raster(path):
        pixels["area"] = features[RASTER_CELLS][pixels["feature"]].to_numpy()
    starts = starts_of(pixels["date"], "", Labels(spec, pixels, {}), job, output=None)
    return pixels.assign(start=starts).sort_values(["feature", *KEY], ignore_index=True)


def _long_table(
    features: gpd.GeoDataFrame, pixels: pd.DataFrame, located: LocatedSeries, job: Job, grid: Grid
) -> pd.DataFrame:
    """A row for each pixel and month."""
    rows = features.loc[pixels["feature"]].reset_index(drop=True)
    places = pixel_centres(pixels, grid.metres)
    is_point = rows.geom_type == "Point"
    places.loc[is_point, ["lon", "lat"]] = rows[is_point].get_coordinates().to_numpy()
    ours = pd.DataFrame({SAMPLE: np.arange(len(pixels)), "lon": places["lon"], "lat": places["lat"]})
    ours[ready_made.FIELD] = pixels["group"].map("f{:016x}".format)
    ours[ready_made.IS_POLYGON] = pixels["polygon"]
    ours[ready_made.AREA] = pixels["area"]
    if job.sources.s1:
        ours[ready_made.DIRECTION] = np.array(DIRECTIONS)[located.directions]

    months = job.period.months
    first_months = pixels["start"].to_numpy(str).astype("datetime64[M]")
    times = (first_months[:, None] + np.arange(months).astype("timedelta64[M]")).astype("datetime64[s]")
    monthly = pd.DataFrame({TIME: times.ravel()} | _bands(located.series, job))
    samples = with_columns(_attributes(rows, [*ours, *monthly]), ours)
    return pd.concat([samples.loc[samples.index.repeat(months)].reset_index(drop=True), monthly], axis="columns")


def _attributes(rows: gpd.GeoDataFrame, ours: list[str]) -> pd.DataFrame:
    """The file's own columns. Those that `series` would take for one of ours, or for a band, get another name."""
    table = pd.DataFrame(rows.drop(columns="geometry"))
    table.attrs = {}
    table = table.drop(columns=[name for name in table if str(name).lower() in ("lon", "lat")])
    reserved = {tables.plain(name) for name in ours}
    clashing = [name for name in table if tables.plain(name) in reserved or is_like_a_band(str(name))]
    table = table.drop(columns=tables.shape_columns(table.columns))
    return tables.with_numbers(table.rename(columns={name: f"{name}_original" for name in clashing}))


def _bands(series: Series, job: Job) -> dict[str, np.ndarray]:
    """Those of the job's sources."""
    bands = {name: series.values[..., position] for position, name in enumerate(CHANNELS)} | dict(series.extra)
    bands[LANDCOVER] = np.where(series.landcover == NO_LANDCOVER, np.float32(np.nan), series.landcover)
    variables = {variable.name for source in job.sources.active().values() for variable in source.sensor.variables}
    return {name: values.ravel() for name, values in bands.items() if name in variables}
