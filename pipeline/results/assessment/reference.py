"""Read a reference file: as the answers to a sample that `assess` drew, or as any other labels."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import geopandas as gpd
import pandas as pd

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import pixel_hash
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.labels.blanks import is_blank
from prestomap.pipeline.labels.rasters import is_raster
from prestomap.pipeline.labels.read import NO_VALUE, OUTSIDE, read_labels
from prestomap.pipeline.labels.spelling import class_key
from prestomap.pipeline.labels.values import label_values
from prestomap.pipeline.labels.vectors import read_features
from prestomap.pipeline.results.assessment import points
from prestomap.pipeline.results.assessment.design import Design, DrawnSample, recognise
from prestomap.pipeline.results.assessment.legend import Legend, Written, translation
from prestomap.pipeline.results.assessment.subject import Subject

log = logging.getLogger(__name__)

DOUBT = "suggested_for_doubt"


@dataclass(frozen=True)
class Reference:
    """A file's labelled pixels, in the present map's classes.

    Attributes:
        table: Each has `lon`, `lat`, the true `value`, whether `classes` has that `ignored`, and what `Subject.at`
            adds. Of a sample that `assess` drew, it has its `stratum` and `weight`, and its number as the index. Of
            another file it has its `area`, and its `field`, which is a polygon or a point.
        design: That of a sample that `assess` drew.
        left_out: How many rows or points are not in the table, by reason.
    """

    path: Path
    table: pd.DataFrame
    design: Design | None
    left_out: dict[str, int]


def read_reference(path: Path, encoding: str | None, subject: Subject, written: Written | None) -> Reference:
    reference = _read_as_written(path, encoding, subject)
    table = reference.table
    if subject.legend.classes:
        classes = _as_map_classes(reference, subject.legend, written)
        table = table.assign(value=classes.fillna(table["value"]), ignored=classes.isna())
    else:
        table = table.assign(ignored=False)
    return replace(reference, table=subject.at(table))


def _read_as_written(path: Path, encoding: str | None, subject: Subject) -> Reference:
    """With only the places and the file's own values."""
    spec = _label_spec(path, encoding, subject)
    if is_raster(path):
        return _read_other_labels(path, spec, subject)
    features = read_features(path, spec)
    if DOUBT in features:
        raise JobError(
            f"{path} has a column `{DOUBT}`, so its points were suggested for being hard, and are no random "
            "sample. Add them to the map's labels, and draw a sample with `prestomap assess`."
        )
    sample = recognise(features, path, subject.maps.output, subject.maps.grid)
    if sample is None:
        return _read_other_labels(path, spec, subject)
    return _read_answers(features, sample, spec, path)


def _label_spec(path: Path, encoding: str | None, subject: Subject) -> Map:
    """How to read the file as labels."""
    settings = {"labels": str(path), "column": subject.column, "encoding": encoding}
    if subject.legend.classes:
        # The job's `classes` is applied later, and only to values that are not the map's classes already.
        # Here it only keeps a class such as `NA` from being taken for no value.
        renamed = [old for old, new in subject.legend.renames.items() if new]
        kept = {class_key(name): name for name in (*renamed, *subject.legend.classes) if is_blank(name)}
        return Map.model_validate({**settings, "task": "classification", "classes": kept})
    return Map.model_validate({**settings, "task": "regression", "classes": subject.legend.renames})


def _read_answers(features: gpd.GeoDataFrame, sample: DrawnSample, spec: Map, path: Path) -> Reference:
    """Places come from the design, so it does no harm if a program has rounded those in the file."""
    answers = label_values(features.loc[sample.numbers.index], spec.column, spec, path).values
    by_point = answers.groupby(sample.numbers[answers.index].to_numpy())
    has_conflict = by_point.nunique() > 1
    if has_conflict.any():
        raise JobError(f"{path} has point {has_conflict.idxmax()} twice, with different answers. Remove one.")
    table = sample.design.table().assign(value=by_point.first()).dropna(subset="value")
    left_out = {
        NO_VALUE: len(sample.design.points) - len(table),
        "not of the sample": len(features) - len(sample.numbers),
    }
    return Reference(path, table, sample.design, left_out)


def _read_other_labels(path: Path, spec: Map, subject: Subject) -> Reference:
    """In a fixed random order. A point is a field by itself."""
    labels = read_labels(path, spec, subject.maps.grid)
    pixels = labels.pixels
    draw = pixel_hash(pixels["north"].to_numpy(), pixels["east"].to_numpy())
    field = pixels["group"].where(pixels["polygon"], draw)
    table = pixels.assign(field=field, draw=draw).sort_values("draw")
    left_out = {reason: labels.notes[reason] for reason in (NO_VALUE, OUTSIDE)}
    return Reference(path, points.with_lonlat(table, subject.maps), None, left_out)


def _as_map_classes(reference: Reference, legend: Legend, written: Written | None) -> pd.Series:
    """Each row's class in the present map, or NaN if `classes` ignores it."""
    values = reference.table["value"]
    legend_when_drawn = reference.design.legend if reference.design else None
    classes = values.map(translation(sorted(set(values)), legend, legend_when_drawn, written, reference.path))
    in_file = set(classes.dropna())
    if in_file and in_file.isdisjoint(legend.classes):
        raise JobError(
            f"{reference.path} has classes such as {min(in_file)}, and none of the map's: "
            f"{', '.join(legend.classes)}. Use the map's names, or rename these with its `classes`."
        )
    return classes


def all_classes(table: pd.DataFrame, map_classes: tuple[str, ...], path: Path) -> tuple[str, ...]:
    """The map's classes, and then any others that the table's values have."""
    others = sorted(set(table["value"]) - set(map_classes))
    if others:
        log.warning("%s has classes that the map lacks, which count as errors: %s.", path.name, ", ".join(others))
    return (*map_classes, *others)
